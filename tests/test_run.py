import io
import sys
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Counter, bowl

import shbjax
from shbjax import SPSA, Status, heavy_ball, run
from shbjax.schedules import power_decay

pytestmark = pytest.mark.filterwarnings("ignore::shbjax.FailedRunWarning")
X0 = np.linspace(-1, 0, 5, dtype=np.float32)


def test_the_loop_is_the_numpy_recursion(x64, drive):
    def go(x):
        optimizer = heavy_ball(power_decay(0.1, 1, 10), 0.9)
        return run(bowl, optimizer, x, num_steps=20, key=0, record_every=3, record=["params"])

    result = drive(go)(X0.astype(float))
    before = x = X0.astype(float)
    points = []
    for t in range(20):
        points.append(x)
        before, x = x, x + 0.9 * (x - before) - 0.1 / (1 + t / 10) * 2 * (x - 1)
    np.testing.assert_allclose(result.params, x, atol=1e-13)
    np.testing.assert_array_equal(result.history["step"], range(0, 20, 3))
    np.testing.assert_allclose(result.history["params"], points[::3], atol=1e-13)
    np.testing.assert_allclose(result.history["value"], ((np.array(points[::3]) - 1) ** 2).sum(1))
    assert (result.diverged_at, result.num_evaluations, result.step) == (-1, 20, 20)


def test_the_papers_method_is_the_numpy_recursion(x64):
    problem, seen = shbjax.problems.hilbert_logsumexp(2, 40), []

    def fun(x):
        jax.debug.callback(lambda x: seen.append(np.array(x)), x, ordered=True)
        return problem.fun(x)

    mask = shbjax.block_update(shbjax.Bernoulli(0.2), key=1)
    optimizer = optax.chain(mask, heavy_ball(power_decay(1e-3, 1, 5), 0.9))
    spsa = SPSA(power_decay(0.1, 0.3, 5))
    result = run(fun, optimizer, problem.init(0), num_steps=10, key=1, estimator=spsa)
    jax.effects_barrier()

    hilbert = 1 / (np.arange(40)[:, None] + np.arange(40) + 1)
    before = x = np.asarray(problem.init(0))
    state = mask.init(x)
    for t in range(10):
        c, signs = 0.1 / (1 + t / 5) ** 0.3, np.sign(seen[2 * t] - seen[2 * t + 1])
        up, down = (
            np.sum(y * (y @ hilbert)) + np.log(np.exp(y).sum())
            for y in (x + c * signs, x - c * signs)
        )
        chosen, state = mask.update(np.ones_like(x), state)
        h = np.asarray(chosen != 0) / 0.2 * (up - down) / (2 * c * signs)
        before, x = x, x + 0.9 * (x - before) - 1e-3 / (1 + t / 5) * h
    np.testing.assert_allclose(result.params, x, atol=1e-11)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, {"value"}),
        ({"estimator": SPSA(0.1, num_probes=3, order=4)}, {"probe_mean"}),
        ({"estimator": SPSA(0.1, stencil="forward", num_probes=2), "record": "value"}, {"value"}),
        ({"estimator": SPSA(0.1), "record": "value", "record_every": 4}, {"probe_mean", "value"}),
        ({"estimator": shbjax.FiniteDifference(0.1, blocks=shbjax.Bernoulli(0.2))}, {"probe_mean"}),
        ({"optimizer": optax.lbfgs()}, {"value"}),
        (
            {"optimizer": optax.chain(shbjax.estimate_gradient(SPSA(0.1), key=0), optax.adam(0.1))},
            {"probe_mean"},
        ),
    ],
)
def test_evaluations_equal_a_real_counter(options, names):  # qiskit-algorithms 47
    fun = Counter(bowl)
    result = run(fun, params=X0, num_steps=10, key=0, **{"optimizer": heavy_ball(0.01)} | options)
    assert result.num_evaluations == fun.calls
    assert set(result.history) == names | {"step"}
    assert bowl(result.params) < bowl(X0)
    if "value" in names:
        assert result.history["value"][0] == pytest.approx(bowl(X0))


def test_both_probes_see_one_new_batch():
    def fun(x, batch, slope):
        return slope * x + 100 * batch

    options = {"sample": jax.random.normal, "args": (2.0,), "record": ["grad_norm"]}
    result = run(fun, heavy_ball(0.0), 0.0, num_steps=50, key=0, estimator=SPSA(1.0), **options)
    np.testing.assert_allclose(result.history["grad_norm"], 2, rtol=1e-4)
    assert len(set(result.history["probe_mean"].tolist())) == 50


