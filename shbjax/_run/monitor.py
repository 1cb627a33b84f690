"""The few numbers that a run keeps for its verdict, at the cost of one write a step."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shbjax._base.trees import PyTree, mixed_bits, shapes_of, total_size, widen
from shbjax._base.xla import code_type, reduced_together
from shbjax._estimators import resolution

#: The values kept are those of the first steps, of the last odd step in each quarter of every
#: doubling after that, and of the last few even steps.
_FIRST, _SPREAD, _LATEST = 8, 112, 3
#: Dennis and Schnabel's relative gradient, `|g| * length / |f|`, under which a point is stationary.
#: The length is the parameters' size, but at most `_RADII` times an estimator's radius.
_RELATIVE_GRADIENT, _RADII = 0.03, 30.0
#: A value that a move of this many last places would take below zero is at its minimum.
_PLACES = 64
_TINY = 1e-20
_SURVEYED_AT_ONCE = 2**22
#: What a step's gradient and update show. The later ones outrank the earlier.
IDLE, PULLED, AT_ZERO = 0, 1, 2
#: Marks a place in `values` that holds none. Unlike NaN, JAX's debugging modes let it pass.
EMPTY = float(np.finfo(np.float32).min)


class Monitor(NamedTuple):
    """What a run remembers in order to reach its verdict. Its fields are not public."""

    ending: jax.Array  # the status that ended the loop, before any judgement
    streak: jax.Array  # steps skipped since the last good one
    streak_evaluations: jax.Array
    mends: jax.Array  # 1 once the optimizer has made a finite update of a non-finite gradient
    pull: jax.Array  # the highest of IDLE, PULLED and AT_ZERO so far
    blew_up: jax.Array  # for the message of a run that then overflowed
    values: jax.Array
    radius: jax.Array  # of the next step, or of each leaf in it; 0 if there is none
    start_size: jax.Array
    start_hash: jax.Array
    partly_frozen: jax.Array | None = None  # True or None, so that a trace can tell


class Survey(NamedTuple):
    """What one look at the parameters shows."""

    fault: jax.Array
    size: jax.Array  # the largest magnitude
    hash: jax.Array  # tells whether anything has moved, with no copy to compare


def fresh(start: Survey, ending: Any) -> Monitor:
    counts = [jnp.asarray(n, jnp.int32) for n in (ending, 0, 0, 0, IDLE)]
    values, zero = jnp.full(_FIRST + _SPREAD + _LATEST, EMPTY, float), jnp.zeros((), float)
    return Monitor._make(
        [*counts, jnp.bool(False), values, zero, *map(jnp.asarray, start[1:]), None]
    )


@jax.jit(static_argnums=2)
def survey(params: PyTree, radius: Any, axis: str | None) -> Survey:
    leaves = jax.tree.leaves(lax.stop_gradient(params))
    codes = zip(resolution.codes(leaves, radius), leaves, strict=True)
    fault, size, total = reduced_together(
        (jnp.maximum, np.int32(resolution.NONE), [jnp.broadcast_to(c, x.shape) for c, x in codes]),
        (jnp.maximum, jnp.zeros((), float), [abs(widen(x)) for x in leaves]),
        (jnp.add, np.uint32(0), [mixed_bits(widen(x)) for x in leaves]),
    )
    total = lax.bitcast_convert_type(total, jnp.int32)
    if axis is None:
        return Survey(fault, size, total)
    return Survey(lax.pmax(fault, axis), lax.pmax(size, axis), lax.psum(total, axis))


def direct_survey(params: PyTree, radius: Any) -> Survey:
    """The survey for a call from the host. XLA would hold temporaries for all leaves at once."""
    leaves = jax.tree.leaves(params)
    if total_size(shapes_of(leaves)) <= _SURVEYED_AT_ONCE:
        return survey(params, radius, None)
    pairs = zip(leaves, resolution.each_radius(radius, len(leaves)), strict=True)
    return functools.reduce(_joined, (survey(*pair, None) for pair in pairs))


@jax.jit
def _joined(a: Survey, b: Survey) -> Survey:
    return Survey(jnp.maximum(a.fault, b.fault), jnp.maximum(a.size, b.size), a.hash + b.hash)


def place_of(step: Any) -> jax.Array:
    """Where a step's value is kept, until a later one takes its place."""
    power = 31 - lax.clz(step | _FIRST)
    spread = 4 * power + (step >> power - 2 & 3) - 4
    latest = _FIRST + _SPREAD + lax.rem(step >> 1, np.int32(_LATEST))
    return jnp.where(step < _FIRST, step, jnp.where(step & 1 == 1, spread, latest))


def with_value(values: jax.Array, value: jax.Array, step: Any, wanted: Any) -> jax.Array:
    place = place_of(step)
    old = lax.dynamic_index_in_dim(values, place, keepdims=False, allow_negative_indices=False)
    value = jnp.where(wanted, value.astype(values.dtype), old)
    return lax.dynamic_update_index_in_dim(values, value, place, 0, allow_negative_indices=False)


def with_values(monitor: Monitor, values: jax.Array, first: Any, count: Any) -> jax.Array:
    """`with_value` for each of the first `count` values, which are from step `first` on."""
    at = samples(jnp, monitor, first + count)[0]
    due = (at >= first) & (at < first + count) & (place_of(at) == np.arange(len(at)))
    found = values.at[at - first].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(due, found.astype(monitor.values.dtype), monitor.values)


def samples(xp: Any, monitor: Monitor, steps: Any) -> tuple[Any, Any]:
    """The step that each of the values is from, after so many steps; and which places hold one."""
    place = np.arange(_FIRST, _FIRST + _SPREAD) + 4
    ends = (((place % 4 + 5) << place // 4 - 2) - 1).astype(np.int32)
    half, turn = (steps - 1) // 2, np.arange(_LATEST, dtype=np.int32)
    at = xp.concatenate(
        [
            np.arange(_FIRST, dtype=np.int32),
            xp.minimum(ends, (steps - 2) | 1),
            2 * (half - (half - turn) % _LATEST),
        ]
    )
    return at, (monitor.values != EMPTY) & xp.isfinite(monitor.values)


def pulls(
    monitor: Monitor, slopes: PyTree, updates: PyTree, value: jax.Array, radius: Any
) -> PyTree:
    """For each coordinate, whether the optimizer tries to move it along a slope that matters.

    Only a run that never moves needs this, so the start gives the parameters' size.
    """
    share = value.astype(monitor.start_size.dtype) / max(
        total_size(shapes_of(jax.tree.leaves(updates))), 1
    )
    size = jnp.maximum(monitor.start_size, _TINY)
    length = size if radius is None else jnp.minimum(size, _RADII * jnp.max(radius))
    return jax.tree.map(lambda g, u: _pull(g, u, share, size, length), slopes, updates)


@jax.jit(inline=True)
def _pull(slope: jax.Array, update: jax.Array, share: Any, size: Any, length: Any) -> jax.Array:
    slope, code = abs(widen(slope)), code_type(update)
    info = jnp.finfo(slope.dtype)
    steep = (_RELATIVE_GRADIENT * abs(share) / length).astype(slope.dtype)
    zero = (share / size / (_PLACES * float(info.eps))).astype(slope.dtype)
    pulled = (update != 0) & (slope > steep)
    return jnp.where(
        slope > jnp.where(share < 0, info.max, zero), code(AT_ZERO), pulled.astype(code)
    )
