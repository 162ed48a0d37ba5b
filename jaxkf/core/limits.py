"""Limits on the sizes that a call may ask for.

They lie far above real use. Their purpose is that a slip, such as a timestamp passed as a count,
is refused at once and does not exhaust the memory. docs/limits.md lists them for users.
"""

import math
from typing import Any

import numpy as np

STEPS = 10**7
"""The steps of a forecast or of a reproduced path."""
DRAWS = 10**8
"""The steps of a simulation, or the samples of one draw."""
NUMBERS = 10**9
"""The numbers in one result whose size a count sets."""
STATES = 4096
"""The states of a ready model."""
COMPONENTS = 10**4
"""The components of a mixture."""
SKILL_COMPONENTS = 1000
"""The components of a skill."""
FACTORS = 1000
"""The factors of a component."""
EM_ITERATIONS = 10**6
"""The iterations of EM, each of which has an entry in the history."""
STARTS = 10**4
"""The starting points of one fit."""


def check_count(value: Any, name: str, least: int = 1, most: float = math.inf) -> int:
    """Check a whole number that fixes a shape or the length of a loop."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a Python int of at least {least}; got {value!r}.")
    if value > most:
        raise ValueError(f"{name} must be at most {most:,}; got {value:,}.")
    return int(value)


def check_size(numbers: int, request: str) -> None:
    """Refuse a request, such as "steps=100", whose result would hold too many numbers."""
    if numbers > NUMBERS:
        raise ValueError(
            f"{request} would give {numbers:,} numbers, and one result may hold at most "
            f"{NUMBERS:,}. Ask for fewer at a time."
        )
