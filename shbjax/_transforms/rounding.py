"""Keeping small updates from being rounded away."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from shbjax._base import keys, xla
from shbjax._base.keys import KeyLike, Tag
from shbjax._base.trees import PyTree, flatten, is_narrow, widen


def master_copy(params: PyTree) -> PyTree:
    """A float32 copy of each 16-bit leaf, and None for the others."""
    return jax.tree.map(lambda leaf: widen(leaf) if is_narrow(leaf) else None, params)


def compensate(moves: PyTree, like: PyTree, master: PyTree, params: PyTree) -> tuple[Any, Any]:
    """Casts moves to the dtypes of `like`. A 16-bit leaf's moves add up in its master copy.

    Returns the updates, which take a 16-bit leaf to its rounded master, and the new master.
    """
    steps, structure = flatten(moves)
    masters = structure.flatten_up_to(master)
    points = masters if params is None else structure.flatten_up_to(params)
    updates = []
    for i, leaf in enumerate(jax.tree.leaves(like)):
        step = steps[i]
        if masters[i] is not None:
            dtype = leaf.dtype if params is None else points[i].dtype
            shown = xla.rounded(masters[i], dtype)
            # The parameters win if something else moved them, such as a projection.
            base = shown if params is None else widen(points[i])
            masters[i] = base + (masters[i] - shown + step)
            step = xla.rounded(masters[i], dtype) - base
        updates.append(step.astype(leaf.dtype))
    return structure.unflatten(updates), structure.unflatten(masters)


def _uniform(words: jax.Array) -> jax.Array:
    return (words >> 8).astype(jnp.float32) * 2.0**-24


def _with_derivative_of_a_sum(add: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    rounded = jax.custom_jvp(add)
    rounded.defjvp(lambda given, moves: (rounded(*given), optax.apply_updates(*moves[:2])))
    return rounded


@_with_derivative_of_a_sum
def _add_at_random(leaf: jax.Array, update: jax.Array, words: jax.Array) -> jax.Array:
    wide, dtype = optax.apply_updates(widen(leaf), widen(update)), leaf.dtype
    info = jnp.finfo(dtype)
    exponent = lax.bitcast_convert_type(wide, jnp.uint32) & np.uint32(0x7F800000)
    power = jnp.maximum(lax.bitcast_convert_type(exponent, jnp.float32), float(info.tiny))
    spacing = jnp.maximum(power * float(info.eps), np.finfo(np.float32).tiny)
    steps = wide / spacing
    up = _uniform(words) < steps - jnp.floor(steps)
    rounded = (jnp.floor(steps) + up.astype(jnp.float32)) * spacing
    return jnp.where(jnp.isfinite(wide), rounded, wide).astype(dtype)


@_with_derivative_of_a_sum
@jax.jit(inline=True)
def _add_dithered(leaf: jax.Array, update: jax.Array, gain: jax.Array) -> jax.Array:
    """The sum. If that loses the update but would not lose `gain` times it, it moves one place.

    The bits of neighbouring floats are neighbouring integers.
    """
    word, update = np.dtype(f"i{leaf.dtype.itemsize}"), jnp.asarray(update, leaf.dtype)
    total, magnified = leaf + update, leaf + gain.astype(leaf.dtype) * update
    bits = lax.bitcast_convert_type(total, word)
    place = jnp.clip(lax.bitcast_convert_type(magnified, word) - bits, -1, 1)
    return lax.bitcast_convert_type(bits + jnp.where(total == leaf, place, 0), leaf.dtype)


def apply_updates(params: PyTree, updates: PyTree, *, key: KeyLike, step: Any = 0) -> PyTree:
    """`optax.apply_updates`, but small updates add up on average, with no copy of the parameters.

    A 16-bit leaf rounds up or down at random, without bias. In a wider leaf, an update under half
    of the last place, which would be lost, moves it by a whole place in that share of the steps.
    `run` applies updates this way. Pass a new key or a new step each time.

    >>> params = jnp.ones(10_000, jnp.bfloat16)
    >>> moved = shbjax.apply_updates(params, jnp.full_like(params, 1e-3), key=0)
    >>> round(float(moved.astype(jnp.float32).mean()), 3)
    1.001
    """
    return _apply(params, updates, keys.stream(keys.key_data(key), Tag.ROUNDING, step))


@jax.jit
def _apply(params: PyTree, updates: PyTree, source: keys.Stream) -> PyTree:
    # One threshold serves all coordinates, so it costs no hash. A Weyl sequence spreads it evenly.
    turn = jnp.asarray(source.step).astype(jnp.uint32) + source.data[0] + source.data[1]
    threshold = _uniform(turn * keys.GOLDEN_RATIO + np.uint32(2**31))
    gain = xla.stored(0.5 / jnp.maximum(threshold, 2.0**-24))
    leaves, structure = flatten(params)
    if any(map(is_narrow, leaves)):
        source = xla.kept_in_loop(source)
    moved = []
    for i, (leaf, update) in enumerate(zip(leaves, structure.flatten_up_to(updates), strict=True)):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            moved.append(optax.apply_updates(leaf, update))
        elif is_narrow(leaf):
            # One hash a coordinate fuses into the update; shared ones would need a buffer.
            words = jax.random.bits(source.generator(i), leaf.shape, jnp.uint32)
            moved.append(_add_at_random(leaf, update, words))
        else:
            moved.append(_add_dithered(leaf, update, gain))
    return structure.unflatten(moved)
