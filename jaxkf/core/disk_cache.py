"""Keep compiled programs from one run of Python to the next."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def use_disk_cache(folder: str | os.PathLike[str]) -> None:
    """Keep compiled programs in a folder, so that a later run loads them and need not compile.

    This turns on JAX's persistent cache for the whole process, for programs of any size. JAX runs
    the code that it finds in the folder, so only you should be able to write there.

    Args:
        folder: where to keep them. It is made if it does not exist, and can be deleted at any time.

    Returns:
        Nothing. Programs that are compiled from now on are kept.

    >>> import jaxkf as kf
    >>> kf.use_disk_cache("~/.cache/jaxkf")  # doctest: +SKIP
    """
    path = Path(folder).expanduser().resolve()
    path.mkdir(0o700, parents=True, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX decides at its first compilation whether there is a cache, and would not look again.
    compilation_cache.reset_cache()
