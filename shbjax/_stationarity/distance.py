"""The distance test of Pesme, Dieuleveut and Flammarion (arXiv 2007.00534)."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from shbjax._base.checks import Setting, check_count
from shbjax._base.trees import PyTree, select, wide_zeros, widen
from shbjax._base.xla import replaced_if
from shbjax._stationarity.protocol import Observation, Verdict, count, scalar

_RATIO = Setting("ratio", lambda x: (x > 1) & (x < 100), "between 1 and 100, such as 1.5")
_THRESHOLD = Setting("threshold", lambda x: (x > 0) & (x < 2), "a slope in (0, 2), such as 0.6")


class DistanceState(NamedTuple):
    """The state of `DistanceTest`: the parameters at the last cut, and the last check."""

    anchor: PyTree
    stage_steps: jax.Array
    checked_at: jax.Array
    checked_distance: jax.Array
    log_slope: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistanceTest:
    """Declares stationarity when the squared distance from the last cut stops growing.

    Against the step count, on logarithmic axes, that distance has slope 2 while the parameters
    drift, 1 while they diffuse, and 0 once they are confined. The statistic is the slope.

    Args:
        ratio: How much later each check comes than the one before, counted from the last cut.
        threshold: The slope under which the test fires.
        first_check: The steps before the distance is first measured.
    """

    ratio: float = 1.5
    threshold: float = 0.6
    first_check: int = 32
    reads_last_move: ClassVar[bool] = False
    may_drift: ClassVar[bool] = False

    def __post_init__(self) -> None:
        _RATIO.check(self.ratio)
        _THRESHOLD.check(self.threshold)
        check_count("first_check", self.first_check)

    def init(self, params: PyTree) -> DistanceState:
        return DistanceState(
            wide_zeros(params), count(), count(), scalar(params), scalar(params, 2)
        )

    def observe(self, state: DistanceState, seen: Observation) -> tuple[Any, Verdict]:
        if seen.params is None:
            raise TypeError("DistanceTest needs the params: update(grads, state, params).")
        steps, here = state.stage_steps, jax.tree.map(widen, seen.params)
        never, anchor = replaced_if(steps == 0, lambda: here, state.anchor)
        now, before = (n.astype(seen.energy.dtype) for n in (steps, state.checked_at))

        def squared_distance() -> jax.Array:
            away = jax.tree.map(jnp.subtract, here, anchor)
            return seen.inner(away, away)

        check = now >= jnp.maximum(self.ratio * before, self.first_check)
        distance = seen.measure_if(check, squared_distance)
        slope = jnp.log(distance / state.checked_distance) / jnp.log(now / before)
        judged = check & jnp.isfinite(slope)
        stationary = judged & (slope < self.threshold)
        slope = jnp.where(judged, slope, state.log_slope)
        measured = check & jnp.isfinite(distance)
        checked = select(measured, (steps, distance), (state.checked_at, state.checked_distance))
        rest = [jnp.where(stationary, 0, x) for x in (steps + 1, *checked)]
        return DistanceState(anchor, rest[0], rest[1], rest[2], slope), Verdict(
            slope, stationary, retracted=never
        )
