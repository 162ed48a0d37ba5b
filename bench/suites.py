"""Every suite by name. A suite takes a slice of its shapes, and yields a `Case` for each."""

from bench import accelerator, batches, fitting, framed, interfaces, kalman, mixture, motion

SUITES = {
    suite.__name__: suite
    for module in (kalman, batches, fitting, mixture, framed, motion, interfaces, accelerator)
    for suite in module.SUITES
}


def add_arguments(parser):
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="two shapes a suite, fewer repeats")


def chosen_cases(options):
    """The cases that the command line asks for."""
    if unknown := set(options.suites) - set(SUITES):
        raise SystemExit(f"Unknown suites: {', '.join(sorted(unknown))}.")
    for name in options.suites or SUITES:
        yield from SUITES[name](slice(1, 3) if options.quick else slice(None))
