"""Whether the floating-point types can resolve a probe radius."""

from typing import Any

import jax
import jax.numpy as jnp

from shbjax._base.trees import PyTree, is_narrow, merged_by_shape, widen

#: Probes that agree to rounding are harmless at a flat or symmetric point. They count as blind
#: only if the rounding could hide a slope at least this large.
_HIDDEN_SLOPE = 1e-3


@jax.jit
def excess(params: PyTree, radius: Any = None) -> jax.Array:
    """One reduction that is 0 for healthy parameters, and NaN or infinite for non-finite ones.

    With a radius, it is positive if adding the radius may leave a coordinate unchanged. A 16-bit
    leaf is judged by its mean magnitude, since trained weights always have a few large outliers.
    """
    overs, sums = [], []
    for leaf in jax.tree.leaves(params):
        if not jnp.size(leaf):
            continue
        size, info = jnp.abs(widen(leaf)), jnp.finfo(jnp.result_type(leaf))
        # Written without a literal 0, whose broadcast XLA would share and so write out in full.
        if radius is None:
            over = size - size
        else:
            limit = jnp.asarray(radius, size.dtype) * (2 / float(info.eps))
            over = jnp.maximum(jnp.mean(size) if is_narrow(leaf) else size, limit) - limit
        overs.append(over)
    for over in merged_by_shape(overs):
        if over.ndim == 1 and over.size <= 64:  # under vmap, short rows sum faster as a product
            over = over @ jnp.ones_like(over)
        sums.append(jnp.sum(over).astype(jnp.float32))
    return jnp.sum(jnp.stack(sums)) if sums else jnp.float32(0)


def check_radius(params: PyTree, radius: Any) -> None:
    """Raises if concrete, finite parameters are too large for the radius to move them."""
    if not 0 < float(excess(params, radius)) < float("inf"):
        return
    for path, leaf in jax.tree.leaves_with_path(params):
        if excess(leaf, radius) > 0:
            dtype = jnp.result_type(leaf)
            size = float((jnp.mean if is_narrow(leaf) else jnp.max)(jnp.abs(widen(leaf))))
            raise ValueError(
                f"The radius {float(radius):g} is too small for {dtype} to resolve: params"
                f"{jax.tree_util.keystr(path)} has magnitude {size:.3g}, so the probes round back "
                f"to it. Use a radius well above {size * float(jnp.finfo(dtype).eps):.2g}, or a "
                "wider dtype for that leaf."
            )


def evidence(rise: jax.Array, values: jax.Array, radius: Any) -> jax.Array:
    """+1 if a stencil's `rise` stands above the rounding of its values, -1 if blind, else 0."""
    rounding = float(jnp.finfo(values.dtype).eps) * jnp.max(jnp.abs(values)).astype(rise.dtype)
    blind = rounding > _HIDDEN_SLOPE * jnp.asarray(radius, rise.dtype)
    return jnp.where(jnp.abs(rise) > rounding, 1, jnp.where(blind, -1, 0)).astype(jnp.int32)
