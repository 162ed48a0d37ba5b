"""Every suite by name. A suite takes a slice of its shapes, and yields a `Case` for each."""

from bench import accelerator, batches, fitting, framed, interfaces, kalman, mixture, motion

SUITES = {
    suite.__name__: suite
    for module in (kalman, batches, fitting, mixture, framed, motion, interfaces, accelerator)
    for suite in module.SUITES
}

# The shapes of each suite that the manual shows. They include the worst ones.
HEADLINES = {
    "gaps": [1, 2, 9],
    "steady": [1, 9],
    "varying": [1, 5],
    "odd": [0],
    "filters": [0, 1, 5],
    "smoothers": [1, 2],
    "online": [1],
    "models": [1, 2],
    "series": [1],
    "fit": [0, 1, 2],
    "fit_each": [0, 1, 2],
    "em64": [2],
    "em32": [5],
    "gmr": [1],
    "tpgmm": [2],
    "tpmfa": [1],
}


def add_arguments(parser):
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="two shapes a suite, fewer repeats")
    parser.add_argument("--headlines", action="store_true", help="the rows of the manual")


def chosen_cases(options):
    """The cases that the command line asks for."""
    if unknown := set(options.suites) - set(SUITES):
        raise SystemExit(f"Unknown suites: {', '.join(sorted(unknown))}.")
    for name in options.suites or (HEADLINES if options.headlines else SUITES):
        shapes = [slice(1, 3) if options.quick else slice(None)]
        if options.headlines:
            shapes = [slice(i, i + 1) for i in HEADLINES.get(name, [])]
        for chosen in shapes:
            yield from SUITES[name](chosen)
