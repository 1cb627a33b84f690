"""Small helpers on pytrees and their dtypes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base.platforms import by_platform
from shbjax._base.tracing import is_traced
from shbjax._base.xla import merged_by_shape, reduced_together

PyTree = Any
Shapes = tuple[tuple[int, ...], ...]


def flatten(tree: PyTree, is_leaf: Any = None) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose own annotation type checkers cannot resolve."""
    return jax.tree.flatten(tree, is_leaf)


def for_each_leaf(name: str, prefix: PyTree, tree: PyTree) -> list[Any]:
    """The entry of a prefix tree that covers each leaf of the tree."""
    entries, structure = flatten(prefix, lambda x: x is None)
    try:
        pairs = zip(entries, structure.flatten_up_to(tree), strict=True)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must have the structure of the params, with one entry for each leaf or for a "
            f"whole subtree. Build it with jax.tree.map. {str(error)[:300]}"
        ) from None
    found = [entry for entry, part in pairs for _ in jax.tree.leaves(part)]
    if any(entry is None for entry in found):
        raise ValueError(f"{name} has None where the params have a leaf. Give each an entry.")
    return found


def shapes_of(leaves: Sequence[Any]) -> Shapes:
    return tuple(jnp.shape(leaf) for leaf in leaves)


def has_shapes_of(tree: PyTree, like: PyTree) -> bool:
    (ours, structure), (theirs, wanted) = flatten(tree), flatten(like)
    return structure == wanted and shapes_of(ours) == shapes_of(theirs)


def total_size(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes)


def is_narrow(array: Any) -> bool:
    """Whether this is a float of fewer than 32 bits."""
    return jnp.result_type(array).itemsize < 4


def wide_dtype(*arrays: Any) -> np.dtype:
    """The real dtype to compute in: float64 if one of the arrays has it, else float32."""
    double = any(jnp.result_type(array) in (np.float64, np.complex128) for array in arrays)
    return np.dtype(np.float64 if double else np.float32)


def _wide(array: Any) -> Any:
    return jnp.float32 if is_narrow(array) else None


def widen(array: Any) -> jax.Array:
    """16-bit floats as float32, and anything else as it is."""
    return jnp.asarray(array, _wide(array))


def wide_zeros(tree: PyTree) -> PyTree:
    """Only eager zeros follow a leaf's sharding. Traced ones are quicker to trace as one call."""
    return _traced_zeros(tree) if is_traced() else _zeros(tree)


def _zeros(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, dtype=_wide(leaf)), tree)


_traced_zeros = jax.jit(_zeros)


def inner(left: PyTree, right: PyTree, axis_name: str | None = None) -> jax.Array:
    """The inner product of two trees in at least float32, summed over a named axis if given."""
    pairs = zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
    dtype = wide_dtype(*jax.tree.leaves((left, right)))
    products = (jnp.asarray(a, dtype) * jnp.asarray(b, dtype) for a, b in pairs)
    sums = [jnp.sum(part) for part in merged_by_shape(products)]
    total = jnp.sum(jnp.stack(sums)) if sums else jnp.zeros((), dtype)
    return total if axis_name is None else jax.lax.psum(total, axis_name)


def inners(pairs: Sequence[tuple[PyTree, PyTree]], axis_name: str | None) -> list[jax.Array]:
    """`inner` of each pair of trees. On an accelerator they share their kernels."""
    dtype = wide_dtype(*jax.tree.leaves(pairs))

    def together() -> list[jax.Array]:
        terms = (jax.tree.map(lambda a, b: widen(a) * widen(b), *pair) for pair in pairs)
        return reduced_together(*((jnp.add, dtype.type(0), jax.tree.leaves(x)) for x in terms))

    sums = by_platform(lambda: [inner(*pair).astype(dtype) for pair in pairs], together)
    return sums if axis_name is None else jax.lax.psum(sums, axis_name)


def flat_indices(shapes: Shapes, origin: Any) -> list[jax.Array]:
    """For each leaf, its coordinates' positions from `origin`, in the tree read as one vector.

    Positions from 0 would be the same in every step, so XLA would store them ahead of the loop.
    """
    size = total_size(shapes)
    if size >= 2**31:
        raise ValueError(
            f"Coordinates are numbered in 32 bits, but the parameters have {size} of them. "
            "Use SPSA with Bernoulli or RandomLeaves blocks, which number none."
        )
    indices, start = [], 0
    for shape in shapes:
        index = jnp.asarray(start - origin, jnp.int32)
        for axis, length in enumerate(shape):
            along = jax.lax.broadcasted_iota(jnp.int32, (*[1] * axis, length), axis)
            index = index[..., None] + math.prod(shape[axis + 1 :]) * along
        indices.append(index)
        start += math.prod(shape)
    return indices


def blank(dtype: Any) -> Any:
    """What a row holds after its run has ended."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.asarray(np.nan, dtype)
    return np.asarray(-1 if jnp.issubdtype(dtype, jnp.signedinteger) else 0, dtype)


def select(flag: Any, on_true: PyTree, on_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), on_true, on_false)


@jax.jit(inline=True)
def mixed_bits(leaf: jax.Array) -> jax.Array:
    """A word for each number. Their sum is a hash that does not depend on the order of adding."""
    words = jax.lax.bitcast_convert_type(leaf, np.dtype(f"u{leaf.dtype.itemsize}"))
    words = (words ^ words >> 31 >> 1).astype(jnp.uint32) * np.uint32(0x9E3779B1)
    return words ^ words >> 15
