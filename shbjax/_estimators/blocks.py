"""Ways to choose the block of coordinates that a step touches.

A choice is a weight for each coordinate: zero outside the block, and with mean 1, so that a
weighted gradient stays unbiased. The whole pytree counts as one vector.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from shbjax._base import draws
from shbjax._base.checks import RATE, ScalarOrSchedule, check_count
from shbjax._base.keys import Stream
from shbjax._base.packing import Draw, per_leaf
from shbjax._base.trees import (
    PyTree,
    Shapes,
    flat_indices,
    for_each_leaf,
    shapes_of,
    total_size,
    wide_dtype,
    widen,
)


@runtime_checkable
class Blocks(Protocol):
    """A rule that chooses each step's coordinates, for `block_update` or an estimator's `blocks`.

    Any object with a pure `draw` is one. If it also has `is_one_coordinate = True`,
    `FiniteDifference` does not search for the coordinates of a block.
    """

    def draw(self, stream: Stream, tree: PyTree) -> Any:
        """A weight for each coordinate: 0 outside the block, and on average 1 for no bias.

        `tree` is the gradient in `block_update`, and the params in an estimator. Return a prefix
        tree of it, whose entries broadcast to the leaves. To store less, as the built-in rules do,
        return a `jax.tree_util.Partial` that maps the list of leaves to the list of weights.
        """


def _divided(chosen: Draw, mean: Any, leaves: Sequence[jax.Array]) -> list[jax.Array]:
    dtype = wide_dtype(*leaves)
    scale = 1 / jnp.asarray(mean, dtype)
    return [times.astype(dtype) * scale for times in chosen(leaves)]


@jax.jit(static_argnums=1)
def _window_starts(source: Stream, shapes: Shapes) -> list[jax.Array]:
    """Where a window with a uniform start begins, counted from each leaf's first coordinate."""
    start = draws.integers(source, (), total_size(shapes))
    firsts = [0, *itertools.accumulate(map(math.prod, shapes))]
    return per_leaf(lambda i: start - firsts[i], len(shapes))


def _window(starts: list[jax.Array], length: Any, leaves: Sequence[jax.Array]) -> list[jax.Array]:
    shapes = shapes_of(leaves)
    total = total_size(shapes)
    gaps = (flat_indices((s,), start)[0] for s, start in zip(shapes, starts, strict=True))
    return [jnp.where(gap < 0, gap + total, gap) < length for gap in gaps]


def _whole_leaves(chosen: list[jax.Array], leaves: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.broadcast_to(flag, jnp.shape(x)) for flag, x in zip(chosen, leaves, strict=True)]


@jax.jit(static_argnums=(1, 2))
def _choose_leaves(source: Stream, total: int, count: int) -> list[jax.Array]:
    if count == 1:  # much quicker than a sort
        chosen = draws.integers(source, (), total)
        return per_leaf(lambda i: chosen == i, total)
    ranks = jax.random.permutation(source.generator(), total)
    return per_leaf(lambda i: ranks[i] < count, total)


@dataclasses.dataclass(frozen=True)
class SingleCoordinate:
    """One coordinate out of d, chosen uniformly and scaled by d (the paper's option 2)."""

    is_one_coordinate: ClassVar[bool] = True

    def draw(self, stream: Stream, tree: PyTree) -> Draw:
        return ContiguousBlock(1).draw(stream, tree)


@dataclasses.dataclass(frozen=True)
class MultiCoordinate:
    """`count` coordinates drawn with replacement, each draw scaled by d/count (option 3)."""

    count: int

    def __post_init__(self) -> None:
        check_count("count", self.count)

    def draw(self, stream: Stream, tree: PyTree) -> Draw:
        shapes = shapes_of(jax.tree.leaves(tree))
        chosen = draws.counts(stream, shapes, self.count)
        return Partial(_divided, chosen, self.count / max(total_size(shapes), 1))


