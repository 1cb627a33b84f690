"""Measuring the path that the parameters really take, which later links of a chain may alter."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from shbjax._base.trees import PyTree, inners, widen
from shbjax._stationarity.protocol import Observation

#: A move is altered if it is off by more than this share of itself and this many last places.
_SHARE, _PLACES = 0.01, 2
#: Weight decay alters a move along the parameters, to this squared cosine, and by under this share.
_ALIGNED, _WEAK = 0.99, 0.1


class Way(NamedTuple):
    altered: jax.Array
    square: jax.Array
    asked: jax.Array  # the square of the last move
    #: It was pulled toward zero. The answer then depends on the rate, and a cut would shift it.
    decayed: jax.Array


def _rounding(leaf: jax.Array) -> jax.Array:
    info = jnp.finfo(jnp.result_type(leaf))
    return _PLACES * float(info.eps) * jnp.maximum(abs(widen(leaf)), float(info.tiny))


def _change(leaf: jax.Array, before: jax.Array, asked: jax.Array) -> jax.Array:
    gap = widen(leaf) - before - asked
    return jnp.where(abs(gap) > _rounding(leaf) + _SHARE * abs(asked), gap, 0)


def compare(seen: Observation, before: PyTree) -> Way:
    """Compares the way from `before` with the last move that the optimizer asked for."""
    change = jax.tree.map(_change, seen.params, before, seen.last_move)
    # A coordinate that a bound or a mask holds still says nothing of a pull on the others.
    pull = jax.tree.map(lambda c, x, a: jnp.where(widen(x) == a, 0, c), change, seen.params, before)
    pulled = jax.tree.map(lambda p, a: jnp.where(p == 0, 0, a), pull, before)
    way = jax.tree.map(lambda x, a: widen(x) - a, seen.params, before)
    squared = change, pull, pulled, way, jax.tree.map(_rounding, seen.params), seen.last_move
    sums = inners([(pull, pulled), *((x, x) for x in squared)], seen.axis_name)
    along, changed, strength, size, square, rounding, asked = (
        x.astype(seen.energy.dtype) for x in sums
    )
    strength, size = jnp.sqrt(strength), jnp.sqrt(size)
    decayed = (abs(along) > _ALIGNED**0.5 * strength * size) & (strength < _WEAK * size)
    # Rounding is judged on the whole way, since a coordinate near 0 can move in ever finer steps.
    return Way(changed > 0, jnp.where(square > rounding, square, 0), asked, decayed)
