"""The default test: do the gradients add up to more or less than a random walk would?"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base.tracing import any_lane, only_when
from shbjax._base.trees import PyTree, wide_zeros, widen
from shbjax._base.xla import replaced_if
from shbjax._stationarity import path
from shbjax._stationarity.protocol import Observation, Verdict, count, scalar

_SHORTEST_WINDOW = 16
_STALLED, _CONFINED, _DRIFTING = 0.1, 0.7, 1.5
#: A drift of the path raises the rate only if it has this share of the speed that was asked for.
_LEAST_SPEED = 0.1
#: Negative values of `checks_done`, for which `gradient_sum` holds the parameters at the window's
#: start: one step after a raise; and at the start and in the rest of a window of the path test.
_RAISED, _STARTING, _FOLLOWING, _FOLLOWING_WITHOUT_CUTS = -1, -2, -3, -4


class DriftState(NamedTuple):
    """The state of `DriftTest`: the sums over its window, and the last ratio R."""

    gradient_sum: PyTree
    energy_sum: jax.Array
    window_steps: jax.Array
    window_start: jax.Array
    checks_done: jax.Array
    drift_ratio: jax.Array


@dataclasses.dataclass(frozen=True)
class DriftTest:
    """Compares progress with noise, by the ratio `R = |sum of g|**2 / sum of |g|**2`.

    R is 1 for a random walk, larger while the parameters drift, and smaller once curvature confines
    them. On a quadratic, it is about the loss shed during the window over four times the loss that
    noise sustains. It has no units and holds at any momentum, so the test has no settings.

    A window that starts at step t is checked after t/8, t/4 and t/2 steps (at least 16, 32 and 64).
    The test fires if R < 0.1, or if R < 0.7 and the last doubling cut it to under 0.7 of what it
    was, which means that no slow direction is still advancing. If R > 1.5 it asks for a larger
    rate. Either answer starts a new window.

    After a projection, a mask or weight decay, the gradients point one way even at the answer. So
    the step after each raise checks that the parameters made the move that was asked for. If not,
    the raise is taken back, and from then on R is that of the parameters' own moves.
    """

    reads_last_move: ClassVar[bool] = False

    def init(self, params: PyTree) -> DriftState:
        counts = count(), count(), count()
        return DriftState(wide_zeros(params), scalar(params), *counts, scalar(params, 1))

    def observe(self, state: DriftState, seen: Observation) -> tuple[Any, Verdict]:
        if seen.params is None or seen.momentum is None:
            return _by_gradients(state, seen, np.False_)
        code, steps = state.checks_done, state.window_steps + 1
        ending = (code < _STARTING) & (steps >= 2 * _shortest_window(state))
        due = ending | (code == _RAISED) | (code == _STARTING)
        found = only_when(any_lane(due), lambda: _by_path(state, seen))
        retracted = (code == _RAISED) & found.altered
        on_path = retracted | (code < _RAISED)
        after, verdict = _by_gradients(state, seen, on_path)

        sampled = on_path & due & ~ending
        stationary, drifting = ending & found.stationary, ending & found.drifting
        code = jnp.where(ending, _STARTING, jnp.where(sampled, found.code, code))
        code = jnp.where(on_path, code, jnp.where(verdict.drifting, _RAISED, after.checks_done))
        energy = jnp.where(sampled, found.square, state.energy_sum)
        ratio = jnp.where(ending, found.ratio, after.drift_ratio)
        anchoring = (code == _RAISED) | (code == _STARTING)
        never, total = replaced_if(
            anchoring, lambda: jax.tree.map(widen, seen.params), after.gradient_sum
        )
        after = DriftState(
            total,
            jnp.where(on_path, energy, after.energy_sum),
            jnp.where(ending, 0, after.window_steps),
            after.window_start + jnp.where(ending, steps, 0),
            code,
            ratio,
        )
        return after, Verdict(
            ratio,
            verdict.stationary | stationary,
            drifting=verdict.drifting | drifting,
            energy=jnp.where(on_path, seen.energy, verdict.energy),
            retracted=retracted | never,
        )


def _shortest_window(state: DriftState) -> jax.Array:
    return jnp.maximum(state.window_start // 8, _SHORTEST_WINDOW)


def _by_gradients(state: DriftState, seen: Observation, idle: Any) -> tuple[DriftState, Verdict]:
    """If `idle`, it only counts the step."""
    fresh, checks = (state.window_steps == 0) & ~idle, jnp.maximum(state.checks_done, 0)

    def added(so_far: jax.Array, grad: jax.Array) -> jax.Array:
        return jnp.where(fresh, grad, jnp.where(idle, so_far, so_far + grad))

    total = jax.tree.map(added, state.gradient_sum, seen.grad)
    energy = jnp.where(fresh, 0, state.energy_sum) + seen.energy
    steps = state.window_steps + (seen.usable | idle).astype(jnp.int32)
    check = (steps >= _shortest_window(state) << checks) & ~idle

    ratio = seen.measure_if(check, lambda: seen.inner(total, total)) / energy
    judged = check & jnp.isfinite(ratio)
    falling = (checks > 0) & (ratio < _CONFINED * jnp.minimum(state.drift_ratio, 1))
    stationary = judged & ((ratio < _STALLED) | falling)
    drifting = judged & (ratio > _DRIFTING)
    over = stationary | drifting | (check & (checks == 2))
    state = DriftState(
        total,
        energy,
        jnp.where(over, 0, steps),
        state.window_start + jnp.where(over, steps, 0),
        jnp.where(over, 0, checks + check.astype(jnp.int32)),
        jnp.where(judged, ratio, state.drift_ratio),
    )
    mean = energy / steps.astype(energy.dtype)
    return state, Verdict(state.drift_ratio, stationary, drifting=drifting, energy=mean)


class _Path(NamedTuple):
    # One step into a window:
    altered: jax.Array
    square: jax.Array
    code: jax.Array
    # At its end:
    ratio: jax.Array
    stationary: jax.Array
    drifting: jax.Array


def _by_path(state: DriftState, seen: Observation) -> _Path:
    """The window's first move, in `energy_sum`, stands for all. Momentum makes them alike."""
    way = path.compare(seen, state.gradient_sum)
    length = (state.window_steps + 1).astype(seen.energy.dtype)
    ratio = way.square / (length * state.energy_sum * (1 + seen.momentum) / (1 - seen.momentum))
    judged = jnp.isfinite(ratio)
    swift = way.square > (_LEAST_SPEED * length) ** 2 * way.asked
    # A link that saves moves up, as `apply_every` does, makes one step's too long or empty.
    moved = way.square > 0
    return _Path(
        way.altered,
        jnp.where(moved, jnp.minimum(way.square, way.asked), way.asked),
        jnp.where(moved & ~way.decayed, np.int32(_FOLLOWING), np.int32(_FOLLOWING_WITHOUT_CUTS)),
        jnp.where(judged, ratio, state.drift_ratio),
        judged & (ratio < _STALLED) & (state.checks_done == _FOLLOWING),
        judged & (ratio > _DRIFTING) & swift,
    )
