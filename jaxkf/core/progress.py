"""Progress of long work that is driven from Python."""

import sys
import time

# Seconds of work, compilation apart, before progress is shown.
_QUIET = 3.0
# Seconds between updates, in a log and on a terminal.
_PAUSES = (10, 0.5)


class Progress:
    """One line on standard error, which appears only when the work has gone on for a while."""

    def __init__(self) -> None:
        self.began: float | None = None
        self.shown = 0.0

    def show(self, text: str) -> None:
        now = time.monotonic()
        self.began = now if self.began is None else self.began
        pause = _PAUSES[sys.stderr.isatty()]
        if now - self.began >= _QUIET and (not self.shown or now - self.shown > pause):
            print(f"\rjaxkf: {text:<60}", end="", file=sys.stderr, flush=True)
            self.shown = now

    def close(self) -> None:
        if self.shown:
            print(file=sys.stderr)
