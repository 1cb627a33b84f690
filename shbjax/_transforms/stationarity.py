"""The states of the transformations that run a stationarity test, and the steps they share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from shbjax._base.staging import Trace
from shbjax._base.tracing import is_traced
from shbjax._base.trees import PyTree, inner, widen
from shbjax._stationarity.drift import DriftTest
from shbjax._stationarity.protocol import Observation, StationarityTest, Verdict
from shbjax._stationarity.surge import SurgeState
from shbjax._transforms.heavy_ball import HeavyBallState

DEFAULT_TEST = DriftTest()


class ReduceOnStationarityState(NamedTuple):
    """The state of `reduce_on_stationarity`, whose docs name the fields to read."""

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
    """The state of `watch_stationarity`. The optimizer's own is `watched_state`."""

    watch_count: jax.Array
    statistic: jax.Array
    stationary_at: jax.Array
    last_move: PyTree
    test_state: Any
    watched_state: Any


def check_test(test: Any) -> None:
    if isinstance(test, type) or not isinstance(test, StationarityTest):
        raise TypeError(
            f"test must be an instance of DriftTest, DistanceTest, InnerProductTest or another "
            f"class with init and observe, not {test!r}."
        )


def compiled_for_tests[T](fun: Callable[..., T]) -> Callable[..., T]:
    """Compiles `fun(test, axis, ...)` for eager calls, and remembers its trace where that is safe.

    A test's settings may be tracers, and a user's functions or classes may have changed.
    """
    compiled = jax.jit(fun, static_argnums=(0, 1), inline=True)

    def call(test: Any, axis: str | None, *args: Any) -> T:
        ours = type(test).__module__.startswith("shbjax.")
        if ours and (
            not is_traced() or all(isinstance(x, int | float) for x in vars(test).values())
        ):
            return compiled(test, axis, *args)
        if is_traced():
            return fun(test, axis, *args)
        return Trace(functools.partial(fun, test, axis), *args).as_one_call(*args)

    return call


def heard(test: StationarityTest, state: Any, seen: Observation) -> tuple[Any, Verdict]:
    """The test's next state and verdict, in the types that a loop needs."""
    answer = test.observe(state, seen)
    if type(answer) is not tuple or len(answer) != 2 or not isinstance(answer[1], Verdict):
        raise TypeError(f"{type(test).__name__}.observe must return (state, shbjax.Verdict(...)).")
    state, verdict = answer
    if jnp.issubdtype(jnp.result_type(verdict.stationary), jnp.inexact):
        raise TypeError("stationary must be a bool. The order is Verdict(statistic, stationary).")
    return state, verdict._replace(
        statistic=jnp.asarray(verdict.statistic, seen.energy.dtype),
        stationary=jnp.asarray(verdict.stationary, bool),
        energy=seen.energy if verdict.energy is None else verdict.energy,
    )


def observation(
    grads: PyTree, params: PyTree, last_move: PyTree, like: Any, axis: Any, skips: bool = True
) -> Observation:
    """If it `skips`, a gradient that is not finite is shown as zeros."""
    energy = inner(grads, grads, axis).astype(like.dtype)
    usable = jnp.isfinite(energy) if skips else jnp.bool(True)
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
