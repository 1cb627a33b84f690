"""Recognising arrays again: every element exactly, but for its own rounding.

Another CPU may round an element differently, so a plain digest would refuse the same problem. Any
sum over elements would let a large one hide a small one. So the lowest bits of each float are
stored beside a digest of the whole. To compare, each float moves to the nearest value that ends in
those bits, which undoes a difference of a few last places and no more. The digest must then agree.
"""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from shbjax._base.host import to_numpy

#: By a float's bytes, how many low bits are stored. With n, up to 2**(n-1) - 1 places may differ.
_LOW_BITS = {1: 0, 2: 2, 4: 4, 8: 4}
_BLOCK = 2**20


class Fingerprint(NamedTuple):
    digest: str
    #: Two floats' low bits to a byte.
    low_bits: np.ndarray


def _ranks(floats: np.ndarray) -> np.ndarray:
    """Unsigned ints that differ by 1 for neighbouring floats, also across zero."""
    words = floats.view(f"u{floats.itemsize}")
    sign = words.dtype.type(1 << 8 * floats.itemsize - 1)
    return np.where(np.isnan(floats), sign, np.where(words & sign, sign - words, words))


def _scan(parts: Iterable[Any], stored: np.ndarray | None) -> Fingerprint:
    digest, kept, position = hashlib.sha256(), [np.zeros(0, np.uint8)], 0
    for part in parts:
        if isinstance(part, str):
            digest.update(part.encode() + b"\0")
            continue
        array = to_numpy(part)
        digest.update(f"{array.dtype}{array.shape}".encode())
        flat = np.ascontiguousarray(array).reshape(-1)
        flat = flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
        if not (jnp.issubdtype(flat.dtype, jnp.floating) and _LOW_BITS[flat.itemsize]):
            digest.update(flat.view(np.uint8).data)
            continue
        half = 1 << _LOW_BITS[flat.itemsize] - 1
        for start in range(0, len(flat), _BLOCK):
            ranks = _ranks(flat[start : start + _BLOCK])
            size = -(-len(ranks) // 2)
            if stored is None:
                low = np.resize((ranks & 2 * half - 1).astype(np.uint8), (2, size))
                kept.append(low[0] | low[1] << 4)
            elif len(pairs := stored[position : (position := position + size)]) == size:
                low = np.concatenate([pairs & 15, pairs >> 4])[: len(ranks)].astype(ranks.dtype)
                shift = (low - ranks + half) & 2 * half - 1
                ranks = np.where(shift == 0, ranks, ranks + shift - half)
            digest.update(ranks.data)
    return Fingerprint(digest.hexdigest(), np.concatenate(kept))


def fingerprint(parts: Iterable[Any]) -> Fingerprint:
    """Identifies a sequence of strings and arrays."""
    return _scan(parts, None)


def matches(parts: Iterable[Any], stored: Fingerprint) -> bool:
    return _scan(parts, stored.low_bits).digest == stored.digest
