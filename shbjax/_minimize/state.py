"""What a search knows. The order of these fields is part of the checkpoint format."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from shbjax._minimize.gauge import Gauge
from shbjax._minimize.space import Box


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
    lost_centres: jax.Array  # the share of rounds in which just one centre had a value
    recoveries: jax.Array
    calibrated_radius: jax.Array
    calibrated_second_diff: jax.Array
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


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision="highest")


def shaped(search: Search, rows: jax.Array) -> jax.Array:
    return rows if search.shape is None else matmul(rows, search.shape.T)
