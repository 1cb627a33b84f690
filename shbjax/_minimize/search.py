"""The search, as pure functions on one vector: `propose` a round of points, `absorb` its values."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base import draws, keys
from shbjax._base.trees import select
from shbjax._minimize import gauge as gauges
from shbjax._minimize.gauge import OUTLIER, Gauge, Reading, ratio, toward
from shbjax._minimize.space import Box, box_and_scales
from shbjax._transforms.heavy_ball import HeavyBallState, roll

MOMENTUM = 0.2
#: Up to this dimension, a d by d preconditioner is learned.
_MATRIX_SIZE = 256
_LEAST_GAIN, _FIRST_GAIN, _MOST_GAIN = 0.1, 0.7, 1.5
_LONGEST_STEP = 3.0  # radii
_CALIBRATION_ROUNDS = 12


class Setup(NamedTuple):
    """What stays fixed during a search."""

    key: jax.Array
    box: Box | None
    scales: jax.Array
    epsilon: jax.Array  # of the user's dtype
    widest: jax.Array  # the cap on the radius


class Dials(NamedTuple):
    """The search's scalars."""

    turn: jax.Array
    radius: jax.Array
    gain: jax.Array
    calibrating: jax.Array  # 1 or 0
    calibration_turns: jax.Array
    expected: jax.Array  # the centre's value, smoothed; infinite until one is seen
    first_value: jax.Array
    best_value: jax.Array
    step_size: jax.Array  # of one direction's step, in radii
    promise: jax.Array  # the decrease that the steps expect, smoothed
    log_weight: jax.Array  # of everything in the average
    lost_centres: (
        jax.Array
    )  # the share of rounds in which one centre had a value and the other none
    recoveries: jax.Array
    calibrated_radius: jax.Array
    calibrated_rise: jax.Array
    calibrated_noise: jax.Array


class Search(NamedTuple):
    """Directions, the velocity and the path are in radii, before the preconditioner."""

    x: jax.Array
    anchor: jax.Array  # the last centre that was accepted
    best: jax.Array
    average: jax.Array
    velocity: jax.Array
    path: jax.Array
    shape: jax.Array | None  # the preconditioner, of determinant 1
    directions: jax.Array  # this round's, as orthonormal rows
    dials: Dials
    gauge: Gauge


def lines_for(size: int, budget: int) -> int:
    """Directions in a round. More spread the cost of its extra points; fewer give more rounds."""
    return min(size, 4 if budget < 500 or size > 200_000 else 10 if size <= 32 else 16)


def _matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision="highest")


def _shaped(search: Search, rows: jax.Array) -> jax.Array:
    return rows if search.shape is None else _matmul(rows, search.shape.T)


def _aim(setup: Setup, search: Search) -> Search:
    """Draws the round's directions. The first follows the recent path."""
    like = search.directions
    source = keys.stream(setup.key, keys.Tag.DIRECTION, search.dials.turn.astype(jnp.int32))
    rows = draws.normals(source, ((like.size,),))([like.ravel()])[0].reshape(like.shape)
    rows = rows.astype(like.dtype)
    if len(rows) == 1:
        return search._replace(directions=jnp.sign(rows))
    length = jnp.linalg.norm(search.path)
    rows = rows.at[0].set(jnp.where(length > 0, ratio(search.path, length), rows[0]))
    basis, triangle = jnp.linalg.qr(rows.T)
    return search._replace(directions=(basis * jnp.where(jnp.diag(triangle) < 0, -1, 1)).T)


def begin(
    x0: jax.Array, limits: jax.Array, key: Any, epsilon: Any, given: Any, lines: int, bounded: bool
) -> tuple[Setup, Search]:
    """`given` is a calibrated (radius, rise, noise), or NaNs."""
    size, zero = len(x0), jnp.zeros((), x0.dtype)
    box, scales = box_and_scales(x0, limits.astype(x0.dtype))
    x = box.unfold(x0) if bounded else x0
    radius, rise, noise = jnp.asarray(given, x0.dtype)
    calibrating = jnp.isnan(radius)
    first = 0.3 * math.sqrt(max(size / 16, 1))
    widest = 1e8 * (first + jnp.linalg.norm(ratio(x0, scales) * (scales > 0)))
    dials = Dials(*[zero] * len(Dials._fields))._replace(
        radius=jnp.where(calibrating, first, radius),
        gain=zero + _FIRST_GAIN,
        calibrating=calibrating.astype(x0.dtype),
        expected=zero + jnp.inf,
        first_value=zero + jnp.nan,
        best_value=zero + jnp.inf,
        log_weight=zero - jnp.inf,
        calibrated_radius=radius,
        calibrated_rise=rise,
        calibrated_noise=noise,
    )
    gauge = gauges.fresh_gauge(zero)
    known = gauge._replace(
        noise=noise, quick_noise=noise, noise_rounds=zero + 2, rise=rise, signal=rise
    )
    shape = jnp.eye(size, dtype=x0.dtype) if 1 < size <= _MATRIX_SIZE else None
    rest, directions = jnp.zeros_like(x), jnp.zeros((lines, size), x0.dtype)
    gauge = select(calibrating, gauge, known)
    setup = Setup(key, box if bounded else None, scales, zero + epsilon, widest)
    return setup, _aim(setup, Search(x, x, x, x, rest, rest, shape, directions, dials, gauge))