@dataclasses.dataclass(frozen=True)
class Bernoulli:
    """Each coordinate with probability `rate`, scaled by 1/rate (option 4).

    `rate` is a number in (0, 1] or a schedule. It is honoured to float32 precision.
    """

    rate: ScalarOrSchedule

    def __post_init__(self) -> None:
        RATE.check(self.rate)

    def draw(self, stream: Stream, tree: PyTree) -> Draw:
        shapes = shapes_of(jax.tree.leaves(tree))
        rate = RATE.at(self.rate, stream.step)
        return Partial(_divided, draws.mask(stream, shapes, rate), rate)


@dataclasses.dataclass(frozen=True)
class ContiguousBlock:
    """`size` consecutive coordinates from a uniform start, scaled by d/size.

    The block wraps around from the last leaf to the first, so all coordinates are equally likely.
    """

    size: int

    def __post_init__(self) -> None:
        check_count("size", self.size)

    def draw(self, stream: Stream, tree: PyTree) -> Draw:
        shapes = shapes_of(jax.tree.leaves(tree))
        total = total_size(shapes) or self.size
        if self.size > total:
            raise ValueError(
                f"A block of {self.size} does not fit in {total} coordinates. Use a smaller size."
            )
        chosen = Partial(_window, _window_starts(stream, shapes), self.size)
        return Partial(_divided, chosen, self.size / total)


@dataclasses.dataclass(frozen=True)
class RandomLeaves:
    """`count` whole leaves (layers) out of n, without replacement, scaled by n/count."""

    count: int = 1

    def __post_init__(self) -> None:
        check_count("count", self.count)

    def draw(self, stream: Stream, tree: PyTree) -> Draw:
        shapes = shapes_of(jax.tree.leaves(tree))
        total = len(shapes) or self.count
        if self.count > total:
            raise ValueError(
                f"Cannot choose {self.count} leaves out of {total}. Use a smaller count."
            )
        chosen = Partial(_whole_leaves, _choose_leaves(stream, len(shapes), self.count))
        return Partial(_divided, chosen, self.count / total)


def check_blocks(blocks: Any) -> None:
    if isinstance(blocks, type) or not isinstance(blocks, Blocks):
        raise TypeError(
            "blocks must be an instance of SingleCoordinate, MultiCoordinate, Bernoulli, "
            f"ContiguousBlock, RandomLeaves or another class with draw, not {blocks!r}. "
            "For 20% of the coordinates, pass shbjax.Bernoulli(0.2)."
        )


def _broadcast(weights: list[jax.Array], leaves: Sequence[jax.Array]) -> list[jax.Array]:
    dtype = wide_dtype(*leaves)
    pairs = zip(weights, shapes_of(leaves), strict=True)
    return [jnp.broadcast_to(weight.astype(dtype), shape) for weight, shape in pairs]


def drawn(blocks: Blocks | None, stream: Stream, tree: PyTree) -> Draw | None:
    """The step's block in packed form, or None for all coordinates."""
    if blocks is None:
        return None
    if isinstance(found := blocks.draw(stream, tree), Partial):
        return found
    name = f"What {type(blocks).__name__}.draw returns"
    weights = for_each_leaf(name, found, tree)
    for ours, theirs in zip(shapes_of(weights), shapes_of(jax.tree.leaves(tree)), strict=True):
        if len(ours) > len(theirs) or any(
            a not in (1, b) for a, b in zip(ours[::-1], theirs[::-1], strict=False)
        ):
            raise ValueError(f"{name} must broadcast to each leaf, but {ours} meets {theirs}.")
    return Partial(_broadcast, [jnp.asarray(weight) for weight in weights])


@jax.jit
def weighted(leaves: list[jax.Array], block: Draw | None) -> list[jax.Array]:
    """The leaves times the block's weights: exactly zero outside it, even where they are NaN."""
    if block is None:
        return leaves
    return [
        jnp.where(weight != 0, widen(x) * weight.astype(widen(x).dtype), 0).astype(x.dtype)
        for x, weight in zip(leaves, block(leaves), strict=True)
    ]
