"""Whether the floating-point types can resolve a probe radius."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base.trees import PyTree, for_each_leaf, is_narrow, widen
from shbjax._base.xla import code_type, merged_by_shape

#: Probes that agree to rounding are harmless at a flat or symmetric point. They count as blind
#: only if the rounding could hide a slope at least this large.
_HIDDEN_SLOPE = 0.02
#: What `fault` finds, from the least to the most serious. Lower codes are free for its `marks`.
NONE, UNRESOLVED, NON_FINITE = 0, 3, 4
#: The `evidence` of probes that were not all finite. It outranks that of any others.
NOT_A_NUMBER = 2


def radius_of(estimator: Any, state: Any, step: Any, params: PyTree) -> Any:
    """A step's radius: a scalar, a vector with one for each leaf, or None if it is not known."""
    if not hasattr(estimator, "radius_at"):
        return None
    radius = estimator.radius_at(state, step, params)
    if radius is None or jax.tree_util.all_leaves([radius]):
        return radius
    return jnp.asarray(for_each_leaf("radius", radius, params), float)


def each_radius(radius: Any, count: int) -> list[Any]:
    return list(radius) if np.ndim(radius) else [radius] * count


@jax.jit
def fault(params: PyTree, radius: Any = None, marks: PyTree = None) -> jax.Array:
    """Whether a coordinate is not finite, or so large that adding the radius may not change it.

    A 16-bit leaf is judged by its mean magnitude: trained weights always have a few large outliers.
    With no fault, it is the largest of the `marks`, which thus need no pass of their own.
    """
    parts = merged_by_shape(codes(jax.tree.leaves(params), radius, marks), jnp.maximum)
    worst = [jnp.max(part).astype(jnp.int32) for part in parts if part.size]
    return functools.reduce(jnp.maximum, worst) if worst else jnp.int32(NONE)


def codes(leaves: list[jax.Array], radius: Any, marks: PyTree = None) -> list[jax.Array]:
    """The `fault` of each coordinate, or of a whole 16-bit leaf."""
    marks = jax.tree.leaves(marks) or [NONE] * len(leaves)
    return list(map(_codes, leaves, each_radius(radius, len(leaves)), marks, strict=True))


@jax.jit(inline=True)
def _codes(leaf: jax.Array, radius: Any, marks: Any) -> jax.Array:
    size, code = jnp.abs(widen(leaf)), code_type(leaf)
    unresolved = jnp.asarray(marks).astype(code)
    if radius is not None and size.size:
        size = jnp.mean(size) if is_narrow(leaf) else size
        limit = jnp.asarray(radius, size.dtype) * (2 / float(jnp.finfo(leaf.dtype).eps))
        size = jnp.where(jnp.isnan(limit), limit, size)
        unresolved = jnp.where(size > limit, code(UNRESOLVED), unresolved)
    return jnp.where(size < np.inf, unresolved, code(NON_FINITE))


def reach(params: PyTree, radius: Any) -> Any:
    """The magnitude up to which the radius moves every leaf."""
    gaps = [float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(params)]
    return radius.min() * (2 / max(gaps, default=1))


def check_radius(params: PyTree, radii: Any) -> None:
    """Raises if concrete, finite parameters are too large for the radius to move them."""
    if int(fault(params, radii)) != UNRESOLVED:
        return
    leaves = jax.tree.leaves_with_path(params)
    for (path, leaf), radius in zip(leaves, each_radius(radii, len(leaves)), strict=True):
        if int(fault(leaf, radius)) == UNRESOLVED:
            dtype = jnp.result_type(leaf)
            size = float((jnp.mean if is_narrow(leaf) else jnp.max)(jnp.abs(widen(leaf))))
            raise ValueError(
                f"The radius {float(radius):g} is too small for {dtype} to resolve: params"
                f"{jax.tree_util.keystr(path)} has magnitude {size:.3g}, so the probes round back "
                f"to it. Use a radius well above {size * float(jnp.finfo(dtype).eps):.2g}, or a "
                "wider dtype for that leaf."
            )


def evidence(difference: jax.Array, values: jax.Array, radius: Any) -> jax.Array:
    """+1 if the `difference` stands above the rounding of the values, -1 if blind, else 0."""
    largest = functools.reduce(jnp.maximum, jnp.unstack(jnp.abs(values)))
    rounding = float(jnp.finfo(values.dtype).eps) * largest.astype(difference.dtype)
    blind = rounding > _HIDDEN_SLOPE * jnp.asarray(radius, difference.dtype)
    found = jnp.where(jnp.abs(difference) > rounding, 1, jnp.where(blind, -1, 0))
    return jnp.where(jnp.isfinite(difference), found, NOT_A_NUMBER).astype(jnp.int32)
