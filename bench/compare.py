"""Time two checkouts of jaxkf against each other, in turns, on the benchmark's own cases."""

import argparse
import multiprocessing
import re
import statistics
import sys
import time
from pathlib import Path

import jax

ROUNDS = 15


def serve(checkout, options, pipe):
    """Run each case with the jaxkf of a checkout, whenever the other end of the pipe asks."""
    sys.path.insert(0, str(checkout))
    jax.config.update("jax_enable_x64", True)
    from bench.suites import chosen_cases
    from bench.timing import best_times, seconds

    for case in chosen_cases(options):
        if not re.search(options.only, f"{case.work} {case.shape}"):
            continue
        pipe.send((case.work, case.shape))
        pipe.recv()
        start = time.process_time()
        seconds(case.ours)
        pipe.send(time.process_time() - start)
        while pipe.recv():
            pipe.send(best_times({"": case.ours}, 0.01)[""] / case.units)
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
    parser.add_argument("--only", default="", help="a pattern that a row's name must hold")
    add_arguments(parser)
    options, pipes = parser.parse_intermixed_args(), []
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
        rounds = [[*map(ask, pipes)] for _ in range(ROUNDS)]
        # Neighbours in time share the machine's speed, so their ratios vary least.
        ratio = statistics.median(new / old for old, new in rounds)
        best = (duration(min(times)) for times in zip(*rounds, strict=True))
        cells = *names[1], *best, f"{ratio:.2f}", first
        print("| " + " | ".join(cells) + " |", flush=True)
        for pipe in pipes:
            pipe.send(False)


if __name__ == "__main__":
    main()