def place(setup: Setup, points: jax.Array) -> jax.Array:
    """Points in the user's coordinates."""
    return points if setup.box is None else setup.box.fold(points)


def _listening(dials: Dials) -> jax.Array:
    """Calibration's first round stays at the start, and measures only the noise."""
    return (dials.turn == 0) & (dials.calibrating > 0)


def _points(setup: Setup, search: Search) -> jax.Array:
    which, distance = gauges.offsets(len(search.directions))
    radius = jnp.where(_listening(search.dials), 0, search.dials.radius)
    reach = _shaped(search, search.directions) * (radius * setup.scales)[None]
    return search.x[None] + distance[:, None].astype(reach.dtype) * reach[which]


def propose(setup: Setup, search: Search) -> jax.Array:
    return place(setup, _points(setup, search))


def absorb(setup: Setup, search: Search, values: jax.Array) -> Search:
    """Takes the values of `propose`'s points. Those that are not finite are skipped."""
    dials, info = search.dials, jnp.finfo(search.x.dtype)
    values = values.astype(info.dtype)
    values = jnp.where(
        jnp.isfinite(values), jnp.clip(values, info.min / 1e4, info.max / 1e4), jnp.nan
    )
    listening = _listening(dials)
    lower = jnp.where(listening, jnp.nanmin(values), jnp.fmin(values[0], values[1]))
    floor = 2 * setup.epsilon * abs(lower) + info.tiny / info.eps**2
    lost = toward(
        dials.lost_centres, (jnp.isnan(values[0]) != jnp.isnan(values[1])).astype(info.dtype), 0.1
    )

    accepted = lower <= dials.expected + 4 * search.gauge.noise + floor
    moved = _advance(setup, search, values, floor)
    accepted &= jnp.isfinite(moved.x).all() & jnp.isfinite(moved.dials.radius)
    gauge, value = gauges.from_repeats(search.gauge, values, floor)
    heard = dials._replace(expected=value, first_value=value, best_value=value)
    moved = select(listening, search._replace(dials=heard, gauge=gauge), moved)
    accepted = jnp.where(listening, jnp.isfinite(lower), accepted)
    search = select(accepted, moved, _retreat(setup, search, values))
    dials = search.dials._replace(turn=dials.turn + 1, lost_centres=lost)
    return _aim(setup, search._replace(dials=dials))


def _retreat(setup: Setup, search: Search, values: jax.Array) -> Search:
    """The centre is worse than before, or has no value: go most of the way back, and slow down."""
    dials = search.dials
    x = toward(search.anchor, search.x, 0.3)
    # If not even the start has a value, move to the best probe, or look further out.
    lost, found = jnp.isinf(dials.expected), jnp.isfinite(values).any()
    probe = _points(setup, search)[jnp.argmin(jnp.nan_to_num(values, nan=jnp.inf))]
    wider = jnp.minimum(3 * dials.radius, setup.widest)
    dials = dials._replace(
        radius=jnp.where(lost & ~found & (dials.turn > 0), wider, dials.radius),
        gain=jnp.where(lost, dials.gain, jnp.maximum(0.6 * dials.gain, _LEAST_GAIN)),
        expected=dials.expected + 0.5 * search.gauge.noise,  # in case it was a lucky low
        recoveries=dials.recoveries + 1,
    )
    x = jnp.where(lost & found, probe, x)
    anchor = jnp.where(lost, x, search.anchor)
    return search._replace(
        x=x, anchor=anchor, velocity=0 * search.velocity, path=0.3 * search.path, dials=dials
    )


def _newton_steps(dials: Dials, gauge: Gauge, reading: Reading) -> tuple[Dials, jax.Array]:
    """The step along each direction, in radii: its slope over a cautious curvature."""
    lines, noise, calibrating = len(reading.slopes), gauge.noise, dials.calibrating > 0
    unevenness = jnp.mean(abs(reading.usual_rises)) * (gauge.signal > 5 * noise)
    rise = jnp.maximum(jnp.maximum(gauge.rise, 0.5 * unevenness), 0.3 * noise)
    rises = jnp.maximum(rise, 0.5 * abs(reading.rises) - noise)
    if lines > 1:  # along the path, a valley's own low curvature allows a longer step
        own = jnp.maximum(reading.rises[0], jnp.clip(3 * noise, 0.3 * rise, rise))
        rises = rises.at[0].set(jnp.where(gauge.rounds > 1, own, rises[0]))
    steps = jnp.clip(ratio(-reading.slopes, 2 * rises), -1e6, 1e6)

    size = jnp.median(abs(steps)) / 0.67
    usual = toward(dials.step_size, jnp.minimum(size, OUTLIER * dials.step_size), 0.2)
    usual = jnp.where(calibrating | (dials.step_size == 0), size, usual)
    limit = OUTLIER * jnp.maximum(usual, size * (lines > 2))
    steps = jnp.where((np.arange(lines) > 0) | (lines == 1), jnp.clip(steps, -limit, limit), steps)
    # One direction's cubic term stands for all the random ones', which cancels the mean bias.
    steps = steps.at[-1].add(max(lines - 1, 1) * ratio(reading.cubic, 2 * rise))

    most = OUTLIER * (gauge.signal + noise)
    slopes = jnp.minimum(abs(reading.slopes), most)
    promise = jnp.mean(slopes * jnp.minimum(ratio(slopes, rise), 1e6))
    promise = toward(dials.promise, promise, jnp.where(gauge.rounds > 1, 0.3, 1))
    steps *= jnp.minimum(1, ratio(_LONGEST_STEP, jnp.linalg.norm(steps)))
    return dials._replace(step_size=usual, promise=promise), steps