def test_custom_and_state_records():
    optimizer = optax.inject_hyperparams(heavy_ball)(0.01, 0.5)
    record = {"first": lambda params, state: params[0], "ball_count": None}
    history = run(bowl, optimizer, X0, num_steps=3, key=0, record=record).history
    assert history["first"][0] == X0[0]
    assert history["ball_count"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("fault", ["value", "update"])
def test_a_non_finite_step_keeps_the_last_finite_parameters(drive, fault):
    def fun(x):
        return jnp.sum(x) + jnp.where((fault == "value") & (x[0] < -3.5), jnp.nan, 0)

    optimizer = optax.scale_by_schedule(
        lambda t: jnp.where((fault == "update") & (t == 4), jnp.inf, -1)
    )
    result = drive(lambda x: run(fun, optimizer, x, num_steps=9, key=0))(jnp.zeros(2))
    assert result.params.tolist() == [-4, -4]
    assert (result.diverged_at, result.num_evaluations, result.status) == (4, 5, Status.NON_FINITE)
    assert np.isfinite(result.values[:4]).all()
    assert np.isnan(result.values[5:]).tolist() == [True] * 4
    assert "Step 4" in result.message


def test_a_failing_run_repeats_no_call_of_a_simulator():
    calls = []

    def simulator(x):
        calls.append(1)
        return np.float32(np.nan if x > 3.75 else -x)

    def fun(x):
        return jax.pure_callback(simulator, jax.ShapeDtypeStruct((), np.float32), x)

    result = run(fun, optax.sgd(1.0), 0.0, num_steps=99, key=0, estimator=SPSA(0.5))
    # Four good steps, ten that are skipped, and the one that ends the run.
    assert (result.diverged_at, result.num_evaluations, len(calls)) == (4, 30, 30)


@pytest.mark.parametrize("shape", [(3,), (5000,)])
@pytest.mark.parametrize(
    ("jump", "status"),
    [(1e4, Status.HEALTHY), (-1e6, Status.DIVERGED), (-np.inf, Status.NON_FINITE)],
)
def test_one_unseen_coordinate_decides_the_status(shape, jump, status):
    kick = optax.stateless(lambda g, _: [0 * g[0], jnp.zeros(shape).at[-1].set(jump)])
    options = {"num_steps": 1, "key": 0, "estimator": SPSA(0.01)}
    go = jax.jit(lambda x: run(lambda p: jnp.sum(p[0]), kick, x, **options))
    assert go([jnp.zeros(shape)] * 2).status == status


def test_huge_finite_parameters_are_healthy():
    x = jnp.full(1000, 1e37)
    assert run(lambda x: x[0], heavy_ball(0.1), x, num_steps=2, key=0).diverged_at == -1


def test_a_radius_too_small_for_the_parameters():
    def go(x, radius):
        return run(bowl, heavy_ball(0.01), x, num_steps=50, key=0, estimator=SPSA(radius))

    with pytest.raises(ValueError, match="too small for float32"):
        go(X0, 1e-9)
    assert jax.jit(go)(X0, 1e-9).diverged_at == 0
    shrinking = go(X0, lambda t: jnp.where(t < 20, 0.1, 1e-9))
    assert (shrinking.diverged_at, shrinking.status) == (19, Status.RADIUS_LOST)


@pytest.mark.parametrize(("offset", "radius"), [(1e8, 0.01), (0.0, 1e-9)])
def test_a_radius_too_small_for_the_value(drive, offset, radius):
    def go(x):
        fun = lambda x: offset + bowl(x)  # noqa: E731
        return run(fun, heavy_ball(0.01), x, num_steps=20, key=0, estimator=SPSA(radius))

    result = drive(go)(jnp.zeros(5))
    assert (result.diverged_at, result.status) == (0, Status.PROBES_EQUAL)


def test_starting_at_the_minimum_is_healthy():
    result = run(bowl, heavy_ball(0.01), jnp.ones(5), num_steps=20, key=0, estimator=SPSA(0.25))
    assert result.diverged_at == -1


def test_a_second_call_compiles_nothing(compilations):
    optimizer, problem = heavy_ball(1e-3), shbjax.problems.hilbert_logsumexp(2, 8)

    def go(steps, seed):
        spsa = SPSA(power_decay(0.1, 0.1), blocks=shbjax.Bernoulli(0.5))
        return run(
            problem.fun, optimizer, problem.init(seed), num_steps=steps, key=seed, estimator=spsa
        )

    go(5, 0)
    assert compilations
    compilations.clear()
    assert len(go(9000, 1).values) == 9000
    assert not compilations


def test_the_objective_is_traced_once():
    chex.clear_trace_counter()
    fun = chex.assert_max_traces(bowl, n=1)
    result = run(fun, heavy_ball(1e-5), jnp.zeros(2000), num_steps=3, key=0, estimator=SPSA(0.1))
    assert result.step == 3


def test_the_callers_arrays_survive_unless_donated():
    x, key = jnp.zeros(5), jax.random.PRNGKey(0)
    optimizer = optax.contrib.schedule_free_sgd(0.1)  # its state aliases the parameters
    first = run(bowl, optimizer, x, num_steps=3, key=key)
    run(bowl, optimizer, first, num_steps=3)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((x, key, first.params)))
    donated = run(bowl, optimizer, x, num_steps=3, key=key, donate=True)
    assert x.is_deleted()
    np.testing.assert_array_equal(donated.params, first.params)


