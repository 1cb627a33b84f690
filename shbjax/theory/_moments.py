"""An oracle's bias and variance by Monte Carlo, beside Lemma 4."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base import keys
from shbjax._base.checks import RATE, check_count, check_same_shapes
from shbjax._base.keys import KeyLike, Tag
from shbjax._base.trees import PyTree, inner, shapes_of, total_size, widen
from shbjax._estimators import blocks as options
from shbjax._estimators.blocks import Blocks


def block_variance(blocks: Blocks | None, mean: PyTree, variance: float, step: int = 0) -> float:
    """Lemma 4: `E|h - mean|**2` after a block update, given its value `variance` before.

    It is `e * |mean|**2 + (1 + e) * variance`, where e is the variance of one coordinate's weight.
    For `MultiCoordinate(N)` e is `(d - 1) / N`; the paper misprints it as `d - 1`. For a rule of
    your own, which the lemma does not cover, it is NaN.

    >>> shbjax.theory.block_variance(shbjax.Bernoulli(0.5), jnp.ones(3), 1.0)
    5.0
    """
    shapes = shapes_of(jax.tree.leaves(mean))
    size = total_size(shapes)
    match blocks:
        case None:
            excess = 0.0
        case options.SingleCoordinate():
            excess = size - 1
        case options.MultiCoordinate(count):
            excess = (size - 1) / count
        case options.Bernoulli(rate):
            excess = 1 / float(RATE.at(rate, step)) - 1
        case options.ContiguousBlock(length):
            excess = size / length - 1
        case options.RandomLeaves(count):
            excess = len(shapes) / count - 1
        case _:
            options.check_blocks(blocks)
            excess = math.nan
    return excess * float(inner(mean, mean)) + (1 + excess) * variance


class Moments(NamedTuple):
    """Monte Carlo estimates.

    Attributes:
        bias: The norm of the mean error, less the part that sampling noise adds to it.
        bias_error: The norm of that sampling noise. A bias below it is not resolved.
        variance: `E|h - E h|**2`, summed over coordinates, after the block update.
        variance_error: Its standard error.
        predicted_variance: Lemma 4's value, from the moments before the block update.
    """

    bias: float
    bias_error: float
    variance: float
    variance_error: float
    predicted_variance: float


def measure_oracle(
    oracle: Callable[[jax.Array], PyTree],
    gradient: PyTree,
    *,
    key: KeyLike,
    blocks: Blocks | None = None,
    num_samples: int = 10_000,
) -> Moments:
    """Measures a stochastic gradient `oracle(key)` against the true one, in O(d) memory.

    >>> g = shbjax.value_and_grad(jnp.sum, shbjax.SPSA(0.1))
    >>> oracle = lambda key: g(jnp.zeros(5), key=key)[1]
    >>> found = shbjax.theory.measure_oracle(oracle, jnp.ones(5), key=0)
    >>> round(found.variance / 10)
    2
    """
    check_count("num_samples", num_samples, least=2)
    if blocks is not None:
        options.check_blocks(blocks)
    data, truth = keys.key_data(key), jax.tree.leaves(jax.tree.map(widen, gradient))

    def draw(number: jax.Array) -> list[list[jax.Array]]:
        """One gradient's error, before and after the block update."""
        drawn = oracle(keys.stream(data, Tag.BATCH, number).key())
        check_same_shapes(drawn, gradient)
        full = [h.astype(g.dtype) for h, g in zip(jax.tree.leaves(drawn), truth, strict=True)]
        source = keys.stream(data, Tag.MASK, 0, number)  # a scheduled rate is read at step 0
        masked = options.weighted(full, options.drawn(blocks, source, drawn))
        return [jax.tree.map(jnp.subtract, h, truth) for h in (full, masked)]

    def add(sums: Any, number: jax.Array) -> tuple[Any, list[jax.Array]]:
        errors = draw(number)
        return jax.tree.map(jnp.add, sums, errors), [inner(error, error) for error in errors]

    zeros = [jax.tree.map(jnp.zeros_like, truth)] * 2
    sums, rows = jax.lax.scan(add, zeros, jnp.arange(num_samples))
    means = jax.tree.map(lambda total: total / num_samples, sums)
    offsets = [float(inner(mean, mean)) for mean in means]
    squares = np.asarray(rows, np.float64)
    before, after = (squares.mean(axis=1) - offsets) * num_samples / (num_samples - 1)
    return Moments(
        bias=float(max(offsets[1] - after / num_samples, 0)) ** 0.5,
        bias_error=float(max(after, 0) / num_samples) ** 0.5,
        variance=float(after),
        variance_error=float(squares[1].std() / num_samples**0.5),
        predicted_variance=block_variance(
            blocks, jax.tree.map(jnp.add, means[0], truth), float(before)
        ),
    )
