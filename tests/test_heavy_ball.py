import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import shbjax
from shbjax.schedules import nesterov_momentum, power_decay

RNG = np.random.default_rng(0)
ROOT = RNG.standard_normal((5, 5))
HESSIAN, START = ROOT @ ROOT.T / 5, RNG.standard_normal(5)


def trajectory(optimizer, steps, start=START, hessian=HESSIAN, sizes=None):
    x, points = jnp.asarray(start), []
    state = optimizer.init(x)
    for t in range(steps):
        extra = {} if sizes is None else {"step_size": sizes[t]}
        updates, state = optimizer.update(hessian @ x, state, x, **extra)
        points.append(x := optax.apply_updates(x, updates))
    return np.array(points)


def equation_55(sizes, momentum):
    before, x, points = START, START, []
    for size in sizes:
        before, x = x, x + momentum * (x - before) - size * HESSIAN @ x
        points.append(x)
    return np.array(points)


@pytest.mark.parametrize("momentum", [0, 0.5, 0.9])
def test_scheduled_steps_follow_equation_55(x64, momentum):
    found = trajectory(shbjax.heavy_ball(power_decay(0.3, 0.7, 4), momentum), 30)
    expected = equation_55(0.3 / (1 + np.arange(30) / 4) ** 0.7, momentum)
    np.testing.assert_allclose(found, expected, atol=1e-13)


def test_random_steps_follow_equations_55_and_56(x64):
    sizes = np.random.default_rng(1).uniform(0, 0.3, 30)
    found = trajectory(shbjax.heavy_ball(None, 0.8), 30, sizes=sizes)
    np.testing.assert_allclose(found, equation_55(sizes, 0.8), atol=1e-13)
    x = w = START
    for size, point in zip(sizes, found, strict=True):
        h = HESSIAN @ x
        x, w = 0.8 * x + 0.2 * w - size * h, w - size / 0.2 * h
        np.testing.assert_allclose(point, x, atol=1e-12)


def test_it_is_not_optax_sgd_once_the_step_varies():
    schedule, one = power_decay(0.5, 1), np.ones((1, 1))
    ours = trajectory(shbjax.heavy_ball(schedule, 0.9), 6, one[0], one)[-1, 0]
    theirs = trajectory(optax.sgd(schedule, 0.9), 6, one[0], one)[-1, 0]
    np.testing.assert_allclose([ours, theirs], [-1.33164, -0.35235], atol=1e-5)


@pytest.mark.parametrize(
    ("rate", "momentum", "size", "mu"),
    [
        (power_decay(0.2, 1, 5), 0.9, lambda t: 0.2 / (1 + t / 5), lambda t: 0.9),
        (0.1, nesterov_momentum, lambda t: 0.1, lambda t: (t + 2) / (t + 5)),
    ],
    ids=["NAG_F", "NAG_S"],
)
def test_nesterov_holds_the_look_ahead_point(x64, rate, momentum, size, mu):
    before, x, ahead = START, START, []
    for t in range(30):
        probe = x + mu(t) * (x - before)
        before, x = x, probe - size(t) * HESSIAN @ probe
        ahead.append(x + mu(t + 1) * (x - before))
    found = trajectory(shbjax.heavy_ball(rate, momentum, nesterov=True), 30)
    np.testing.assert_allclose(found, ahead, atol=1e-13)


def test_erratum_the_best_momentum_is_the_square(x64):
    def contraction(momentum):
        hessian, rate = np.diag([1.0, 100.0]), 4 / 11**2
        sizes = np.linalg.norm(
            trajectory(shbjax.heavy_ball(rate, momentum), 400, np.ones(2), hessian), axis=1
        )
        return (sizes[-20:].max() / sizes[180:200].max()) ** (1 / 200)

    assert contraction((9 / 11) ** 2) == pytest.approx(0.819, abs=0.005)
    assert contraction(9 / 11) == pytest.approx(0.905, abs=0.005)


@pytest.mark.parametrize("momentum", [1.0, -0.1, float("nan"), np.float32(2), lambda t: 1.5])
def test_bad_momentum_is_refused(momentum):
    with pytest.raises(ValueError, match=r"momentum must be in \[0, 1\)"):
        shbjax.heavy_ball(0.1, momentum)


def test_other_bad_input_is_refused():
    with pytest.raises(ValueError, match="learning_rate must be finite and >= 0"):
        shbjax.heavy_ball(-1)
    with pytest.raises(ValueError, match="sweep"):
        shbjax.heavy_ball([0.1, 0.2])
    with pytest.raises(TypeError, match="real number"):
        shbjax.heavy_ball("0.1")
    optimizer = shbjax.heavy_ball(None)
    state = optimizer.init(jnp.ones(3))
    with pytest.raises(TypeError, match="step_size"):
        optimizer.update(jnp.ones(3), state)
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        optimizer.update(jnp.ones(1), state, step_size=0.1)


def test_a_traced_bad_momentum_gives_nan():
    def update(momentum):
        optimizer = shbjax.heavy_ball(0.1, momentum)
        return optimizer.update(1.0, optimizer.init(1.0))[0]

    np.testing.assert_allclose(jax.vmap(update)(jnp.array([0.5, 1.5])), [-0.1, np.nan])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("route", ["master copy", "no params", "at random"])
def test_tiny_updates_to_16_bit_parameters_add_up(dtype, route):
    optimizer = shbjax.heavy_ball(5e-6, 0.5, master_copy=route != "at random")

    def step(carry, t):
        x, state = carry
        updates, state = optimizer.update(jnp.ones_like(x), state, None if "no" in route else x)
        if route == "at random":
            return (shbjax.apply_updates(x, updates, key=0, step=t), state), None
        return (optax.apply_updates(x, updates), state), None

    start = jnp.ones(1000, dtype)
    (x, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), jnp.arange(10_000))
    assert x.dtype == dtype
    assert np.asarray(x, float).mean() == pytest.approx(0.9, abs=0.003)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_random_rounding_picks_a_neighbour_without_bias(dtype):
    x = jnp.array([[-300.0, -1.0, 0.0, 3e-6, 2.0, 1000.0]] * 20_000, dtype)
    above, below = (np.asarray(jnp.nextafter(x, s * jnp.inf), float) for s in (1, -1))
    np.testing.assert_array_equal(shbjax.apply_updates(x, jnp.zeros(x.shape), key=0), x)
    for other in above, below:
        usable = abs(other[0]) > 1e-30  # XLA flushes float32's subnormals
        start = np.asarray(x, float)
        moved = shbjax.apply_updates(x, jnp.asarray(0.3 * (other - start)), key=0)
        share = ((np.asarray(moved, float) - start) / (other - start))[:, usable]
        assert set(share.ravel()) == {0, 1}
        np.testing.assert_allclose(share.mean(axis=0), 0.3, atol=0.015)
