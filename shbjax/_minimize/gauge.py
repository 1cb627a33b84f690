"""Reading noise, curvature and slopes from a round of values, and setting the radius by them.

A round is, in order: the centre twice; x + c*u, then x - c*u, for each direction u; and x + 3c*u
and x - 3c*u for the last. Everything here is in units of the objective's value.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._estimators.stencils import make_stencil

EXTRA_POINTS = 4
#: A value more than this many typical sizes from the rest is treated as an outlier.
OUTLIER = 3.0
_FOURTH_ORDER = make_stencil("central", 4)
_LEAST_CONTRAST, _FIRST_CONTRAST, _MOST_CONTRAST = 1.5, 3.0, 300.0


def offsets(lines: int) -> tuple[np.ndarray, np.ndarray]:
    """For each point of a round, its direction's number and its distance in radii."""
    near, _, far, _ = _FOURTH_ORDER.offsets
    which = np.r_[0, 0, np.arange(lines), np.arange(lines), lines - 1, lines - 1]
    return which, np.r_[0, 0, [near] * lines, [-near] * lines, far, -far]


class Gauge(NamedTuple):
    """Running estimates. All are scalars."""

    rounds: jax.Array
    noise: jax.Array  # about one standard deviation, at the centre
    quick_noise: jax.Array  # a geometric mean, which can follow noise that shrinks with the loss
    noise_rounds: jax.Array
    second_diff: jax.Array  # halved: the mean of (f(x + cu) + f(x - cu)) / 2 - f(x)
    signal: jax.Array  # the typical change of f over one radius
    near: jax.Array  # the last direction's change over one radius and over three, in signals
    far: jax.Array
    proven: jax.Array  # the last radius at which far clearly beat near, over this one; or 0
    leap: jax.Array  # this radius over the last
    quartic: jax.Array  # the second difference over three radii, against nine times that over one
    contrast: jax.Array  # the signal that the radius aims for, in noises


def fresh_gauge(zero: jax.Array) -> Gauge:
    return Gauge(*[zero] * len(Gauge._fields))._replace(contrast=zero + _FIRST_CONTRAST)


class Reading(NamedTuple):
    centre: jax.Array
    slopes: jax.Array  # (f(x + cu) - f(x - cu)) / 2
    second_diffs: jax.Array
    usual_second_diffs: jax.Array  # with outliers clipped
    cubic: jax.Array  # the last slope's bias, from the fourth-order stencil
    saturated: jax.Array  # three radii show no more than one: the radius has outgrown the features


def toward(old: jax.Array, new: jax.Array, rate: Any) -> jax.Array:
    return old + rate * (new - old)


def ratio(top: Any, bottom: jax.Array) -> jax.Array:
    return top / jnp.maximum(bottom, jnp.finfo(bottom.dtype).tiny)


def _track_noise(gauge: Gauge, pair: jax.Array, floor: jax.Array) -> Gauge:
    spread = jnp.maximum(abs(pair[0] - pair[1]) / 0.75, floor)
    # A minibatch loss can be free of noise at the start, so begin again on first seeing some.
    first = gauge.noise <= 10 * floor
    rounds = jnp.where(first, 0, gauge.noise_rounds + 1)
    pull = jnp.clip(jnp.log(ratio(spread, gauge.quick_noise)), -3, 2)
    quick = gauge.quick_noise * jnp.exp(jnp.maximum(0.15, 1 / (rounds + 1)) * pull)
    # The first few spreads may be small by luck, so at first little holds the estimate back.
    young = rounds < 8
    sample = jnp.minimum(0.67 * spread, OUTLIER * jnp.maximum(gauge.noise, young * gauge.signal))
    noise = toward(gauge.noise, sample, jnp.maximum(0.06, 1 / (rounds + 1)))
    noise = jnp.where(young, noise, jnp.clip(noise, quick / 2, 2 * quick))
    noise = jnp.where(first, 0.67 * spread, noise)
    quick = jnp.where(young, noise, quick)
    known = jnp.isfinite(spread)
    return gauge._replace(
        noise=jnp.maximum(jnp.where(known, noise, gauge.noise), floor),
        quick_noise=jnp.where(known, quick, gauge.quick_noise),
        noise_rounds=jnp.where(known, rounds, gauge.noise_rounds),
    )


