"""An endless sequence of shuffled epochs, any part of which can be computed on its own.

Each epoch's permutation is the swap-or-not shuffle of Hoang, Morris and Rogaway (arXiv 1208.1176).
It needs no sort and no stored order, so a step's batch depends only on the key and the step.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base.keys import GOLDEN_RATIO
from shbjax._base.tracing import varying_as

#: Two rows keep their distance if every round treats them alike. With this many rounds beyond the
#: bits of a row's number, that befalls a given pair under 1/256 as often as chance does.
_SPARE_ROUNDS = 8


def _hashed(word: Any) -> jax.Array:
    """Wellons's lowbias32, a bijection in which each input bit flips half of the output's."""
    word = (word ^ word >> 16) * np.uint32(0x7FEB352D)
    word = (word ^ word >> 15) * np.uint32(0x846CA68B)
    return word ^ word >> 16


def _carried(epoch: Any, place: Any, size: np.uint32) -> tuple[Any, Any]:
    over = place >= size
    return epoch + over.astype(jnp.uint32), jnp.where(over, place - size, place)


def _first_place(step: Any, count: int, size: np.uint32) -> tuple[Any, Any]:
    """`divmod(step * count, size)`, by doubling and adding, since the product can overflow."""
    whole, part = step // size, step % size
    epoch, place = whole, part
    for digit in bin(count)[3:]:
        epoch, place = _carried(2 * epoch, 2 * place, size)
        if digit == "1":
            epoch, place = _carried(epoch + whole, place + part, size)
    return epoch, place


@jax.jit(static_argnums=(2, 3))
def rows_of_steps(data: jax.Array, steps: jax.Array, count: int, size: int) -> jax.Array:
    """For each step, the `count` rows out of `size` that follow those of the earlier steps."""
    rows = np.uint32(size)
    epoch, first = _first_place(steps.astype(jnp.uint32)[:, None], count, rows)
    later, row = _carried(np.uint32(0), first + np.arange(count, dtype=np.uint32)[None], rows)
    # A step's rows lie in its first epoch or the next. Each round of each has a mirror and a hash.
    seeds = _hashed(_hashed(_hashed(~data[0]) + data[1]) + jnp.stack([epoch, epoch + 1]))
    turns = np.arange(1, size.bit_length() + _SPARE_ROUNDS + 1, dtype=np.uint32) * GOLDEN_RATIO
    words = _hashed(seeds[None] + turns[:, None, None, None])

    def swap_or_not(row: jax.Array, keys: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        mirror, word = (jnp.where(later == 1, key[1], key[0]) for key in keys)
        partner = jnp.where(row > mirror, mirror + rows - row, mirror - row)
        swaps = (jnp.maximum(row, partner) + word) * (word | 1) >> 31 == 1
        return jnp.where(swaps, partner, row), None

    row = varying_as(row, words)
    return jax.lax.scan(swap_or_not, row, (words % rows, _hashed(words)))[0].astype(jnp.int32)
