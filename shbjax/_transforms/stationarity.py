"""The states of the transformations that run a stationarity test, and the steps they share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from shbjax._base.trees import PyTree, inner, widen
from shbjax._stationarity.drift import DriftTest
from shbjax._stationarity.protocol import Observation, Test
from shbjax._stationarity.surge import SurgeState
from shbjax._transforms.heavy_ball import HeavyBallState

DEFAULT_TEST = DriftTest()


class ReduceOnStationarityState(NamedTuple):
    learning_rate: jax.Array  # of the next step, as is the momentum
    momentum: jax.Array
    statistic: jax.Array
    num_cuts: jax.Array
    stationary_at: jax.Array
    num_skipped: jax.Array
    skip_streak: jax.Array
    rate_scale: jax.Array
    momentum_limit: jax.Array
    test_state: Any
    surge_state: SurgeState | None
    ball: HeavyBallState


class WatchState(NamedTuple):
    watch_count: jax.Array
    statistic: jax.Array
    stationary_at: jax.Array
    last_move: PyTree
    test_state: Any
    watched_state: Any


def check_test(test: Any) -> None:
    if isinstance(test, type) or not isinstance(test, Test):
        raise TypeError(
            f"test must be an instance of DriftTest, DistanceTest or InnerProductTest, "
            f"not {test!r}."
        )


def observation(grads: PyTree, params: PyTree, last_move: PyTree, like: Any, axis: Any) -> Any:
    energy = inner(grads, grads, axis).astype(like.dtype)
    usable = jnp.isfinite(energy)
    clean = jax.tree.map(lambda g: jnp.where(usable, widen(g), 0), grads)
    return Observation(clean, jnp.where(usable, energy, 0), usable, params, last_move, axis)


def first_time(step_so_far: jax.Array, happened: jax.Array, step: jax.Array) -> jax.Array:
    return jnp.where((step_so_far < 0) & happened, step, step_so_far)


def is_stationary(params: PyTree, opt_state: PyTree) -> jax.Array:
    """Whether every stationarity test in the optimizer has fired. A `stop` rule for `run`."""
    found = optax.tree.get_all_with_path(opt_state, "stationary_at")
    if not found:
        raise ValueError("The optimizer has no test. Wrap it in shbjax.watch_stationarity.")
    return jnp.all(jnp.stack([step >= 0 for _, step in found]))