def read(
    gauge: Gauge, values: jax.Array, floor: jax.Array, calibrating: jax.Array
) -> tuple[Gauge, Reading]:
    """Takes in a round, in which NaN is a missing value and at least one centre is present."""
    lines = (len(values) - EXTRA_POINTS) // 2
    pair = values[:2]
    gauge = _track_noise(gauge, pair, floor)
    noise = gauge.noise
    expected = jnp.nanmedian(values[2:-2]) - gauge.second_diff
    likelier = jnp.where(abs(pair[0] - expected) < abs(pair[1] - expected), pair[0], pair[1])
    likelier = jnp.where(jnp.isnan(pair).any(), jnp.fmin(*pair), likelier)
    centre = jnp.where(abs(pair[0] - pair[1]) <= 5 * noise, (pair[0] + pair[1]) / 2, likelier)

    # A missing side is filled in from the other one and the usual second difference.
    up, down = (values[2:-2] - centre).reshape(2, lines)
    up, down = (
        jnp.where(jnp.isnan(up), 2 * gauge.second_diff - down, up),
        jnp.where(jnp.isnan(down), 2 * gauge.second_diff - up, down),
    )
    up, down = (jnp.where(jnp.isnan(side), gauge.second_diff, side) for side in (up, down))
    slopes, second_diffs = (up - down) / 2, (up + down) / 2
    changes = jnp.hypot(slopes, second_diffs)

    random = slice(1 if lines > 3 else 0, None)  # the first direction follows the path
    middle = jnp.median(changes[random])
    typical = jnp.where(calibrating, middle, jnp.maximum(middle * (lines > 2), gauge.signal))
    limit = OUTLIER * (typical + noise)
    usual_second_diffs = jnp.clip(second_diffs, -limit, limit)
    signal = jnp.mean(jnp.minimum(changes, limit)[random])
    trust = jnp.maximum(0.2, 1 / (1 + 100 / lines * ratio(noise, signal) ** 2))
    # While the radius leaps, all directions' signal shows at once whether it still grows with it.
    stalled = (signal < 0.3 * gauge.signal) & (signal > 1.5 * noise) & (gauge.leap > 2)
    trust = jnp.where(calibrating | stalled, 1, trust)
    gauge = gauge._replace(
        second_diff=toward(gauge.second_diff, jnp.mean(usual_second_diffs[random]), trust),
        signal=toward(gauge.signal, signal, trust),
    )
    stencil = jnp.concatenate([jnp.stack([up[-1], down[-1]]), values[-2:] - centre])
    gauge, cubic, saturated = _judge_radius(gauge, stencil)
    saturated |= stalled
    reading = Reading(centre, slopes, second_diffs, usual_second_diffs, cubic, saturated)
    return gauge._replace(rounds=gauge.rounds + 1), reading


