"""Progress of long work that is driven from Python."""

import contextlib
import sys
from collections.abc import Callable, Iterator

# Seconds of work before progress is shown.
_QUIET = 3.0
# Seconds between updates, in a log and on a terminal.
_PAUSES = (10, 0.5)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A function that shows a line on standard error, once the work has gone on for a while.

    The clock starts at the first report, so that compilation does not count.
    """
    from tqdm import tqdm

    line = None

    def show(text: str) -> None:
        nonlocal line
        if line is None:
            pause = _PAUSES[sys.stderr.isatty()]
            options = {"delay": _QUIET, "mininterval": pause, "miniters": 0}
            line = stack.enter_context(tqdm(desc=text, bar_format="jaxkf: {desc}", **options))
        line.set_description_str(text, refresh=False)
        line.update()

    with contextlib.ExitStack() as stack:
        yield show
