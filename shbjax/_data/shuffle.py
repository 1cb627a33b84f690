"""An endless sequence of shuffled epochs, any part of which can be computed on its own.

Each epoch's permutation is the swap-or-not shuffle of Hoang, Morris and Rogaway (arXiv 1208.1176).
It needs no sort and no stored order, so a step's batch depends only on the key and the step.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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


@jax.jit(static_argnums=(2, 3), inline=True)
def rows_of_step(data: jax.Array, step: Any, count: int, size: int) -> jax.Array:
    """The `count` rows, out of `size`, that follow those of the earlier steps."""
    rows = np.uint32(size)
    epoch, first = _first_place(jnp.asarray(step).astype(jnp.uint32), count, rows)
    epoch, row = _carried(epoch, first + jnp.arange(count, dtype=jnp.uint32), rows)
    seed = _hashed(_hashed(_hashed(~data[0]) + data[1]) + epoch)
    for turn in range(size.bit_length() + _SPARE_ROUNDS):
        word = _hashed(seed + np.uint32(0x9E3779B9 * (turn + 1) % 2**32))
        mirror = word % rows
        partner = jnp.where(row > mirror, mirror + rows - row, mirror - row)
        swaps = _hashed(jnp.maximum(row, partner) ^ word) >> 31 == 1
        row = jnp.where(swaps, partner, row)
    return row.astype(jnp.int32)
