"""Heavy ball whose learning rate follows a stationarity test."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from shbjax._base import xla
from shbjax._base.checks import (
    LEARNING_RATE,
    MOMENTUM,
    Scalar,
    ScalarOrSchedule,
    Setting,
    check_floats,
)
from shbjax._base.tracing import UNGUARDED, unchecked_floats
from shbjax._base.trees import PyTree, shapes_of, total_size
from shbjax._stationarity import instability
from shbjax._stationarity.protocol import StationarityTest, count, scalar
from shbjax._transforms.heavy_ball import ball_initializer, momentum_step
from shbjax._transforms.stationarity import (
    DEFAULT_TEST,
    ReduceOnStationarityState,
    check_test,
    compiled_for_tests,
    first_time,
    heard,
    observation,
)

_FACTOR = Setting("factor", lambda x: (x > 0) & (x <= 1), "in (0, 1], such as 0.5")
_LOWEST, _HIGHEST = 1e-8, 1e4  # the default bounds, as multiples of the given rate
_MAX_SKIPS = 10


def unchecked_velocities(opt_state: PyTree) -> list[PyTree]:
    """They keep the NaN of a gradient that was not skipped, even if a later link hides it."""

    def is_ours(node: Any) -> bool:
        return isinstance(node, ReduceOnStationarityState)

    return [x.ball.velocity for x in jax.tree.leaves(opt_state, is_ours) if is_ours(x)]


def _marked(grads: PyTree, like: jax.Array, axis: str | None) -> PyTree:
    """NaN where the gradient's squared norm could overflow. That needs no pass of its own."""
    size = total_size(shapes_of(jax.tree.leaves(grads)))
    size *= 1 if axis is None else jax.lax.axis_size(axis)
    largest = math.sqrt(float(jnp.finfo(like.dtype).max) / (2 * size + 1))
    return jax.tree.map(lambda g: jnp.where(abs(g) < largest, g, jnp.nan), grads)


@compiled_for_tests
@unchecked_floats()
def _reduce(
    test: StationarityTest,
    axis: str | None,
    grads: PyTree,
    state: Any,
    params: PyTree,
    settings: Any,
) -> tuple[PyTree, ReduceOnStationarityState]:
    rate, next_rate, momentum, next_momentum, factor, lowest, highest = (
        jnp.asarray(x, state.rate_scale.dtype) for x in settings
    )
    step, scale = state.ball.ball_count, state.rate_scale
    seen = observation(grads, params, state.ball.velocity, scale, axis, skips=not UNGUARDED.value)
    test_state, verdict = heard(test, state.test_state, seen._replace(momentum=momentum))
    scale = jnp.where(verdict.retracted, scale / 2, scale)
    guard, cut, brake = state.surge_state, jnp.ones_like(scale), jnp.ones_like(scale)
    wanted = scale
    if verdict.drifting is not None:
        guard, cut, brake = instability.observe(
            state.surge_state, seen.energy, step, scale, verdict
        )
        raised = jnp.maximum(scale, jnp.minimum(2 * scale, guard.ceiling))
        wanted = jnp.where(verdict.drifting, raised, scale)

    def bounded(value: jax.Array) -> jax.Array:
        return jnp.clip(value, lowest, highest)

    now, alarm = bounded(rate * scale), cut > 1
    wanted = jnp.where(alarm, scale / cut, jnp.where(verdict.stationary, scale * factor, wanted))
    scale = jnp.where((wanted != scale) & (rate > 0), bounded(rate * wanted) / rate, scale)

    # A lasting run of bad gradients is passed on, or the optimizer would stall in silence.
    streak = jnp.where(seen.usable, 0, state.skip_streak + 1)
    size = jnp.where(streak > _MAX_SKIPS, jnp.nan, now / brake)
    # The given momentum and the test's limit on it are kept apart, so the former can be injected.
    coasting = jnp.where(alarm, 0, jnp.minimum(momentum, state.momentum_limit))
    clean = _marked(seen.grad, scale, axis) if UNGUARDED.value else seen.grad
    clean = jax.tree.map(lambda c, g: c.astype(jnp.result_type(g)), clean, grads)
    if getattr(test, "reads_last_move", True):  # or XLA would copy the velocity for the test
        size = xla.after((size, test_state), size)
    updates, ball = momentum_step(clean, state.ball, params, size, coasting, None)
    limit = jnp.asarray(verdict.momentum_limit, scale.dtype)
    return updates, ReduceOnStationarityState(
        learning_rate=bounded(next_rate * scale),
        momentum=jnp.minimum(next_momentum, limit),
        statistic=verdict.statistic,
        num_cuts=state.num_cuts + (bounded(rate * scale) < 0.999 * now).astype(jnp.int32),
        stationary_at=first_time(state.stationary_at, verdict.stationary, step + 1),
        num_skipped=state.num_skipped + (~seen.usable).astype(jnp.int32),
        skip_streak=streak,
        rate_scale=scale,
        momentum_limit=limit,
        test_state=test_state,
        surge_state=guard,
        ball=ball,
    )


