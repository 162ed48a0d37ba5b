"""Time two checkouts of jaxkf against each other, in turns, on the benchmark's own cases."""

import argparse
import multiprocessing
import sys
import time
from pathlib import Path

import jax

ROUNDS = 5


def serve(checkout, options, pipe):
    """Run each case with the jaxkf of a checkout, whenever the other end of the pipe asks."""
    sys.path.insert(0, str(checkout))
    jax.config.update("jax_enable_x64", True)
    from bench.suites import chosen_cases
    from bench.timing import best_times, seconds

    for case in chosen_cases(options):
        pipe.send((case.work, case.shape))
        pipe.recv()
        start = time.process_time()
        seconds(case.ours)
        pipe.send(time.process_time() - start)
        while pipe.recv():
            pipe.send(best_times({"": case.ours}, 0.02)[""] / case.units)
        jax.clear_caches()
    pipe.send(None)


def ask(pipe):
    pipe.send(True)
    return pipe.recv()


def main():
    from bench.suites import add_arguments
    from bench.timing import duration

    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    parser.add_argument("old", type=Path, help="a folder with the other checkout")
    add_arguments(parser)
    options, pipes = parser.parse_args(), []
    context = multiprocessing.get_context("spawn")
    for checkout in options.old.resolve(), Path(__file__).parents[1]:
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(checkout, options, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    print("| work | shape | old | new | new / old | first call in CPU seconds: old, new |")
    print("|---|---|---|---|---|---|")
    while all(names := [pipe.recv() for pipe in pipes]):
        # Both compile at once, so the first call is measured in CPU time.
        for pipe in pipes:
            pipe.send(True)
        first = ", ".join(f"{pipe.recv():.1f}" for pipe in pipes)
        old, new = map(min, zip(*([*map(ask, pipes)] for _ in range(ROUNDS)), strict=True))
        cells = *names[1], duration(old), duration(new), f"{new / old:.2f}", first
        print("| " + " | ".join(cells) + " |", flush=True)
        for pipe in pipes:
            pipe.send(False)


if __name__ == "__main__":
    main()