def _judge_radius(gauge: Gauge, stencil: jax.Array) -> tuple[Gauge, jax.Array, jax.Array]:
    """Raises the contrast while the objective looks quadratic out to three radii."""
    noise, size, known = gauge.noise, gauge.signal + gauge.noise, jnp.isfinite(stencil).all()
    (slope, far_slope), (second_diff, far_second_diff) = (
        (stencil[::2] + sign * stencil[1::2]) / 2 for sign in (-1, 1)
    )
    cubic = slope - jnp.sum(stencil * np.asarray(_FOURTH_ORDER.weights, stencil.dtype))

    blur, rate = ratio(noise, size), jnp.maximum(0.2, 1 / (gauge.rounds + 1))
    near_now = jnp.minimum(ratio(jnp.hypot(slope, second_diff), size), OUTLIER)
    far_now = jnp.minimum(
        ratio(jnp.hypot(far_slope, far_second_diff), size), 4 * near_now + 2 * blur
    )
    near, far = toward(gauge.near, near_now, rate), toward(gauge.far, far_now, rate)
    # Three radii show no more than one if the radius has outgrown the objective's features, but
    # also if both show only noise. The last radius at which they did show more tells which.
    proven = jnp.where((far > 2.5 * near) & (far > 2.5 * blur), 1, gauge.proven)
    level = far < 2.5 * jnp.sqrt(jnp.maximum(near**2 - 0.9 * blur**2, 0))
    saturated = level & (far > 1.5 * blur) & (proven < 1.5) & (gauge.rounds > 0)

    excess = jnp.clip(ratio(far_second_diff - 9 * second_diff, 9 * noise), -OUTLIER, OUTLIER)
    quartic = toward(gauge.quartic, excess, jnp.maximum(0.12, 1 / (gauge.rounds + 2)))
    # Noise alone gives the cubic term a median size of 0.06 noises; twice that is allowed.
    misfit = jnp.maximum(ratio(abs(cubic), 0.125 * noise), abs(quartic) / 0.9)
    push = jnp.where(saturated, -1, jnp.clip(-jnp.log(misfit), -1, far > 2.2 * near))
    contrast = gauge.contrast * jnp.exp(0.25 / (1 + gauge.rounds / 60) * push)
    judged = gauge._replace(
        near=near,
        far=far,
        proven=proven,
        quartic=quartic,
        contrast=jnp.clip(contrast, _LEAST_CONTRAST, _MOST_CONTRAST),
    )
    gauge = jax.tree.map(lambda new, old: jnp.where(known, new, old), judged, gauge)
    return gauge, jnp.where(known, jnp.clip(cubic, -noise / 3, noise / 3), 0), known & saturated


def growth_for_noise(gauge: Gauge, reading: Reading) -> jax.Array:
    """The logarithm of the factor on the radius that would give the wanted contrast."""
    above_noise = jnp.sqrt(jnp.maximum(1 - 0.9 * ratio(gauge.noise, gauge.signal) ** 2, 0.04))
    wanted = jnp.log(ratio(gauge.contrast * gauge.noise, gauge.signal * above_noise)) / 2
    level = gauge.far < 1.8 * gauge.near
    wanted = jnp.where(level & (gauge.proven > 1.5), jnp.maximum(wanted, 0.5), wanted)
    outgrown = level & (gauge.proven > 0) & (gauge.proven < 0.5)
    return jnp.where(reading.saturated | outgrown, -0.5, wanted)


def from_repeats(gauge: Gauge, values: jax.Array, floor: jax.Array) -> tuple[Gauge, jax.Array]:
    """The noise and the value at a point, from many evaluations of it."""
    middle = jnp.nanmedian(values)
    distances = abs(values - middle)
    clipped = jnp.minimum(distances, 2 * OUTLIER * jnp.nanquantile(distances, 0.6))
    noise = jnp.maximum(1.3 * jnp.nanmean(clipped), floor)
    rounds = jnp.sum(jnp.isfinite(values), dtype=noise.dtype) / 2
    return gauge._replace(noise=noise, quick_noise=noise, noise_rounds=rounds), middle


def rescaled(gauge: Gauge, factor: Any) -> Gauge:
    """The estimates for a radius `factor` times as large. The signal is of both orders."""
    # What does not grow from one radius to three will not grow now, unless that is being tested.
    scaling = jnp.where((gauge.far > 1.8 * gauge.near) | (factor > 2), factor, 1)
    return gauge._replace(
        second_diff=gauge.second_diff * scaling**2,
        signal=gauge.signal * scaling**1.5,
        proven=gauge.proven / factor,
        leap=0 * gauge.leap + factor,
    )
