"""A stationarity test that watches any optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from shbjax._base.checks import check_floats
from shbjax._base.tracing import unchecked_floats
from shbjax._base.trees import PyTree, wide_zeros, widen
from shbjax._stationarity.protocol import StationarityTest, count, scalar
from shbjax._transforms.estimate_gradient import find_link
from shbjax._transforms.stationarity import (
    DEFAULT_TEST,
    WatchState,
    check_test,
    compiled_for_tests,
    first_time,
    heard,
    observation,
)


def watch_stationarity(
    optimizer: optax.GradientTransformation, test: StationarityTest = DEFAULT_TEST
) -> optax.GradientTransformationExtraArgs:
    """Runs a test beside any optimizer, and changes nothing that it does.

    The state has `"statistic"` and `"stationary_at"`, and `run(..., stop=shbjax.is_stationary)`
    ends at the first detection. A watching `InnerProductTest` cannot lower the momentum, so it
    suits only optimizers whose momentum is under about 1/2.

    >>> result = shbjax.run(
    ...     lambda x, noise: jnp.sum((x - noise) ** 2),
    ...     shbjax.watch_stationarity(optax.adam(0.05)), jnp.full(50, 5.0),
    ...     num_steps=100_000, key=0, sample=lambda key: jax.random.normal(key, (50,)),
    ...     stop=shbjax.is_stationary,
    ... )
    >>> bool(100 < result.step < 1000)
    True
    """
    check_test(test)
    watched = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> WatchState:
        check_floats(params, "watch_stationarity")
        inner_state = watched.init(params)
        if find_link(inner_state) is not None:
            raise ValueError(
                "The test would see the placeholder, not the estimate. "
                "Chain estimate_gradient before watch_stationarity."
            )
        moves = wide_zeros(params) if getattr(test, "reads_last_move", True) else None
        return WatchState(count(), scalar(params), count(-1), moves, test.init(params), inner_state)

    def update(
        updates: PyTree, state: WatchState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, WatchState]:
        moves, inner_state = watched.update(updates, state.watched_state, params, **extra_args)
        own = state._replace(watched_state=None)
        own = _watch(test, extra_args.get("block_axis"), updates, own, params, moves)
        return moves, own._replace(watched_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


@compiled_for_tests
@unchecked_floats()
def _watch(
    test: StationarityTest,
    axis: str | None,
    grads: PyTree,
    state: WatchState,
    params: PyTree,
    moves: PyTree,
) -> WatchState:
    seen = observation(grads, params, state.last_move, state.statistic, axis)
    test_state, verdict = heard(test, state.test_state, seen)
    steps, kept = optax.safe_increment(state.watch_count), None
    if state.last_move is not None:
        kept = jax.tree.map(lambda move: jnp.nan_to_num(widen(move), posinf=0, neginf=0), moves)
    found_at = first_time(state.stationary_at, verdict.stationary, steps)
    return WatchState(steps, verdict.statistic, found_at, kept, test_state, None)
