"""The file: arrays as tensors, and the tree that holds them as JSON in the metadata."""

import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxkf.storage import fits
from jaxkf.storage.trees import DEEPEST, Reader, Writer

FORMAT = 2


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
    Reader(writer.arrays, FORMAT).read(json.loads(tree))
    metadata = {"jaxkf_format": str(FORMAT), "tree": tree}
    metadata["sha256"] = _checksum(metadata, writer.arrays)
    content = safetensors.numpy.save(writer.arrays, metadata)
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
            metadata = opened.metadata() or {}
            version = _version(metadata, path)
            arrays = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        # A safetensors file has eight bytes of length, and then JSON.
        if start[8:] in (b"{", b"") and not any(start[4:8]):
            raise ValueError(f"{path} is cut short or damaged: {error}") from None
        raise ValueError(f"{path} is not a jaxkf file.") from None
    # Format 1 has no checksum.
    if metadata.get("sha256") != _checksum(metadata, arrays) and (
        version > 1 or "sha256" in metadata
    ):
        raise ValueError(f"{path} is damaged: its content does not match its checksum.")
    try:
        found = Reader(arrays, version).read(json.loads(metadata["tree"]))
    except RecursionError:
        raise ValueError(f"{path} is nested more than {DEEPEST} levels deep.") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return found if spec is None and params is None else fits.completed(found, spec, params)


def _checksum(metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> str:
    """The SHA-256 of the version, the tree, and each array's name, dtype, shape and bytes."""
    digest = hashlib.sha256(f"{metadata['jaxkf_format']} {metadata['tree']}".encode())
    for name, array in sorted(arrays.items()):
        digest.update(f" {name} {array.dtype.name} {list(array.shape)} ".encode())
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return digest.hexdigest()


def _version(metadata: dict[str, str], path: Any) -> int:
    version = metadata.get("jaxkf_format", "")
    if not version.isdecimal() or "tree" not in metadata:
        raise ValueError(f"{path} is a safetensors file, but not a jaxkf file.")
    if version.strip("0") == "":
        raise ValueError(f"{path} is damaged: there is no format 0.")
    if version not in map(str, range(1, FORMAT + 1)):
        raise ValueError(
            f"{path} is in format {version[:20]}, which is newer than this jaxkf's {FORMAT}. "
            "Upgrade jaxkf to read it."
        )
    return int(version)
