"""The search, as pure functions on one vector: `propose` a round of points, `absorb` its values."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from shbjax._base import draws, keys
from shbjax._base.trees import select
from shbjax._minimize import gauge as gauges
from shbjax._minimize.adapt import newton_steps, reshape, resize
from shbjax._minimize.gauge import ratio, toward
from shbjax._minimize.space import box_and_scales
from shbjax._minimize.state import Dials, Search, Setup, matmul, shaped
from shbjax._transforms.heavy_ball import HeavyBallState, momentum_step

MOMENTUM = 0.2
#: Up to this dimension, a d by d preconditioner is learned.
_MATRIX_SIZE = 256
_LEAST_GAIN, _FIRST_GAIN, _MOST_GAIN = 0.1, 0.7, 1.5


def lines_for(size: int, budget: int) -> int:
    """Directions in a round. More spread the cost of its extra points; fewer give more rounds."""
    return min(size, 4 if budget < 500 or size > 200_000 else 10 if size <= 32 else 16)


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
    """`given` is a calibrated (radius, second_diff, noise), or NaNs."""
    size, zero = len(x0), jnp.zeros((), x0.dtype)
    box, scales = box_and_scales(x0, limits.astype(x0.dtype))
    x = box.unfold(x0) if bounded else x0
    radius, second_diff, noise = jnp.asarray(given, x0.dtype)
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
        calibrated_second_diff=second_diff,
        calibrated_noise=noise,
    )
    gauge = gauges.fresh_gauge(zero)
    known = gauge._replace(
        noise=noise,
        quick_noise=noise,
        noise_rounds=zero + 2,
        second_diff=second_diff,
        signal=second_diff,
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
    reach = shaped(search, search.directions) * (radius * setup.scales)[None]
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


def _advance(setup: Setup, search: Search, values: jax.Array, floor: jax.Array) -> Search:
    dials, (lines, size) = search.dials, search.directions.shape
    gauge, reading = gauges.read(search.gauge, values, floor, dials.calibrating > 0)
    dials, steps = newton_steps(dials, gauge, reading)
    step, length = matmul(steps, search.directions), jnp.linalg.norm(steps)

    # Steps that agree with the path raise the gain, and steps that undo it lower the gain.
    agreement = ratio(jnp.sum(step * search.path), length * jnp.linalg.norm(search.path))
    gain = jnp.clip(dials.gain * jnp.exp(0.3 * agreement), _LEAST_GAIN, _MOST_GAIN)
    ball = HeavyBallState(jnp.int32(0), search.velocity, None)
    velocity = momentum_step(-step, ball, None, gain, MOMENTUM, None)[0]
    x = search.x + dials.radius * setup.scales * shaped(search, velocity)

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
    return resize(setup, reshape(moved, reading), reading, values, length, floor)
