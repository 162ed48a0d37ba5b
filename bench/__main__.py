"""Time jaxkf beside its peers on simulated data, and print a Markdown table."""

import argparse
import os
import platform

import jax

from bench import fitting, framed, kalman, mixture, motion
from bench.timing import HEADER, measure

SUITES = {
    suite.__name__: suite
    for module in (kalman, fitting, mixture, framed, motion)
    for suite in module.SUITES
}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="two shapes a suite, fewer repeats")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    jax.config.update("jax_enable_x64", True)
    device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    print(f"jax {jax.__version__}, Python {platform.python_version()}, {device}")
    print("", HEADER, sep="\n")
    for name in options.suites or SUITES:
        for case in SUITES[name](slice(1, 3) if options.quick else slice(None)):
            print(measure(case, 0.05 if options.quick else 0.3), flush=True)
            jax.clear_caches()


main()