def test_donation_leaves_an_optimizers_own_key_alone():
    optimizer = optax.chain(optax.add_noise(0.1, 0, key := jax.random.key(0)), heavy_ball(0.1))
    first, second = (
        run(bowl, optimizer, jnp.zeros(5), num_steps=3, key=key, donate=True).params for _ in "ab"
    )
    np.testing.assert_array_equal(first, second)


def test_any_optimizer_trains_16_bit_parameters():
    x = jnp.full(2000, 2, jnp.bfloat16)
    result = run(bowl, optax.sgd(1e-4), x, num_steps=2000, key=0)
    assert result.params.dtype == jnp.bfloat16
    assert np.asarray(result.params, float).mean() == pytest.approx(1 + np.exp(-0.4), abs=0.01)


def test_a_stop_rule_saves_the_evaluations(drive):
    fun = Counter(bowl)

    def go(x):
        stop = lambda params, state: params[0] > 0.9  # noqa: E731
        return run(fun, heavy_ball(0.25, 0), x, num_steps=1000, key=0, stop=stop)

    result = drive(go)(jnp.zeros(1))
    assert (result.step, result.status, result.diverged_at, fun.calls) == (4, Status.STOPPED, -1, 4)
    lanes = jax.vmap(go)(jnp.array([[0.0], [-99.0]]))
    assert lanes.step.tolist() == lanes.opt_state.ball_count.tolist() == [4, 10]
    assert fun.calls == 4 + 2 * 10


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("stream", "shown"), [(Terminal, True), (io.StringIO, False)])
def test_a_long_run_shows_progress_in_a_terminal(monkeypatch, stream, shown):
    def slow(x):
        jax.debug.callback(lambda: time.sleep(0.1))
        return bowl(x)

    monkeypatch.delitem(sys.modules, "ipykernel", False)
    monkeypatch.setattr("sys.stderr", stderr := stream())
    run(slow, heavy_ball(0.01), X0, num_steps=13, key=0)
    assert ("/13" in stderr.getvalue()) == shown


def test_results_display_briefly_and_escape_names():
    record = {"<b>": lambda params, state: params}
    result = run(bowl, heavy_ball(0.01), jnp.zeros(999), num_steps=50, key=0, record=record)
    assert len(repr(result)) < 300
    assert "&lt;b&gt;: float32[50, 999]" in result._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": None}, "key is required"),
        ({"num_steps": 1.5}, "Python int"),
        ({"num_steps": 2**31}, "limited to"),
        ({"record_every": 0}, "at least 1"),
        ({"record": "loss"}, "Cannot record 'loss'"),
        ({"optimizer": heavy_ball}, "Call its factory"),
        ({"params": np.arange(3)}, "astype"),
        ({"params": np.array([np.nan])}, "not all finite"),
        ({"fun": lambda x: x}, "must return a scalar"),
        ({"fun": lambda x: np.asarray(x).sum()}, "shbjax.minimize"),
        ({"optimizer": shbjax.estimate_gradient(SPSA(1), key=0), "estimator": SPSA(1)}, "one of"),
    ],
)
def test_bad_input_is_refused(options, message):
    good = {"fun": bowl, "optimizer": heavy_ball(0.1), "params": X0, "num_steps": 2, "key": 0}
    with pytest.raises((TypeError, ValueError), match=message):
        run(**good | options)


def test_forward_derivatives_are_those_of_a_plain_loop():
    def ours(rates):
        optimizer = shbjax.heavy_ball(*rates)
        return shbjax.run(bowl, optimizer, jnp.zeros(2000), num_steps=10, key=0).params[0]

    def plain(rates):
        x = velocity = jnp.zeros(1)
        for _ in range(10):
            velocity = rates[1] * velocity - rates[0] * jax.grad(bowl)(x)
            x += velocity
        return x[0]

    rates = jnp.array([0.01, 0.5])
    np.testing.assert_allclose(jax.jacfwd(ours)(rates), jax.jacfwd(plain)(rates), rtol=1e-4)


def test_a_continued_run_drops_the_rows_that_jit_left_blank():
    def go(x, steps=8):
        optimizer = shbjax.heavy_ball(1e-3)
        return shbjax.run(bowl, optimizer, x, num_steps=steps, key=0, record_every=7)

    jitted, start = jax.jit(go), jnp.zeros(3)
    found, whole = go(jitted(jitted(go(start)))), go(start, 32)
    np.testing.assert_array_equal(found.history["step"], [0, 7, 14, 21, 28])
    np.testing.assert_allclose(found.values, whole.values, rtol=1e-5)