def _advance(setup: Setup, search: Search, values: jax.Array, floor: jax.Array) -> Search:
    dials, (lines, size) = search.dials, search.directions.shape
    gauge, reading = gauges.read(search.gauge, values, floor, dials.calibrating > 0)
    dials, steps = _newton_steps(dials, gauge, reading)
    step, length = _matmul(steps, search.directions), jnp.linalg.norm(steps)

    # Steps that agree with the path raise the gain, and steps that undo it lower the gain.
    agreement = ratio(jnp.sum(step * search.path), length * jnp.linalg.norm(search.path))
    gain = jnp.clip(dials.gain * jnp.exp(0.3 * agreement), _LEAST_GAIN, _MOST_GAIN)
    ball = HeavyBallState(jnp.int32(0), search.velocity, None)
    velocity = roll(-step, ball, None, gain, MOMENTUM, None)[0]
    x = search.x + dials.radius * setup.scales * _shaped(search, velocity)

    # Late iterates, and those with little left to gain, weigh the most.
    weight = 3 * jnp.log(dials.turn + 1) - jnp.log(dials.promise + jnp.finfo(x.dtype).tiny)
    log_weight = jnp.logaddexp(dials.log_weight, weight)

    first, higher = jnp.isinf(dials.expected), jnp.fmax(values[0], values[1])
    seen = jnp.maximum(reading.centre, jnp.minimum(dials.expected - 3 * gauge.noise, higher))
    dials = dials._replace(
        gain=gain,
        log_weight=log_weight,
        expected=jnp.where(first, higher, toward(dials.expected, seen, 0.4)),
        first_value=jnp.where(first, jnp.nanmean(values[:2]), dials.first_value),
        best_value=jnp.minimum(higher, dials.best_value),
    )
    moved = search._replace(
        x=x,
        anchor=search.x,
        best=jnp.where(higher < search.dials.best_value, search.x, search.best),
        average=toward(search.average, search.x, jnp.exp(weight - log_weight)),
        velocity=velocity,
        path=(1 - 0.3 * math.sqrt(lines / size)) * search.path + velocity,
        dials=dials,
        gauge=gauge,
    )
    return _resize(setup, _reshape(moved, reading), reading, values, length, floor)


def _reshape(search: Search, reading: Reading) -> Search:
    """Stretches directions that rose less than the rest, and shrinks those that rose more."""
    if search.shape is None:
        return search
    gauge, directions = search.gauge, search.directions
    size = jnp.maximum(jnp.mean(abs(reading.usual_rises)), abs(gauge.rise))
    size = jnp.maximum(size, 0.1 * gauge.signal)
    doubt = 4 * ratio(gauge.noise, size) ** 2 * (1 + search.dials.turn / 100)
    rate = jnp.where(gauge.rounds > 1, 0.7 / (1 + doubt), 0)  # one round may have missed the noise
    excess = jnp.clip(ratio(reading.rises - jnp.mean(reading.usual_rises), size), -1.5, 2)
    stretch = -0.5 * rate * (excess - jnp.mean(excess))
    shaped = _shaped(search, directions)
    stretch = jnp.where(jnp.linalg.norm(shaped, axis=1) > 1e3, jnp.minimum(stretch, 0), stretch)

    def carried(vector: jax.Array) -> jax.Array:
        return vector + _matmul(jnp.expm1(-stretch) * _matmul(directions, vector), directions)

    shape = search.shape + _matmul(shaped.T * jnp.expm1(stretch)[None], directions)
    return search._replace(
        shape=shape, velocity=carried(search.velocity), path=carried(search.path)
    )


def _resize(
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
    rise = jnp.maximum(jnp.mean(abs(reading.usual_rises)) * factor**2, gauge.noise)
    measured = dials._replace(
        calibration_turns=dials.turn + 1,
        calibrated_radius=radius,
        calibrated_rise=rise,
        calibrated_noise=gauge.noise,
    )
    dials = select(calibrating, measured, dials)._replace(
        radius=radius, calibrating=going_on.astype(radius.dtype), step_size=dials.step_size / factor
    )
    return search._replace(
        velocity=search.velocity / factor, path=search.path / factor, dials=dials, gauge=gauge
    )
