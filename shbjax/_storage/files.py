"""Checkpoint files: atomic, versioned and free of pickle. docs/checkpoints.md gives the format."""

import errno
import io
import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base.trees import PyTree

FORMAT_VERSION = 2
PathLike = str | os.PathLike[str]


class CheckpointError(ValueError):
    """A checkpoint is damaged or belongs to another job. The file is left as it was."""


def by_name(prefix: str, tree: PyTree) -> dict[str, Any]:
    """The leaves in JAX's order, under names such as `result.params['w']`."""
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = prefix + jax.tree_util.keystr(path)
        named[f"{name}#{len(named)}" if name in named else name] = leaf
    return named


def write(path: PathLike, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Replaces the file in one move, so that a crash leaves either the old or the new one.

    As with a plain write, a link is followed, and permissions are respected and kept.
    """
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    # NumPy's format has no bfloat16, float8 and the like, so those are stored as unsigned ints.
    dtypes = {name: a.dtype.name for name, a in arrays.items() if a.dtype.isbuiltin == 2}
    stored: dict[str, Any] = {
        name: a.view(f"u{a.itemsize}") if name in dtypes else a for name, a in arrays.items()
    }
    text = json.dumps({"format_version": FORMAT_VERSION, "dtypes": dtypes, **header})
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **stored)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        if error.errno is not None:
            error.filename = str(path)  # not the temporary one
        raise
    finally:
        if partial.exists():
            partial.unlink()


def _load(archive: zipfile.ZipFile, entry: str) -> np.ndarray:
    with archive.open(entry) as member:
        # Format 1 wrote float8_e5m2 under a type code that NumPy cannot read back.
        if b"'descr': '<f1'" not in member.read(64):
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)
    mended = io.BytesIO(archive.read(entry).replace(b"'<f1'", b"'|u1'", 1))
    return np.lib.format.read_array(mended, allow_pickle=False).view(jnp.float8_e5m2)


def read(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                arrays = {n.removesuffix(".npy"): _load(archive, n) for n in archive.namelist()}
            header = json.loads(arrays.pop("header").tobytes())
            version, found, dtypes = header["format_version"], header["kind"], header["dtypes"]
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, RuntimeError) as error:
            raise CheckpointError(
                f"{path} is truncated, damaged or not a shbjax checkpoint. It was left as it is: "
                "restore a good copy, or delete it or choose another path to start afresh."
            ) from error
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this shbjax reads up to {FORMAT_VERSION}. "
            "Upgrade shbjax."
        )
    if found != kind:
        raise another_job(path, f"it was written by {found}, not {kind}")
    return header, arrays | {name: arrays[name].view(jnp.dtype(d)) for name, d in dtypes.items()}


def another_job(path: PathLike, difference: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is a checkpoint of another problem: {difference}. It was left as it is. "
        "Repeat the call that wrote it, or choose another path."
    )
