"""Run the tests and then the benchmark on a GPU, compiling on all the CPU's cores at once."""

import argparse
import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
import traceback

TESTS = [f"tests/{folder}" for folder in ("devices", "kalman", "mixture", "estimation", "motion")]
# Each process takes the GPU's memory as it needs it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def run_row(number, kernels, compiled, turn, lines):
    """Compile a row beside all the others, and then time it with the GPU to itself."""
    import jax

    from bench.accelerator import ROWS
    from bench.timing import measure
    from jaxkf.core import devices

    @contextlib.contextmanager
    def alone():
        compiled.wait()
        waited.append(True)
        with turn:
            yield

    jax.config.update("jax_enable_x64", True)
    if kernels:
        devices.PROVEN_GPUS.add(jax.devices()[0].compute_capability)
    (make, *arguments), waited = ROWS[number], []
    try:
        lines.put((number, measure(make(*arguments), 0.1, alone)))
    except Exception:
        lines.put((number, f"| {make.__name__} **failed** |\n{traceback.format_exc()}"))
        if not waited:
            compiled.wait()


def benchmark(kernels):
    import jax

    from bench.accelerator import ROWS
    from bench.timing import HEADER

    context, count = multiprocessing.get_context("spawn"), len(ROWS)
    shared = context.Barrier(count), context.Lock(), (lines := context.Queue())
    for number in range(count):
        context.Process(target=run_row, args=(number, kernels, *shared)).start()
    rows = []
    for _ in range(count):
        rows.append(lines.get())
        print(f"{len(rows)} of {count} {rows[-1][1]}", file=sys.stderr, flush=True)
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    print(HEADER, *(line for _, line in sorted(rows)), sep="\n", flush=True)
    return any("**failed**" in line for _, line in rows)


def tests(kernels):
    """On a GPU they always include `method="fused"`."""
    command = [sys.executable, "-m", "pytest", "-q", "-n", str(os.cpu_count()), *TESTS]
    return subprocess.run(command).returncode


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--only", choices=["tests", "benchmark"], help="run one of the two")
    parser.add_argument("--kernels", action="store_true", help='time "auto" with fused kernels')
    options, failed = parser.parse_args(), False
    for part in tests, benchmark:
        if options.only in (None, part.__name__):
            began = time.monotonic()
            failed |= bool(part(options.kernels))
            print(f"The {part.__name__} took {time.monotonic() - began:.0f} s.", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
