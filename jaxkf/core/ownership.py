"""Objects own their numbers: nothing that a caller later does to an array changes them."""

from typing import Any

import numpy as np


def owned[T](leaf: T) -> T:
    """A read-only copy of a NumPy array that could still change; anything else as it is."""
    if not isinstance(leaf, np.ndarray) or leaf.base is None and not leaf.flags.writeable:
        return leaf
    copy: Any = np.array(leaf)
    copy.flags.writeable = False
    return copy