def reduce_on_stationarity(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.9,
    *,
    test: StationarityTest = DEFAULT_TEST,
    factor: Scalar = 0.5,
    min_learning_rate: Scalar | None = None,
    max_learning_rate: Scalar | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Heavy ball whose rate is multiplied by `factor` whenever a test finds it stationary.

    This is Algorithm 2 of Chee and Li. With the default test, the rate also doubles while the
    gradients drift one way, and halves at once if their norm spikes, so the starting rate matters
    little. No decision depends on the sign, offset or units of the loss. Give `update` the
    parameters, from which it sees whether a later link, such as a projection, alters its moves.

    `optax.tree.get(state, name)` and `run(..., record=names)` read `"learning_rate"`,
    `"momentum"`, `"statistic"`, `"num_cuts"`, `"stationary_at"` (the steps taken until the first
    detection, or -1) and `"num_skipped"`. A non-finite gradient is skipped and counted; after ten
    in a row the update is NaN, so that the failure shows.

    Args:
        learning_rate: The starting rate, or a schedule that the cuts multiply.
        momentum: A number in [0, 1) or a schedule. `InnerProductTest` may lower it.
        test: `DriftTest()`, `DistanceTest()`, `InnerProductTest(period)` or your own
            `StationarityTest`.
        factor: In (0, 1]. With 1, the test only detects.
        min_learning_rate: The floor. By default, 1e-8 times the given rate.
        max_learning_rate: The cap. By default, 1e4 times the given rate; pass the starting rate
            to forbid rising above it.

    >>> optimizer = shbjax.reduce_on_stationarity(0.1, min_learning_rate=0.025)
    >>> result = shbjax.run(
    ...     lambda x, noise: jnp.sum((x - noise) ** 2), optimizer, jnp.ones(50),
    ...     num_steps=2000, key=0, sample=lambda key: jax.random.normal(key, (50,)),
    ... )
    >>> round(float(optax.tree.get(result.opt_state, "learning_rate")), 4)
    0.025
    """
    LEARNING_RATE.check(learning_rate)
    MOMENTUM.check(momentum)
    _FACTOR.check(factor)
    check_test(test)
    bounds = {"min_learning_rate": min_learning_rate, "max_learning_rate": max_learning_rate}
    for name, bound in bounds.items():
        if bound is not None:
            LEARNING_RATE._replace(name=name).check(bound)
    given = [x for x in (min_learning_rate, learning_rate, max_learning_rate) if type(x) is float]
    if given != sorted(given):
        raise ValueError("Give min_learning_rate <= learning_rate <= max_learning_rate.")

    def settings(step: Any) -> tuple[Any, ...]:
        rates = [LEARNING_RATE.at(learning_rate, t) for t in _now_and_next(learning_rate, step)]
        momenta = [MOMENTUM.at(momentum, t) for t in _now_and_next(momentum, step)]
        least, most = (rates[0], rates[0])
        if callable(learning_rate):
            least, most = jnp.minimum(*rates), jnp.maximum(*rates)
        lowest = _LOWEST * least if min_learning_rate is None else min_learning_rate
        highest = _HIGHEST * most if max_learning_rate is None else max_learning_rate
        return *rates, *momenta, _FACTOR.at(factor, step), lowest, highest

    init_ball = ball_initializer(coasts=True, master_copy=True)

    def init(params: PyTree) -> ReduceOnStationarityState:
        check_floats(params, "reduce_on_stationarity")
        rate, _, coasting, *_ = settings(count())
        return ReduceOnStationarityState(
            learning_rate=scalar(params, rate),
            momentum=scalar(params, coasting),
            statistic=scalar(params),
            num_cuts=count(),
            stationary_at=count(-1),
            num_skipped=count(),
            skip_streak=count(),
            rate_scale=scalar(params, 1),
            momentum_limit=scalar(params, 1),
            test_state=test.init(params),
            surge_state=instability.init(params) if getattr(test, "may_drift", True) else None,
            ball=init_ball(params),
        )

    def update(
        updates: PyTree,
        state: ReduceOnStationarityState,
        params: PyTree = None,
        *,
        block_axis: str | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, ReduceOnStationarityState]:
        return _reduce(test, block_axis, updates, state, params, settings(state.ball.ball_count))

    return optax.GradientTransformationExtraArgs(init, update)


def _now_and_next(setting: ScalarOrSchedule, step: Any) -> tuple[Any, Any]:
    return step, step + 1 if callable(setting) else step
