"""Gains for `run`, measured the way `minimize` measures its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base import draws, keys
from shbjax._base.checks import MOMENTUM, RATE, check_floats
from shbjax._base.keys import KeyLike, Tag
from shbjax._base.tracing import is_traced, plain_arithmetic
from shbjax._base.trees import PyTree, flatten, select, shapes_of, widen
from shbjax._estimators.oracle import Oracle
from shbjax._estimators.probing import shifted
from shbjax._estimators.spsa import SPSA
from shbjax._minimize import gauge as gauges

_LINES, _MOST_ROUNDS, _MEASURING_ROUNDS = 4, 40, 6
_CONTRAST = 10.0


class Gains(NamedTuple):
    """Settings for SPSA with heavy ball, and the measurements behind them.

    Attributes:
        radius: For `SPSA`: the perturbation of each coordinate.
        learning_rate: For `heavy_ball`: `(1 - momentum) / curvature`, half the largest stable one.
        momentum: The momentum that the learning rate is for.
        curvature: The trace of the Hessian.
        noise: About the standard deviation of one evaluation, and at least its rounding error.
        num_evaluations: What the calibration cost.
    """

    radius: Any
    learning_rate: Any
    momentum: Any
    curvature: Any
    noise: Any
    num_evaluations: Any


def gains_from(
    radius: Any, second_diff: Any, noise: Any, momentum: float, evaluations: Any
) -> Gains:
    curvature = 2 * second_diff / radius / radius
    return Gains(radius, (1 - momentum) / curvature, momentum, curvature, noise, evaluations)


@plain_arithmetic()
def calibrate(
    fun: Callable[..., Any],
    params: PyTree,
    *,
    key: KeyLike,
    momentum: float = 0.9,
    mask_rate: float = 1.0,
    sample: Callable[[jax.Array], Any] | None = None,
    args: tuple[Any, ...] = (),
    noise_key: str | None = None,
) -> Gains:
    """Measures a radius and a learning rate for `run`, in one or two hundred evaluations.

    The radius is the one at which curvature stands ten times above the noise, or less if the
    objective stops growing before that. The gains suit the neighbourhood of `params`; with noise,
    let the rate decay from there.

    Args:
        fun: A JAX objective, as `run` takes it.
        params: Where to measure.
        key: A JAX key or an int.
        momentum: The momentum that `heavy_ball` will have.
        mask_rate: The rate of a `block_update` that will follow the estimate. `SPSA(blocks=...)`
            needs no allowance.
        sample: As in `run`. For `data = batches(...)`, pass `data.batch`.
        args: As in `run`.
        noise_key: As in `run`.

    >>> gains = shbjax.calibrate(lambda x: jnp.sum(x**2), jnp.ones(50), key=0)
    >>> round(gains.curvature / 100, 1)
    1.0
    """
    MOMENTUM.check(momentum)
    RATE._replace(name="mask_rate").check(mask_rate)
    check_floats(params, "calibrate")
    if is_traced():
        raise ValueError(
            "calibrate decides on the host when to stop. Call it outside jit and vmap."
        )
    oracle, data = Oracle(fun, SPSA(1.0), noise_key=noise_key), keys.key_data(key)
    leaves, structure = flatten(jax.tree.map(jnp.asarray, params))
    which, distances = gauges.offsets(_LINES)

    @jax.jit
    def measure(leaves: Any, args: Any, gauge: gauges.Gauge, radius: Any, turn: Any) -> Any:
        args = oracle.with_batch(sample, args, data, turn)

        def value(point: tuple[jax.Array, ...]) -> jax.Array:
            source = keys.stream(data, Tag.DIRECTION, turn, point[1])
            moved = shifted(leaves, draws.signs(source, shapes_of(leaves)), None, point[2] * radius)
            return oracle.evaluate(structure.unflatten(moved), args, data, turn, point[0])[0]

        values = jax.lax.map(value, (np.arange(len(which)), which, distances.astype(np.float32)))
        floor = 30 * float(jnp.finfo(values.dtype).eps) * abs(widen(values[0]))
        values = widen(values)
        gauge = jax.tree.map(lambda x: x.astype(values.dtype), gauge)
        after, reading = gauges.read(gauge, values, floor, jnp.bool(True))
        heard = gauges.from_repeats(gauge, values, floor)[0]
        return select(radius == 0, heard, after), reading, values

    sizes = [float(jnp.finfo(x.dtype).eps) * float(jnp.max(abs(x), initial=0)) for x in leaves]
    least = max(4 * max(sizes, default=0), 1e-12)
    gauge, radius, widest = gauges.fresh_gauge(jnp.float32(0)), max(0.01, least), np.inf
    curvatures: list[float] = []
    gauge = measure(leaves, args, gauge, 0.0, 0)[0]
    for turn in range(1, _MOST_ROUNDS):
        after, reading, values = measure(leaves, args, gauge, radius, turn)
        if not np.isfinite(values[:2]).all():
            raise ValueError("The objective is not finite at params. Calibrate where it is.")
        gauge, noise, second_diff = (
            after,
            float(after.noise),
            float(jnp.mean(abs(reading.usual_second_diffs))),
        )
        if (reading.saturated and gauge.signal > 2 * noise) or not np.isfinite(values[:-2]).all():
            widest, gauge = radius / 2, gauge._replace(near=0 * gauge.near, far=0 * gauge.far)
        with np.errstate(all="ignore"):
            growth = np.nan_to_num(
                np.sqrt(np.float64(_CONTRAST * noise) / second_diff), nan=3, posinf=3
            )
        wanted = max(min(radius * float(growth), widest), least)
        if 0.5 < wanted / radius < 2 and second_diff > 0:
            curvatures.append(second_diff / radius**2)
        factor = float(np.clip(wanted / radius, 0.1, 3))
        gauge, radius = gauges.rescaled(gauge, factor), radius * factor
        if len(curvatures) == _MEASURING_ROUNDS:
            second_diff = float(np.mean(curvatures)) * radius**2
            gains = gains_from(radius, second_diff, noise, momentum, (turn + 1) * len(which))
            return gains._replace(learning_rate=mask_rate * gains.learning_rate)
    raise ValueError(
        "Found no radius at which curvature stands above the noise: the objective is flat, linear "
        "or pure noise here. Try another start, or use shbjax.minimize, which keeps adapting."
    )
