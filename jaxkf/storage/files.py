"""The file: arrays as tensors, and the tree that holds them as JSON in the metadata."""

import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from jaxkf.storage import fits
from jaxkf.storage.trees import DEEPEST, Reader, Writer

FORMAT = 1


def save(path: str | os.PathLike[str], obj: Any) -> None:
    """Write a model, a result or a skill, or a list or dict of them.

    If this fails, a file that was at the path stays whole. A `FitResult` is saved with the data
    that it was fitted to, and with its standard errors, which are computed now if need be.

    >>> import tempfile, jaxkf as kf
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     kf.save(f"{folder}/gmm.safetensors", kf.GMM([1.0], [[2.0]], [[[3.0]]]))
    ...     kf.load(f"{folder}/gmm.safetensors").means
    array([[2.]])
    """
    writer = Writer()
    tree = json.dumps(writer.write(obj), separators=(",", ":"))
    # What cannot be read back must not replace a file that can.
    Reader(writer.arrays).read(json.loads(tree))
    content = safetensors.numpy.save(writer.arrays, {"jaxkf_format": str(FORMAT), "tree": tree})
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent}.")
    draft = target.with_name(f".jaxkf-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], *, spec: Any = None, params: Any = None) -> Any:
    """Read what `save` wrote. It runs no code from the file, and arrays come back in NumPy.

    Args:
        path: the file.
        spec: for a fit of your own function or component, that function or sum of components.
        params: for a fit whose parameters were in classes of your own, a tree like theirs.
    """
    with open(path, "rb") as file:
        start = file.read(9)
    try:
        with safetensors.safe_open(path, "numpy") as opened:
            tree = _tree(opened.metadata() or {}, path)
            arrays = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        # A safetensors file has eight bytes of length, and then JSON.
        if start[8:] in (b"{", b"") and not any(start[4:8]):
            raise ValueError(f"{path} is cut short or damaged: {error}") from None
        raise ValueError(f"{path} is not a jaxkf file.") from None
    try:
        found = Reader(arrays).read(json.loads(tree))
    except RecursionError:
        raise ValueError(f"{path} is nested more than {DEEPEST} levels deep.") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return found if spec is None and params is None else fits.completed(found, spec, params)


def _tree(metadata: dict[str, str], path: Any) -> str:
    version = metadata.get("jaxkf_format", "")
    if not version.isdecimal() or "tree" not in metadata:
        raise ValueError(f"{path} is a safetensors file, but not a jaxkf file.")
    if version != str(FORMAT):
        raise ValueError(
            f"{path} is in format {version[:20]}, which is newer than this jaxkf's {FORMAT}. "
            "Upgrade jaxkf to read it."
        )
    return metadata["tree"]
