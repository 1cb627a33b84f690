"""What opens the files of format 1, whose arrays are numbered and whose floats are sketched."""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from shbjax._base.host import to_numpy

_TOLERANCE = 2e-6


def matches(parts: Iterable[Any], stored: Any) -> bool:
    """Compares a digest of the structure and ints, and each float array's norm and a projection."""
    digest, sketch = hashlib.sha256(), []
    for part in parts:
        if isinstance(part, str):
            digest.update(part.encode() + b"\0")
            continue
        array = to_numpy(part)
        digest.update(f"{array.dtype}{array.shape}".encode())
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            digest.update(array.tobytes())
            continue
        flat = np.stack([array.real, array.imag]) if np.iscomplexobj(array) else array
        flat = np.clip(np.nan_to_num(flat.astype(np.float64).ravel(), nan=1.5), -1e150, 1e150)
        sketch.append([math.sqrt(flat @ flat), float(flat @ np.cos(np.arange(flat.size)))])
    return digest.hexdigest() == stored[0] and all(
        math.isclose(ours[i], theirs[i], rel_tol=0, abs_tol=_TOLERANCE * ours[0])
        for ours, theirs in zip(sketch, stored[1], strict=True)
        for i in range(2)
    )


def named(arrays: dict[str, np.ndarray], names: list[str]) -> dict[str, np.ndarray] | None:
    """The arrays under the names that they would have today, or None if their number differs."""
    if len(arrays) != len(names):
        return None
    return {name: arrays[str(i)] for i, name in enumerate(names)}
