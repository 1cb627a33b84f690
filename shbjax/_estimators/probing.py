"""What the estimators share: their common settings, and measuring a slope along a line."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base.checks import RADIUS, ScalarOrSchedule
from shbjax._base.packing import Draw
from shbjax._base.tracing import stacked_map
from shbjax._base.trees import widen
from shbjax._base.xla import is_small, kept_in_loop
from shbjax._estimators import resolution
from shbjax._estimators.blocks import Blocks, check_blocks, weighted
from shbjax._estimators.stencils import Stencil, make_stencil

Leaves = list[jax.Array]
#: Maps the leaves and the evaluation's number within the step to `(value, aux)`.
Evaluate = Callable[[Leaves, Any], tuple[jax.Array, Any]]


@dataclasses.dataclass(frozen=True)
class Probing:
    """The settings that every estimator has."""

    radius: ScalarOrSchedule
    _: dataclasses.KW_ONLY
    stencil: str = "central"
    order: int | None = None
    blocks: Blocks | None = None
    precision: str | None = "highest"

    def __post_init__(self) -> None:
        RADIUS.check(self.radius)
        make_stencil(self.stencil, self.order)
        if self.blocks is not None:
            check_blocks(self.blocks)
        if self.precision is not None:
            with jax.default_matmul_precision(self.precision):  # raises for an unknown name
                pass


class Estimate(NamedTuple):
    value: jax.Array
    aux: Any
    grad: Any
    evaluations: Any
    evidence: Any  # see resolution.evidence
    steepest: Any = None  # the largest magnitude among the slopes that were measured


class Slope(NamedTuple):
    slope: jax.Array
    mean: jax.Array
    aux: Any
    evidence: jax.Array


@jax.jit
def shifted(leaves: Leaves, direction: Draw, block: Draw | None, distance: Any) -> Leaves:
    """A new point along the direction. The leaves are never perturbed and restored in place."""
    if not is_small(leaves):
        leaves, direction, block, distance = kept_in_loop((leaves, direction, block, distance))
    # Even with no block this ends in a select, which keeps XLA's CPU backend from handing the
    # arithmetic to a slower library along with the objective's first reduction.
    weights = [distance] * len(leaves) if block is None else block(leaves)
    points = []
    for leaf, move, weight in zip(leaves, direction(leaves), weights, strict=True):
        wide = widen(leaf)
        step = jnp.asarray(distance, wide.dtype) * move.astype(wide.dtype)
        points.append(jnp.where(weight != 0, (wide + step).astype(leaf.dtype), leaf))
    return points


def scaled(direction: Draw, slope: jax.Array, leaves: Leaves) -> Leaves:
    """The direction times the slope, in at least float32."""
    dtypes = [widen(leaf).dtype for leaf in leaves]
    pairs = zip(direction(leaves), dtypes, strict=True)
    return [slope.astype(dtype) * move.astype(dtype) for move, dtype in pairs]


@jax.jit
def _gradient(direction: Draw, block: Draw | None, slope: jax.Array, leaves: Leaves) -> Leaves:
    pairs = zip(scaled(direction, slope, leaves), leaves, strict=True)
    return weighted([part.astype(leaf.dtype) for part, leaf in pairs], block)


@jax.jit(static_argnums=0)
def _distance(stencil: Stencil, index: Any, radius: Any) -> jax.Array:
    return jnp.asarray(stencil.offsets, float)[index] * radius


@jax.jit(static_argnums=0)
def slope_from(stencil: Stencil, values: jax.Array, aux: Any, centre: Any, radius: Any) -> Slope:
    wide = widen(values)
    # Differences of nearby values are exact, so take them before weighting.
    differences = wide - (wide[0] if centre is None else widen(centre))
    difference = jnp.sum(differences * np.asarray(stencil.weights, wide.dtype))
    return Slope(
        difference / jnp.asarray(radius, wide.dtype),
        jnp.mean(wide),
        jax.tree.map(lambda rows: rows[0], aux),
        resolution.evidence(difference, values, radius),
    )


class Prober(NamedTuple):
    """Measures slopes at one point."""

    evaluate: Evaluate
    leaves: Leaves
    stencil: Stencil
    radius: Any
    centre: jax.Array | None  # the value at the point, if the stencil uses it

    def along(self, direction: Draw, block: Draw | None, line: Any) -> Slope:
        """The slope along the step's direction number `line`."""
        count = len(self.stencil.offsets)

        def point(index: Any) -> tuple[jax.Array, Any]:
            distance = _distance(self.stencil, index, self.radius)
            moved = shifted(self.leaves, direction, block, distance)
            return self.evaluate(moved, 1 + line * count + index)

        # A loop holds one perturbed copy at a time, and compiles the objective once.
        values, aux = stacked_map(point, count, unroll=is_small(self.leaves) and count <= 2)
        return slope_from(self.stencil, values, aux, self.centre, self.radius)

    def from_one_line(self, direction: Draw, block: Draw | None) -> Estimate:
        """The estimate of a step that probes one direction."""
        line = self.along(direction, block, 0)
        grad = _gradient(direction, block, line.slope, self.leaves)
        count = len(self.stencil.offsets)
        return Estimate(line.mean, line.aux, grad, count, line.evidence, abs(line.slope))
