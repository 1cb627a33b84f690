"""A run that failed says so, for the real reason, and no other run does."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import bowl, flat

import shbjax
from shbjax import SPSA, Status, heavy_ball, run
from shbjax._run import monitor

pytestmark = pytest.mark.filterwarnings("ignore::shbjax.FailedRunWarning")
ZEROS, ONES = np.zeros(5, np.float32), np.ones(5, np.float32)
FEATURES = np.random.default_rng(0).standard_normal((64, 5)).astype(np.float32)


def go(drive, fun, optimizer, start, steps, **options):
    return drive(lambda x: run(fun, optimizer, x, num_steps=steps, key=0, **options))(start)


def logistic(w):
    labels = np.arange(64) % 2
    return optax.sigmoid_binary_cross_entropy(FEATURES @ w, labels).mean()


def dying(x):
    return jnp.where(abs(x).max() < 1e9, bowl(x), 1.0)


BLOW_UPS = {
    "bowl": (bowl, heavy_ball(1.95), ZEROS, 150, {}),
    "early": (bowl, heavy_ball(1.95), ZEROS, 20, {}),
    "negative": (lambda x: bowl(x) - 1e6, heavy_ball(1.95), ZEROS, 60, {}),
    "from a value of 0": (lambda x: bowl(x) - 5, heavy_ball(1.95), ZEROS, 60, {}),
    "tiny loss": (lambda x: 1e-15 * bowl(x), heavy_ball(1.95e15), ZEROS, 40, {}),
    "large parameters": (lambda x: bowl(x - 1e4), optax.sgd(1.5), ZEROS + 1e4, 15, {}),
    "mild": (lambda x: bowl(x - 1e4), optax.sgd(1.1), ZEROS + 1e4, 42, {}),
    "tiny parameters": (lambda x: bowl(x * 1e9), heavy_ball(1.95e-18), ZEROS, 20, {}),
    "to a dead network": (dying, optax.sgd(10.0), ZEROS, 200, {}),
    "slow": (bowl, optax.sgd(1.002), ZEROS, 2000, {}),
    "after converging": (bowl, optax.sgd(lambda t: jnp.where(t < 40, 0.1, 1.5)), ZEROS, 90, {}),
    "one row": (bowl, heavy_ball(1.95), ZEROS, 100, {"record_every": 1000}),
    "to a plateau": (logistic, optax.sgd(1e4), ZEROS, 300, {}),
    "SPSA": (bowl, heavy_ball(10.0), ZEROS, 500, {"estimator": SPSA(0.01)}),
    "SPSA, a little": (bowl, heavy_ball(0.1), ZEROS, 500, {"estimator": SPSA(0.01)}),
    "SPSA, at once": (bowl, heavy_ball(1e7), ZEROS, 500, {"estimator": SPSA(0.01)}),
}


@pytest.mark.parametrize("case", BLOW_UPS)
def test_a_finite_blow_up_is_blamed_on_the_rate(drive, case):
    *arguments, options = BLOW_UPS[case]
    result = go(drive, *arguments, **options)
    assert result.status == Status.DIVERGED and 0 <= result.diverged_at <= result.step
    assert "learning rate" in result.message and "radius" not in result.message
    assert np.isfinite(flat(result.params)).all()


def test_the_step_is_where_the_rise_began():
    *arguments, _ = BLOW_UPS["after converging"]
    result = go(lambda f: f, *arguments)
    assert 40 <= result.diverged_at <= np.argmax(result.values > 1e3 * result.values[0])


def test_an_overflow_says_that_the_run_diverged(drive):
    result = go(drive, bowl, heavy_ball(1.95), ZEROS, 500)
    assert result.status == Status.NON_FINITE and result.message.startswith("The run diverged")
    edge = go(drive, lambda x: jnp.sum(jnp.sqrt(x)), optax.sgd(0.1), ONES, 500)
    assert edge.status == Status.NON_FINITE and "domain" in edge.message


@pytest.mark.parametrize("estimator", [None, SPSA(0.1)])
def test_an_objective_with_no_minimum(drive, estimator):
    result = go(drive, lambda x: -bowl(x), heavy_ball(0.01), ZEROS, 300, estimator=estimator)
    assert result.status == Status.UNBOUNDED and "sign" in result.message


def test_a_distant_minimum_is_blamed_on_the_radius(drive):
    def fun(x):
        return jnp.sum(abs(x - 1e6) - 1e6 + x) - jnp.sum(x) * 1.0

    optimizer = optax.stateless(lambda g, _: jnp.full_like(g, 1e3))
    result = go(drive, fun, optimizer, ZEROS, 500, estimator=SPSA(0.01))
    assert result.status == Status.RADIUS_LOST and "learning rate" not in result.message


def test_so_is_a_radius_that_decays_to_zero(drive):
    estimator = SPSA(optax.cosine_decay_schedule(0.1, 30))
    result = go(drive, bowl, heavy_ball(0.01), ZEROS, 30, estimator=estimator)
    assert result.status == Status.RADIUS_LOST and "decay to zero" in result.message


@pytest.mark.four_devices
def test_each_lane_and_device_has_its_own_verdict():
    def one(rate, offset):
        return run(lambda x: bowl(x) + offset, heavy_ball(rate), ONES * 3, num_steps=100, key=0)

    rates, offsets = jnp.array([0.1, 1.95, 1.95, 1e-13]), jnp.array([-50.0, 0, -50, 0])
    expected = [Status.HEALTHY, Status.DIVERGED, Status.DIVERGED, Status.STALLED]
    for route in jax.vmap, jax.pmap:
        assert route(one)(rates, offsets).status.tolist() == expected


@pytest.mark.parametrize(
    ("optimizer", "steps", "reached"),
    [
        (heavy_ball(1e-6), 200_000, 1 - np.exp(-4)),
        (optax.sgd(1e-6), 200_000, 1 - np.exp(-0.4)),
        (optax.adam(1e-5), 10_000, 0.1),
    ],
)
def test_updates_under_the_last_place_add_up(drive, optimizer, steps, reached):
    result = go(drive, lambda x: bowl(x - 1000), optimizer, ONES * 1000, steps, record_every=steps)
    np.testing.assert_allclose(result.params - 1000, reached, rtol=0.03)
    assert result.status == Status.HEALTHY


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_updates_are_unbiased_and_others_are_optaxs(x64, dtype):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal(300) * 10.0 ** rng.integers(-6, 6, 300)).astype(dtype)
    shares = rng.uniform(-0.5, 0.5, 300) * (np.arange(300) % 10 > 0)
    small, place = (shares * abs(np.spacing(x))).astype(dtype), abs(np.spacing(x))
    moved = jax.vmap(lambda t: shbjax.apply_updates(x, small, key=3, step=t))(jnp.arange(2000))
    np.testing.assert_allclose(np.mean(moved - x, axis=0) / place, shares, atol=0.003)
    assert (moved[:, ::10] == x[::10]).all()
    large = (rng.uniform(0.6, 50, 300) * place * rng.choice([-1, 1], 300)).astype(dtype)
    np.testing.assert_array_equal(shbjax.apply_updates(x, large, key=3), x + large)


def test_small_updates_are_unbiased_where_the_spacing_changes():
    x, ways = np.float32([1, 1, -4, -4]), np.float32([1, -1, 1, -1])
    place = np.nextafter(x, ways * np.inf) - x
    moved = jax.vmap(lambda t: shbjax.apply_updates(x, 0.3 * place, key=0, step=t))(np.arange(2000))
    np.testing.assert_array_equal(np.unique((moved - x) / place), [0, 1])
    np.testing.assert_allclose(np.mean((moved - x) / place, axis=0), 0.3, atol=0.003)


def test_applying_updates_has_the_zeros_infinities_and_derivatives_of_a_sum():
    x, updates = np.meshgrid(*[np.float32([0.0, -0.0, 1, -1, np.inf, np.nan])] * 2)
    for step in range(8):
        found = shbjax.apply_updates(x, updates, key=0, step=step)
        np.testing.assert_array_equal(found, x + updates)
    slopes = jax.grad(lambda *pair: shbjax.apply_updates(*pair, key=0) ** 2, (0, 1))
    assert slopes(1.0, 2.0) == slopes(jnp.bfloat16(1), 2.0) == (6, 6)


@pytest.mark.parametrize(
    ("fun", "start", "options"),
    [
        (lambda x: bowl(x - 1000), ONES * 1000, {}),
        (lambda x: bowl(x) - 100, ONES * 3, {}),
        (bowl, ONES * 3, {"estimator": SPSA(0.01)}),
        (bowl, {"a": ONES * 3, "b": np.full((40, 40), 2, np.float32)}, {}),
        (lambda x, b: bowl(x + b), ONES * 3, {"sample": jax.random.normal}),
    ],
)
def test_a_run_that_cannot_move_says_so(drive, fun, start, options):
    result = go(drive, fun, heavy_ball(1e-13), start, 100, **options)
    assert (result.status, result.diverged_at) == (Status.STALLED, 0)
    assert "rounded away" in result.message


def noise(stddev):
    return shbjax.gradient_noise(key=0, stddev=stddev)


def least_squares(w, targets):
    return jnp.mean((FEATURES @ w - targets) ** 2)


TARGETS = FEATURES @ np.arange(5, dtype=np.float32) + np.cos(np.arange(64, dtype=np.float32))
SOLUTION = np.linalg.lstsq(FEATURES, TARGETS)[0]
WARM_UP = optax.linear_schedule(0, 0.05, 100)
BOX = optax.stateless(lambda u, x: jnp.clip(x + u, -1, 0.5) - x)
HEALTHY = {
    "at the minimum": (bowl, heavy_ball(0.01), ONES, {}),
    "at it, by SPSA": (bowl, heavy_ball(1e-4), ONES, {"estimator": SPSA(1e-3)}),
    "at it, below zero": (
        lambda x: bowl(x) - 1e3,
        heavy_ball(0.01),
        ONES,
        {"estimator": SPSA(0.01)},
    ),
    "still accumulating": (bowl, optax.MultiSteps(optax.sgd(0.1), 305), ONES * 3, {}),
    "at it, to rounding": (least_squares, optax.sgd(1e-4), SOLUTION, {"args": (TARGETS,)}),
    "at zero, to rounding": (lambda x: bowl(3 * x - 1e-7), optax.sgd(1e-6), ONES / 3, {}),
    "at it, with noise": (bowl, optax.chain(noise(1.0), heavy_ball(0.01)), ONES, {}),
    "at it, with much noise": (bowl, optax.chain(noise(1e4), heavy_ball(0.01)), ONES, {}),
    "at it, with a warm-up": (
        lambda x: 1e6 * bowl(x),
        optax.chain(noise(1e6), optax.scale(1e-6), heavy_ball(WARM_UP)),
        ONES + 1e-6,
        {},
    ),
    "at it, by Adam": (lambda x: 1e6 * bowl(x), optax.adam(0.1), ONES + 1e-6, {}),
    "at it, with decay": (bowl, optax.adamw(0.01, weight_decay=5.0), ONES, {}),
    "at a bound": (bowl, optax.chain(heavy_ball(0.01), BOX), ONES / 2, {}),
    "a rate of zero": (bowl, heavy_ball(0.0), ONES * 3, {}),
    "heavy tails": (
        lambda x, b: bowl(x - 99) + 1e5 * b,
        heavy_ball(0.01),
        ZEROS,
        {"sample": jax.random.cauchy},
    ),
    "a spike": (bowl, optax.sgd(lambda t: jnp.where(t == 3, 1e5, 0.1)), ZEROS, {}),
    "a slope": (jnp.sum, heavy_ball(10.0), ZEROS, {}),
    "into a well": (lambda x: -jnp.exp(-bowl(x)), optax.adam(0.05), ZEROS - 0.8, {}),
    "from a saddle": (lambda x: jnp.sum(x**4 / 1e10 - x**2), optax.sgd(0.1), ONES / 1e3, {}),
    "a decayed rate": (bowl, optax.sgd(optax.exponential_decay(0.01, 5, 0.5)), ONES * 3, {}),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_is_never_failed(drive, case):
    fun, optimizer, start, options = HEALTHY[case]
    assert go(drive, fun, optimizer, start, 300, **options).message == "Completed 300 steps."


def test_a_last_outlier_fails_no_seed():
    def one(key):
        options = {"key": key, "sample": lambda key: jnp.exp(6 * jax.random.normal(key))}
        return run(lambda x, b: bowl(x - 99) + b, heavy_ball(0.01), ZEROS, num_steps=50, **options)

    results = shbjax.sweep(one, range(2000))
    assert (results.values[:, -1] > 100 * results.values[:, 0]).any()
    assert (results.status == Status.HEALTHY).all()


def test_a_run_that_recovers_later_is_healthy_again():
    optimizer = optax.sgd(lambda t: jnp.where(t == 3, 1e5, 0.1))
    first = run(bowl, optimizer, ZEROS, num_steps=20, key=0)
    second = run(bowl, optimizer, first, num_steps=200)
    assert (first.status, second.status, second.diverged_at) == (
        Status.DIVERGED,
        Status.HEALTHY,
        -1,
    )


@pytest.mark.parametrize("steps", [1, 7, 8, 9, 10, 23, 64, 1001])
def test_the_monitor_knows_the_step_of_each_value(steps):
    result = run(lambda x: -x, optax.sgd(1.0), 0.0, num_steps=steps, key=0)
    at, held = monitor.samples(np, jax.device_get(result.monitor), np.int32(steps))
    np.testing.assert_array_equal(at[held], -np.asarray(result.monitor.values)[held])
    assert {0, steps - 1} <= set(at[held].tolist())


def test_a_failed_call_warns_once_and_a_sweep_counts():
    def one(key, rate):
        return run(bowl, heavy_ball(rate), ZEROS, num_steps=100, key=key).params

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        one(0, 0.1), one(0, 1.95)
        shbjax.sweep(one, range(3), grid={"rate": [0.1, 1.95, 1e9]})
    assert [w.category for w in caught] == [shbjax.FailedRunWarning] * 2
    assert all(w.filename == __file__ for w in caught)
    assert str(caught[1].message).startswith("6 of 9 runs failed: 3 non_finite, 3 diverged")
    with warnings.catch_warnings(action="error"), pytest.raises(shbjax.FailedRunWarning) as raised:
        one(0, 1.95)
    assert raised.value.result.step == 100


def test_a_large_tree_is_surveyed_leaf_by_leaf_to_the_same_end():
    params = [jnp.linspace(-3, 1, 2**22), jnp.full(5, 2, jnp.bfloat16)]
    for radius, fault in (None, 0), (jnp.array([1e-4, 0.1]), 0), (jnp.array([0.1, 1e-4]), 3):
        found = monitor.direct_survey(params, radius)
        assert found == monitor.survey(params, radius, None) and found[:2] == (fault, 3)
