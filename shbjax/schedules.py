"""Schedules: functions from the step, counted from 0, to a value. Optax's work too."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shbjax._base.checks import Scalar, Setting

__all__ = ["nesterov_momentum", "power_decay"]

_POWER = Setting("power", lambda x: abs(x) < float("inf"), "finite, such as 1.0")
_TIMESCALE = Setting("timescale", lambda x: x > 0, "a positive number of steps")


@jax.jit
def _power_decay(step: Any, init_value: Any, power: Any, timescale: Any) -> jax.Array:
    step, init_value, power, timescale = (
        jnp.asarray(x).astype(float) for x in (step, init_value, power, timescale)
    )
    return init_value / (1 + step / timescale) ** power


@dataclasses.dataclass(frozen=True)
class PowerDecay:
    """What `power_decay` returns. Equal schedules share a compilation in `run`."""

    init_value: Scalar
    power: Scalar
    timescale: Scalar

    def __call__(self, step: Any) -> jax.Array:
        return _power_decay(step, self.init_value, self.power, self.timescale)


def power_decay(init_value: Scalar, power: Scalar, timescale: Scalar = 1) -> Callable[[Any], Any]:
    """The schedule `init_value / (1 + t / timescale) ** power`. A negative power grows.

    >>> float(shbjax.schedules.power_decay(1.0, 1.0, 200)(200))
    0.5
    """
    _POWER.check(power)
    _TIMESCALE.check(timescale)
    return PowerDecay(init_value, power, timescale)


def nesterov_momentum(step: Any) -> jax.Array:
    """Nesterov's sequence `(t + 2) / (t + 5)`, for `heavy_ball(..., nesterov=True)`.

    >>> round(float(shbjax.schedules.nesterov_momentum(0)), 6)
    0.4
    """
    step = jnp.asarray(step).astype(float)
    return jnp.minimum((step + 2) / (step + 5), 1 - jnp.finfo(step.dtype).eps)
