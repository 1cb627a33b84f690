"""Random signs, masks, counts and normals over a list of leaves, from few random bits."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from shbjax._base.keys import Stream
from shbjax._base.normal import to_normal
from shbjax._base.packing import WORD, Draw, from_words, layout, unpool
from shbjax._base.platforms import by_platform, draw
from shbjax._base.tracing import fori_loop
from shbjax._base.trees import Shapes, total_size
from shbjax._base.xla import materialize, stored

_ONES = np.uint32(0xFFFFFFFF)


def _expand_signs(bits: Draw, leaves: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.where(bit, np.float32(1), np.float32(-1)) for bit in bits(leaves)]


def _quads(key: jax.Array, count: int) -> list[jax.Array]:
    """All four words of `count` hashes, where `jax.random.bits` would keep only their XOR."""
    quads = jax.random.key_data(jax.random.split(key, count))
    return [quads[:, word] for word in range(4)]


def _interleaved(source: Stream, pool: int, count: int) -> jax.Array:
    # As selects, the four words share one hash; XLA would repeat it for each if stacked.
    a, b, c, d = (word[:, None] for word in _quads(source.generator(pool), count))
    lane = lax.broadcasted_iota(jnp.int32, (count, 4), 1)
    return jnp.where(lane == 0, a, jnp.where(lane == 1, b, jnp.where(lane == 2, c, d)))


@functools.partial(draw, static_argnums=(1, 2, 3))
def _word_pools(source: Stream, shapes: Shapes, per_word: int, convert: Any) -> list[jax.Array]:
    def filled(pool: int, rows: int, quads: int) -> jax.Array:
        flat = materialize(lambda: convert(_interleaved(source, pool, rows * quads)))
        return flat.reshape(rows, 4 * quads)

    pools = enumerate(layout(shapes, per_word)[0])
    return [filled(pool, rows, -(-width // 4)) for pool, (rows, width) in pools]


@jax.jit(static_argnums=1)
def signs(source: Stream, shapes: Shapes) -> Draw:
    """Independent values of +1 and -1, in float32."""
    pools = _word_pools(source, shapes, WORD, jnp.asarray)
    return Partial(_expand_signs, from_words(pools, shapes))


def _bernoulli_words(source: Stream, pool: int, count: int, rate: jax.Array) -> jax.Array:
    """Words whose bits are each 1 with probability `rate`.

    If a bit is 1 with probability p, then OR with a fair bit gives (1 + p)/2 and AND gives p/2.
    Following the rate's binary digits from the last to the first builds it up, 32 coordinates at a
    time. The digits beyond the last set the chance that a word starts as all ones, so the rate is
    not rounded. That shared start correlates a word's bits, by under 0.002 for rates up to 0.99.
    """
    # One pass uses the generator's four words. Each factor 16 below 1 takes one more.
    passes = 2 + jnp.sum(rate < 16.0 ** -np.arange(1, 7, dtype=np.float32), dtype=jnp.int32)
    scaled = rate * (1 << (4 * passes - 1).astype(jnp.uint32)).astype(rate.dtype)
    digits = jnp.floor(scaled).astype(jnp.uint32)
    remainder = ((scaled - jnp.floor(scaled)) * 2.0**31).astype(jnp.uint32)

    def refine(index: jax.Array, mask: jax.Array) -> jax.Array:
        for word, fair in enumerate(_quads(source.generator(8 * pool + index), count)):
            place = jnp.asarray(4 * index + word - 1).astype(jnp.uint32)
            mask = jnp.where((digits >> place) & 1, mask | fair, mask & fair)
            if word == 0:
                start = jnp.where(fair >> 1 < remainder, _ONES, np.uint32(0))
                mask = jnp.where(index == 0, start, mask)
        return mask

    def after(first: int) -> jax.Array:
        mask = jnp.zeros(count, jnp.uint32)
        for index in range(first):
            mask = refine(jnp.int32(index), mask)
        return fori_loop(jnp.int32(first), passes, refine, stored(mask) if first else mask)

    # With two passes written out, rates of 1/16 or more leave the loop nothing to do.
    return jnp.where(rate < 1, by_platform(lambda: after(0), lambda: after(2)), _ONES)


@functools.partial(draw, static_argnums=1)
def _bernoulli_pools(source: Stream, shapes: Shapes, rate: jax.Array) -> list[jax.Array]:
    return [
        _bernoulli_words(source, pool, math.prod(shape), rate).reshape(shape)
        for pool, shape in enumerate(layout(shapes, WORD)[0])
    ]


@jax.jit(static_argnums=1)
def mask(source: Stream, shapes: Shapes, rate: Any) -> Draw:
    """Booleans, each true with probability `rate`. A NaN rate selects everything."""
    return from_words(_bernoulli_pools(source, shapes, jnp.asarray(rate, jnp.float32)), shapes)


@jax.jit(static_argnums=(1, 2))
def counts(source: Stream, shapes: Shapes, count: int) -> Draw:
    """How often each coordinate comes up in `count` uniform draws with replacement."""
    chosen = integers(source, (count,), total_size(shapes))
    pools = []
    for rows, width in layout(shapes, 1)[0]:
        pool = jnp.zeros((rows, width), np.min_scalar_type(count))
        if width:
            row = jnp.where(chosen < 0, rows, chosen // width)
            pool = pool.at[row, chosen % width].add(1, mode="drop")
        pools.append(pool)
        chosen -= rows * width
    return Partial(unpool, pools)


@jax.jit(static_argnums=(1, 2))
def integers(source: Stream, shape: tuple[int, ...], stop: int) -> jax.Array:
    """Integers in [0, stop): 64 random bits times `stop`, so uniform to one part in 2**33."""
    if stop >= 2**31:
        raise ValueError(
            f"Cannot choose among {stop} coordinates; the limit is 2**31 - 1. "
            "Use Bernoulli or RandomLeaves blocks."
        )
    high, low = _quads(source.generator(), math.prod(shape))[:2]
    middle = high * np.uint32(stop)
    carry = (middle + lax.mulhi(low, np.uint32(stop)) < middle).astype(jnp.uint32)
    return (lax.mulhi(high, np.uint32(stop)) + carry).astype(jnp.int32).reshape(shape)


@jax.jit(static_argnums=1)
def normals(source: Stream, shapes: Shapes) -> Draw:
    """Independent standard normals in float32, by the inverse distribution function."""
    return Partial(unpool, _word_pools(source, shapes, 1, to_normal))
