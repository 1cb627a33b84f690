"""A step that is not finite is skipped and counted, and leaves no mark."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Counter, bowl

import shbjax
from shbjax import SPSA, Status, heavy_ball, run

pytestmark = pytest.mark.filterwarnings("ignore::shbjax.FailedRunWarning")
ZEROS = np.zeros(5, np.float32)
FAULTS = {
    "NaN": lambda x, bad: jnp.where(bad, jnp.nan, 1) * bowl(x),
    "infinite value": lambda x, bad: bowl(x) + jnp.where(bad, jnp.inf, 0),
    "NaN gradient": lambda x, bad: bowl(x) + 0 * jnp.sqrt(jnp.where(bad, 0, 1) * (1 + x[0] ** 2)),
}


def one_in(count):
    return lambda key: jax.random.uniform(key) < 1 / count


def bad_steps(steps, count):
    """Which steps draw a bad batch, from a run that only records it."""
    options = {"num_steps": steps, "key": 0, "sample": one_in(count)}
    return run(lambda x, bad: bad + 0 * x, optax.sgd(0.0), 0.0, **options).values > 0


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "optimizer",
    [
        heavy_ball(shbjax.schedules.power_decay(0.001, 0.5)),
        optax.apply_if_finite(optax.adam(0.002), 5),
        shbjax.reduce_on_stationarity(1e-6),
    ],
    ids=["heavy_ball", "apply_if_finite", "reduce"],
)
def test_the_run_equals_one_without_those_batches(drive, fault, optimizer):  # MeZO 31, 42
    def go(x):
        return run(FAULTS[fault], optimizer, x, num_steps=200, key=0, sample=one_in(30))

    result, bad = drive(go)(ZEROS), int(bad_steps(200, 30).sum())
    clean = run(bowl, optimizer, ZEROS, num_steps=200 - bad, key=0)
    assert (result.status, result.step, result.num_skipped) == (Status.HEALTHY, 200, bad) and bad
    assert f"{bad} of 200 steps" in result.message
    chex.assert_trees_all_close(
        (result.params, result.opt_state), (clean.params, clean.opt_state), rtol=1e-3, atol=1e-6
    )


@pytest.mark.parametrize(
    "options",
    [
        {"estimator": SPSA(0.1)},
        {"estimator": SPSA(0.1, stencil="forward", num_probes=2)},
        {"estimator": shbjax.FiniteDifference(0.1)},
        {"link": True},
    ],
)
def test_a_failed_probe_is_skipped(options):
    def flaky(x, key):
        return jnp.where(jax.random.uniform(key) < 0.01, jnp.nan, bowl(x))

    fun, optimizer = Counter(flaky), heavy_ball(0.02, 0.5)
    if "link" in options:
        link = shbjax.estimate_gradient(SPSA(0.1), key=0, noise_key="independent")
        optimizer, options = optax.chain(link, optimizer), {}
    else:
        options = options | {"noise_key": "independent"}
    result = run(fun, optimizer, ZEROS, num_steps=400, key=0, **options)
    assert result.status == Status.HEALTHY and 0 < result.num_skipped < 60
    assert optax.tree.get(result.opt_state, "ball_count") == 400 - result.num_skipped
    assert result.num_evaluations == fun.calls and bowl(result.params) < 0.5


def test_lanes_skip_their_own_steps_and_pieces_equal_the_whole():
    def go(key, params=ZEROS, steps=150):
        options = {"key": key, "sample": one_in(10), "estimator": SPSA(0.1)}
        return run(FAULTS["NaN"], heavy_ball(0.002), params, num_steps=steps, **options)

    lanes, whole = jax.vmap(go)(jnp.arange(3)), go(2)
    assert len(set(lanes.num_skipped.tolist())) > 1 and lanes.num_skipped[2] == whole.num_skipped
    np.testing.assert_allclose(lanes.params[2], whole.params, atol=1e-4)
    pieces = ZEROS
    for _ in range(30):
        pieces = go(2, pieces, 5)
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(x)) for x in (pieces, whole)))


def test_a_bad_first_or_last_batch_is_no_failure(drive):
    last = int(np.flatnonzero(bad_steps(200, 30))[0])

    def go(x, key, steps):
        return run(FAULTS["NaN"], heavy_ball(0.01), x, num_steps=steps, key=key, sample=one_in(30))

    assert drive(lambda x: go(x, 0, last + 1))(ZEROS).status == Status.HEALTHY
    lanes = jax.vmap(lambda key: go(ZEROS, key, 50))(jnp.arange(200))
    assert np.isnan(lanes.values[:, 0]).any() and (lanes.status == Status.HEALTHY).all()


@pytest.mark.parametrize("steps", [26, 100])
def test_values_that_stay_non_finite_end_the_run(drive, steps):
    def fun(x, _):
        return jnp.where(x[0] < -19.5, jnp.nan, jnp.sum(x))

    def go(x):
        return run(fun, optax.sgd(1.0), x, num_steps=steps, key=0, sample=jax.random.normal)

    result = drive(go)(ZEROS)
    assert (result.status, result.diverged_at) == (Status.NON_FINITE, 20)
    assert result.params.tolist() == [-20] * 5 and result.num_evaluations == min(steps, 31)
    assert np.isfinite(result.values).tolist() == [True] * 20 + [False] * (steps - 20)


def test_an_optimizer_that_mends_a_lasting_nan_gets_it(drive):
    def go(x):
        def fun(x, _):
            return bowl(x[1:]) + jnp.sqrt(x[0] ** 2)

        optimizer = optax.chain(optax.zero_nans(), optax.sgd(0.1))
        return run(fun, optimizer, x, num_steps=100, key=0, sample=jax.random.normal)

    result = drive(go)(ZEROS)
    assert (result.status, result.num_skipped) == (Status.HEALTHY, 10)
    np.testing.assert_allclose(result.params, [0, 1, 1, 1, 1], atol=1e-5)
