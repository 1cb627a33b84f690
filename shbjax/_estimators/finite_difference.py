"""Differences along one coordinate at a time (Kiefer, Wolfowitz and Blum)."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from shbjax._base.packing import Draw
from shbjax._base.tracing import while_loop, zeros_as
from shbjax._base.trees import flat_indices, select, shapes_of, total_size, widen
from shbjax._base.xla import merged_by_shape
from shbjax._estimators.blocks import weighted
from shbjax._estimators.probing import Leaves, Prober, Probing, Slope
from shbjax._estimators.protocol import Estimate, Query
from shbjax._estimators.stencils import make_stencil


class _Progress(NamedTuple):
    coordinate: jax.Array  # the next to probe, or d when none is left
    lines: jax.Array
    grad: Leaves
    total: jax.Array
    aux: Any
    evidence: jax.Array
    steepest: jax.Array


@dataclasses.dataclass(frozen=True)
class FiniteDifference(Probing):
    """Estimates each partial derivative on its own, so the cost follows the block's size.

    A step costs `order` evaluations for each distinct coordinate in the block, and one more with
    a forward stencil. If a Bernoulli block comes up empty, the point itself is evaluated once.
    `radius`, `stencil`, `order`, `blocks` and `precision` are as in `SPSA`.

    >>> estimate = shbjax.value_and_grad(lambda x: jnp.sum(x**2), shbjax.FiniteDifference(0.5))
    >>> estimate(jnp.array([1.0, 2.0]), key=0)[1].tolist()
    [2.0, 4.0]
    """

    def most_evaluations(self, query: Query) -> Any:
        leaves, block = jax.tree.leaves(query.params), self._block(query)
        size: Any = total_size(shapes_of(leaves))
        if block is not None:
            size = sum(jnp.count_nonzero(weight) for weight in block(leaves))
        stencil = make_stencil(self.stencil, self.order)
        return jnp.maximum(size * len(stencil.offsets) + int(stencil.uses_centre), 1)

    def _from_lines(self, prober: Prober, query: Query, block: Draw | None) -> Estimate:
        if query.block_axis is not None:
            raise ValueError(
                "FiniteDifference cannot take block_axis: every device would move a coordinate at "
                "once. Use SPSA, or shard the parameters with jax.device_put."
            )
        leaves = prober.leaves
        size = total_size(shapes_of(leaves))
        if getattr(self.blocks, "is_one_coordinate", False) and size:
            return prober.from_one_line(Partial(_ones), block)
        first = _next_coordinate(leaves, block, jnp.int32(-1))
        empty = first >= size

        def point_itself() -> tuple[jax.Array, Any]:
            return prober.evaluate(leaves, 0)

        value, aux = zeros_as(point_itself)
        # A loop of zero or one passes, which unlike `cond` does no work under `vmap` when unused.
        lone = empty & (prober.centre is None)
        _, (value, aux) = while_loop(
            lambda carry: carry[0],
            lambda _: (jnp.bool(False), point_itself()),
            (lone, (value, aux)),
        )

        def advance(done: _Progress) -> _Progress:
            line = prober.along(Partial(_unit, done.coordinate), None, done.lines)
            return _record(done, line, leaves, block)

        zeros = [jnp.zeros_like(leaf) for leaf in leaves]
        total = widen(value)
        evidence = -(~empty).astype(jnp.int32)
        start = _Progress(first, jnp.int32(0), zeros, total, aux, evidence, jnp.zeros_like(total))
        end = while_loop(lambda done: done.coordinate < size, advance, start)
        mean = end.total / jnp.maximum(end.lines, 1).astype(total.dtype)
        evaluations: Any = end.lines * len(prober.stencil.offsets) + lone.astype(jnp.int32)
        if block is None and size:
            evaluations = size * len(prober.stencil.offsets)
        grad = weighted(end.grad, block)
        return Estimate(mean, grad, evaluations, end.aux, end.evidence, end.steepest)


def _ones(leaves: Sequence[jax.Array]) -> Leaves:
    return [jnp.ones_like(leaf) for leaf in leaves]


def _unit(coordinate: jax.Array, leaves: Sequence[jax.Array]) -> Leaves:
    return [(gap == 0).astype(jnp.float32) for gap in flat_indices(shapes_of(leaves), coordinate)]


@jax.jit
def _next_coordinate(leaves: Leaves, block: Draw | None, after: jax.Array) -> jax.Array:
    if block is None:
        return after + 1
    shapes = shapes_of(leaves)
    none, candidates = jnp.int32(total_size(shapes)), []
    for leaf, gap, weight in zip(leaves, flat_indices(shapes, after), block(leaves), strict=True):
        # Reading the leaf makes the search follow its sharding. A NaN leaf gives a NaN value.
        later = (weight != 0) & (gap > 0) & ~jnp.isnan(leaf)
        candidates.append(jnp.where(later, after + gap, none))
    least = [jnp.min(part, initial=none) for part in merged_by_shape(candidates, jnp.minimum)]
    return jnp.min(jnp.stack([none, *least]))


@jax.jit
def _record(done: _Progress, line: Slope, leaves: Leaves, block: Draw | None) -> _Progress:
    units = zip(_unit(done.coordinate, leaves), done.grad, strict=True)
    return _Progress(
        _next_coordinate(leaves, block, done.coordinate),
        done.lines + 1,
        [jnp.where(unit != 0, line.slope.astype(g.dtype), g) for unit, g in units],
        done.total + line.mean,
        select(done.lines == 0, line.aux, done.aux),
        jnp.maximum(done.evidence, line.evidence),
        jnp.maximum(done.steepest, abs(line.slope)),
    )
