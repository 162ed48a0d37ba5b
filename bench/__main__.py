"""Time jaxkf beside its peers on simulated data, and print a Markdown table."""

import argparse
import os
import platform
from pathlib import Path

import jax

from bench import chart
from bench.suites import add_arguments, chosen_cases
from bench.timing import HEADER, measure


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--output", type=Path, help="a folder for results.md and ratios.png")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    lines = [f"jax {jax.__version__}, Python {platform.python_version()}, {device}", "", HEADER]
    print(*lines, sep="\n")
    for case in chosen_cases(options):
        lines.append(measure(case, 0.05 if options.quick else 0.2))
        print(lines[-1], flush=True)
        jax.clear_caches()
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / "results.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
        chart.draw(lines, options.output / "ratios.png")


main()
