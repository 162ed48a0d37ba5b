"""Save and load safetensors files: arrays are tensors, and the rest is JSON in the metadata."""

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

from jaxkf.storage.fits import restore_user_code
from jaxkf.storage.trees import MAX_DEPTH, from_json, to_json

FORMAT = 2


def save(path: str | os.PathLike[str], obj: Any) -> None:
    """Write a model, a result or a skill, or a list or dict of them.

    If this fails, a file that was at the path stays whole. A `FitResult` is saved with the data
    that it was fitted to, and with its standard errors, which are computed now if need be.

    Args:
        path: the file to write, in a folder that exists.
        obj: what to save.

    >>> import tempfile, jaxkf as kf
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     kf.save(f"{folder}/gmm.safetensors", kf.GMM([1.0], [[2.0]], [[[3.0]]]))
    ...     kf.load(f"{folder}/gmm.safetensors").means
    array([[2.]])
    """
    arrays: dict[str, np.ndarray] = {}
    tree = json.dumps(to_json(obj, arrays), separators=(",", ":"))
    # Read it back first, so that an unreadable file never replaces a good one.
    from_json(json.loads(tree), arrays, FORMAT)
    metadata = {"jaxkf_format": str(FORMAT), "tree": tree}
    metadata["sha256"] = _checksum(metadata, arrays)
    content = safetensors.numpy.save(arrays, metadata)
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

    Returns:
        The object that was saved.

    >>> import tempfile, jaxkf as kf
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     kf.save(f"{folder}/noise.safetensors", {"R": kf.Diagonal([1.0, 2.0])})
    ...     kf.load(f"{folder}/noise.safetensors")["R"].variances
    array([1., 2.])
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
    has_checksum = version > 1 or "sha256" in metadata
    if has_checksum and metadata.get("sha256") != _checksum(metadata, arrays):
        raise ValueError(f"{path} is damaged: its content does not match its checksum.")
    try:
        loaded = from_json(json.loads(metadata["tree"]), arrays, version)
    except RecursionError:
        raise ValueError(f"{path} is nested more than {MAX_DEPTH} levels deep.") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return loaded if spec is None and params is None else restore_user_code(loaded, spec, params)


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
