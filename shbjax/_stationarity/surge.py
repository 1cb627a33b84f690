"""Noticing within a few steps that a rate is unstable, which makes raising it safe."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from shbjax._base.trees import PyTree
from shbjax._stationarity.protocol import scalar

_TOLERANCE = 4.0


class SurgeState(NamedTuple):
    recent_energy: jax.Array
    usual_energy: jax.Array
    tolerance: jax.Array
    ceiling: jax.Array  # on the rate's multiplier
    ceiling_until: jax.Array


def init(params: PyTree) -> SurgeState:
    return SurgeState(*(scalar(params, value) for value in (0, 0, _TOLERANCE, jnp.inf, 0)))


def observe(
    state: SurgeState, energy: jax.Array, step: jax.Array, scale: jax.Array, raising: jax.Array
) -> tuple[SurgeState, jax.Array]:
    """Whether the squared gradient norm has surged far above its usual level.

    Each alarm doubles the tolerance, so that heavy-tailed noise soon stops causing them, while
    exponential growth always does. It also bars that rate until the run is twice as old.
    """
    age = step.astype(energy.dtype)
    recent = 0.75 * state.recent_energy + 0.25 * energy
    settling = (step < 4) | (state.usual_energy == 0)
    alarm = ~settling & (recent > state.tolerance * state.usual_energy)
    pull = jnp.minimum(energy, _TOLERANCE * state.usual_energy) - state.usual_energy
    usual = state.usual_energy + 4 / (age + 8) * pull
    relaxed = jnp.where(raising, jnp.maximum(state.tolerance / 2, _TOLERANCE), state.tolerance)
    return SurgeState(
        jnp.where(alarm, energy, recent),
        jnp.where(settling | alarm, jnp.maximum(energy, state.usual_energy), usual),
        jnp.where(alarm, 2 * state.tolerance, relaxed),
        jnp.where(alarm, scale / 2, jnp.where(age < state.ceiling_until, state.ceiling, jnp.inf)),
        jnp.where(alarm, 2 * age, state.ceiling_until),
    ), alarm
