"""Noticing within a few steps that a rate is unstable, which makes raising it safe."""

import jax
import jax.numpy as jnp

from shbjax._base.trees import PyTree
from shbjax._stationarity.protocol import Verdict, no_limit, scalar
from shbjax._stationarity.surge import SurgeState

_TOLERANCE, _HEADROOM = 4.0, 4.0
_SOON, _DEEPEST_CUT = 10, 16.0


def init(params: PyTree) -> SurgeState:
    values = 0, 0, _TOLERANCE, no_limit(params), 0
    return SurgeState(*(scalar(params, value) for value in values))


def observe(
    state: SurgeState, energy: jax.Array, step: jax.Array, scale: jax.Array, verdict: Verdict
) -> tuple[SurgeState, jax.Array, jax.Array]:
    """What to divide the rate and this step by: 1, unless the squared gradient norm has spiked.

    The step of an alarm is no longer than a usual one, or it would climb a steep wall further.

    Each alarm doubles the tolerance, so that heavy-tailed noise soon stops causing them, while
    exponential growth always does. It also bars that rate until the run is twice as old.

    Before a raise, the usual level drops to that of the test's last window. Otherwise it would
    remember the last spike, and let each new one grow further.
    """
    age = step.astype(energy.dtype)
    recent = 0.75 * state.recent_energy + 0.25 * energy
    settling = (step < 4) | (state.usual_energy == 0)
    # Just after an alarm the usual level is that alarm's, so one step can show that it goes on.
    again = (2 * age - state.ceiling_until <= 2 * _SOON) & (state.ceiling_until > 0)
    topped = again & (energy > _TOLERANCE * state.usual_energy)
    alarm = ~settling & (topped | (recent > state.tolerance * state.usual_energy))
    pull = jnp.minimum(energy, _TOLERANCE * state.usual_energy) - state.usual_energy
    usual = state.usual_energy + 4 / (age + 8) * pull
    ceiling = jnp.where(age < state.ceiling_until, state.ceiling, no_limit(scale))
    raising = verdict.drifting & (scale < ceiling)
    usual = jnp.where(raising, jnp.minimum(usual, _HEADROOM * verdict.energy), usual)
    relaxed = jnp.where(raising, jnp.maximum(state.tolerance / 2, _TOLERANCE), state.tolerance)
    # A spike that outlasts one halving shows, by its growth, how far the rate is from stable.
    growth = jnp.where(alarm, jnp.maximum(jnp.sqrt(energy / state.usual_energy), 2), 1)
    cut = jnp.minimum(growth, jnp.where(again, _DEEPEST_CUT, 2))
    state = SurgeState(
        jnp.where(alarm, energy, recent),
        jnp.where(settling | alarm, jnp.maximum(energy, state.usual_energy), usual),
        jnp.where(alarm, 2 * state.tolerance, relaxed),
        jnp.where(alarm, scale / cut, ceiling),
        jnp.where(alarm, 2 * age, state.ceiling_until),
    )
    return state, cut, growth
