"""How a round's reading sets the step, the preconditioner and the radius."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base.trees import select
from shbjax._minimize import gauge as gauges
from shbjax._minimize.gauge import OUTLIER, Gauge, Reading, ratio, toward
from shbjax._minimize.state import Dials, Search, Setup, matmul, shaped

_LONGEST_STEP = 3.0  # radii
_CALIBRATION_ROUNDS = 12


def newton_steps(dials: Dials, gauge: Gauge, reading: Reading) -> tuple[Dials, jax.Array]:
    """The step along each direction, in radii: its slope over a cautious curvature."""
    lines, noise, calibrating = len(reading.slopes), gauge.noise, dials.calibrating > 0
    unevenness = jnp.mean(abs(reading.usual_second_diffs)) * (gauge.signal > 5 * noise)
    second_diff = jnp.maximum(jnp.maximum(gauge.second_diff, 0.5 * unevenness), 0.3 * noise)
    second_diffs = jnp.maximum(second_diff, 0.5 * abs(reading.second_diffs) - noise)
    if lines > 1:  # along the path, a valley's own low curvature allows a longer step
        own = jnp.maximum(
            reading.second_diffs[0], jnp.clip(3 * noise, 0.3 * second_diff, second_diff)
        )
        second_diffs = second_diffs.at[0].set(jnp.where(gauge.rounds > 1, own, second_diffs[0]))
    steps = jnp.clip(ratio(-reading.slopes, 2 * second_diffs), -1e6, 1e6)

    size = jnp.median(abs(steps)) / 0.67
    usual = toward(dials.step_size, jnp.minimum(size, OUTLIER * dials.step_size), 0.2)
    usual = jnp.where(calibrating | (dials.step_size == 0), size, usual)
    limit = OUTLIER * jnp.maximum(usual, size * (lines > 2))
    steps = jnp.where((np.arange(lines) > 0) | (lines == 1), jnp.clip(steps, -limit, limit), steps)
    # One direction's cubic term stands for all the random ones', which cancels the mean bias.
    steps = steps.at[-1].add(max(lines - 1, 1) * ratio(reading.cubic, 2 * second_diff))

    most = OUTLIER * (gauge.signal + noise)
    slopes = jnp.minimum(abs(reading.slopes), most)
    promise = jnp.mean(slopes * jnp.minimum(ratio(slopes, second_diff), 1e6))
    promise = toward(dials.promise, promise, jnp.where(gauge.rounds > 1, 0.3, 1))
    steps *= jnp.minimum(1, ratio(_LONGEST_STEP, jnp.linalg.norm(steps)))
    return dials._replace(step_size=usual, promise=promise), steps


def reshape(search: Search, reading: Reading) -> Search:
    """Stretches directions that rose less than the rest, and shrinks those that rose more."""
    if search.shape is None:
        return search
    gauge, directions = search.gauge, search.directions
    size = jnp.maximum(jnp.mean(abs(reading.usual_second_diffs)), abs(gauge.second_diff))
    size = jnp.maximum(size, 0.1 * gauge.signal)
    doubt = 4 * ratio(gauge.noise, size) ** 2 * (1 + search.dials.turn / 100)
    rate = jnp.where(gauge.rounds > 1, 0.7 / (1 + doubt), 0)  # one round may have missed the noise
    excess = jnp.clip(
        ratio(reading.second_diffs - jnp.mean(reading.usual_second_diffs), size), -1.5, 2
    )
    stretch = -0.5 * rate * (excess - jnp.mean(excess))
    axes = shaped(search, directions)
    stretch = jnp.where(jnp.linalg.norm(axes, axis=1) > 1e3, jnp.minimum(stretch, 0), stretch)

    def carried(vector: jax.Array) -> jax.Array:
        return vector + matmul(jnp.expm1(-stretch) * matmul(directions, vector), directions)

    shape = search.shape + matmul(axes.T * jnp.expm1(stretch)[None], directions)
    return search._replace(
        shape=shape, velocity=carried(search.velocity), path=carried(search.path)
    )


def resize(
    setup: Setup, search: Search, reading: Reading, values: Any, length: Any, floor: Any
) -> Search:
    """The radius is the larger of what the noise needs and a share of the distance travelled."""
    dials, gauge, (lines, size) = search.dials, search.gauge, search.directions.shape
    calibrating = dials.calibrating > 0
    travel = jnp.log(jnp.where(calibrating, 0.9 * length, 0.3 * jnp.linalg.norm(search.path)))
    travel = jnp.where(gauge.signal > 3 * gauge.noise, travel, -jnp.inf)
    travel = jnp.where(
        reading.saturated & (gauge.noise > 1e3 * floor), jnp.minimum(travel, -0.3), travel
    )
    wanted = jnp.maximum(gauges.growth_for_noise(gauge, reading), travel)
    # Probes that fail more often than chance explains have left the objective's domain.
    outside = jnp.mean(jnp.isnan(values[2:-2])) > 0.15 + 2 * dials.lost_centres
    wanted = jnp.where(outside, jnp.minimum(wanted, -1.5), wanted)
    steady = jnp.clip(0.3 * wanted, jnp.where(outside, -0.5, -0.25 * math.sqrt(lines / size)), 0.5)
    growth = jnp.where(calibrating, jnp.clip(wanted, -2, 1.1), steady)

    scaled = ratio(search.x, setup.scales) * (setup.scales > 0)
    least = 4 * setup.epsilon * jnp.linalg.norm(scaled) + jnp.finfo(floor.dtype).tiny ** 0.4
    radius = jnp.minimum(jnp.maximum(dials.radius * jnp.exp(growth), least), setup.widest)
    factor = radius / dials.radius
    gauge = gauges.rescaled(gauge, factor)
    going_on = calibrating & (abs(growth) > 0.7) & (gauge.rounds <= _CALIBRATION_ROUNDS)
    second_diff = jnp.maximum(jnp.mean(abs(reading.usual_second_diffs)) * factor**2, gauge.noise)
    measured = dials._replace(
        calibration_turns=dials.turn + 1,
        calibrated_radius=radius,
        calibrated_second_diff=second_diff,
        calibrated_noise=gauge.noise,
    )
    dials = select(calibrating, measured, dials)._replace(
        radius=radius, calibrating=going_on.astype(radius.dtype), step_size=dials.step_size / factor
    )
    return search._replace(
        velocity=search.velocity / factor, path=search.path / factor, dials=dials, gauge=gauge
    )
