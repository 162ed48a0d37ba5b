"""Time jaxkf beside its peers on simulated data, and print a Markdown table."""

import argparse
import os
import platform
from pathlib import Path

import jax

from bench import batches, chart, fitting, framed, interfaces, kalman, mixture, motion
from bench.timing import HEADER, measure

SUITES = {
    suite.__name__: suite
    for module in (kalman, batches, fitting, mixture, framed, motion, interfaces)
    for suite in module.SUITES
}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="two shapes a suite, fewer repeats")
    parser.add_argument("--output", type=Path, help="a folder for results.md and ratios.png")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    jax.config.update("jax_enable_x64", True)
    device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    lines = [f"jax {jax.__version__}, Python {platform.python_version()}, {device}", "", HEADER]
    print(*lines, sep="\n")
    for name in options.suites or SUITES:
        for case in SUITES[name](slice(1, 3) if options.quick else slice(None)):
            lines.append(measure(case, 0.05 if options.quick else 0.2))
            print(lines[-1], flush=True)
            jax.clear_caches()
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / "results.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
        chart.draw(lines, options.output / "ratios.png")


main()
