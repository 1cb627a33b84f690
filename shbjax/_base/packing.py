"""Where each coordinate of a list of leaves lies in a few pools of random numbers.

Every leaf is viewed as a matrix whose rows follow its leading axis, so that a sharded leaf's draw
shards with it. Leaves with equally many rows form a pool and share one call of the generator,
which keeps a tree of many leaves quick to compile.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from shbjax._base.trees import Shapes, shapes_of
from shbjax._base.xla import materialize

#: A draw in packed form: a pytree that is called with the leaves to expand it. XLA fuses the
#: expansion into whatever uses it.
Draw = Callable[[Sequence[jax.Array]], list[jax.Array]]

WORD = 32
_LONG, _FEW_LEAVES = 1024, 8


class _Slot(NamedTuple):
    pool: int
    start: int
    stop: int
    columns: int


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    size = math.prod(shape)
    for axis in reversed(range(1, len(shape))):
        if size and (columns := math.prod(shape[axis:])) >= WORD:
            return size // columns, columns
    rows = math.gcd(shape[0], 24) if size >= _LONG else 1
    return rows, size // rows


def layout(shapes: Shapes, per_entry: int) -> tuple[list[tuple[int, int]], list[_Slot]]:
    """The pools' shapes and each leaf's place, when one entry serves `per_entry` coordinates."""
    widths: dict[int, int] = {}
    slots = []
    for shape in shapes:
        rows, columns = _as_matrix(shape)
        start = widths.setdefault(rows, 0)
        widths[rows] += -(-columns // per_entry)
        slots.append(_Slot(list(widths).index(rows), start, widths[rows], columns))
    return list(widths.items()), slots


def unpool(pools: list[jax.Array], leaves: Sequence[jax.Array]) -> list[jax.Array]:
    shapes = shapes_of(leaves)
    slots = zip(layout(shapes, 1)[1], shapes, strict=True)
    return [pools[s.pool][:, s.start : s.stop].reshape(shape) for s, shape in slots]


@jax.jit(static_argnums=1, inline=True)
def _unpack(words: jax.Array, columns: int) -> jax.Array:
    # A shift by an iota vectorizes. A table of bit masks becomes a gather, ten times slower.
    place = lax.broadcasted_iota(jnp.uint32, (*words.shape, WORD), 2)
    bits = ((words[:, :, None] >> place) & 1) != 0
    return bits.reshape(len(words), words.shape[1] * WORD)[:, :columns]


def _is_awkward(shape: tuple[int, ...]) -> bool:
    """Whether XLA's CPU backend would need a gather to unpack this leaf inside a consumer."""
    rows, columns = _as_matrix(shape)
    regrouped = len(shape) < 2 or columns != shape[-1]
    return rows * columns >= _LONG and regrouped and columns % WORD != 0


def per_leaf(make: Callable[[int], jax.Array], count: int) -> list[jax.Array]:
    """Each leaf's small share of a draw. Stored apart, they let equal shapes share a kernel."""

    def shares() -> list[jax.Array]:
        return [make(i) for i in range(count)]

    return materialize(shares) if count > _FEW_LEAVES else shares()


def from_words(pools: list[jax.Array], shapes: Shapes) -> Draw:
    """Booleans from packed words. A CPU unpacks awkward leaves now, to a byte a coordinate."""
    slots = layout(shapes, WORD)[1]

    def share(i: int) -> jax.Array:
        return lax.slice_in_dim(pools[slots[i].pool], slots[i].start, slots[i].stop, axis=1)

    shares = dict(enumerate(per_leaf(share, len(shapes))))
    if awkward := [i for i, shape in enumerate(shapes) if _is_awkward(shape)]:
        shares |= materialize(
            lambda: {i: _unpack(shares[i], slots[i].columns) for i in awkward}, only_on_cpu=True
        )
    return Partial(_expand_bits, list(shares.values()))


def _expand_bits(shares: list[jax.Array], leaves: Sequence[jax.Array]) -> list[jax.Array]:
    return [
        (share if share.dtype == bool else _unpack(share, _as_matrix(shape)[1])).reshape(shape)
        for share, shape in zip(shares, shapes_of(leaves), strict=True)
    ]
