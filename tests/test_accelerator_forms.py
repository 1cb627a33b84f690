"""The forms that an accelerator takes, run on whatever device is here beside the CPU's."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy
from support import Counter, bowl

import shbjax
from shbjax import SPSA, Bernoulli, Status, heavy_ball, run
from shbjax._base.ahead import fixed_loop
from shbjax._base.platforms import tracing_for
from shbjax._estimators import batching

pytestmark = pytest.mark.filterwarnings("ignore::shbjax.FailedRunWarning")
ZEROS = np.zeros(6, np.float32)
LARGE = 1025  # from here on, a CPU takes blocks under jit too
ROWS = np.linspace(0, 2, 60, dtype=np.float32).reshape(10, 6)


def guarded(job, *args):
    """A traced run that is known to be for a CPU guards every step."""
    with tracing_for("cpu"):
        return jax.jit(job)(*args)


def in_fixed_blocks(job, *args):
    with tracing_for("gpu"):
        return job(*args)


def assert_same_run(found, expected):
    def public(result):
        history = jax.tree.map(lambda x: x[: found.history["step"].size], result.history)
        return result._replace(monitor=result.monitor.values, history=history)

    chex.assert_trees_all_close(public(found), public(expected), rtol=2e-3, atol=2e-5)


def test_they_agree_with_the_cpu_forms():
    problem = shbjax.problems.hilbert_logsumexp(4, 1031)
    start = problem.init(0)

    def on(platform):
        # The rates need from two to five passes of the generator.
        link = shbjax.block_update(Bernoulli(lambda step: 0.3 * 0.1**step), key=0)
        state, masks = link.init(None), []
        optimizer = shbjax.reduce_on_stationarity(1e-5)
        estimator = SPSA(0.1, num_probes=3)
        options = {"num_steps": 40, "key": 0, "estimator": estimator, "record": "statistic"}
        with tracing_for(platform):
            for _ in range(4):
                mask, state = link.update(np.ones(10**5, np.float32), state)
                masks.append(mask)
            return np.array(masks), run(problem.fun, optimizer, start, **options)

    (masks, result), other = on("cpu"), on("gpu")
    assert masks.any(axis=1).all() and np.array_equal(masks, other[0])
    np.testing.assert_allclose(result.params, other[1].params, atol=1e-4)
    np.testing.assert_allclose(result.history["statistic"], other[1].history["statistic"], 1e-3)


@pytest.mark.parametrize("size", [7, 1031, 2000])
@pytest.mark.parametrize("offset", [0, 200, -200])
def test_j1_and_its_gradient_match_scipy(size, offset):
    problem = shbjax.problems.hilbert_logsumexp(3, size)
    x = np.asarray(problem.init(0)) + np.float32(offset) * (-1) ** np.arange(size, dtype="f4")
    product = x.astype(float) @ scipy.linalg.hilbert(size)
    value, grad = in_fixed_blocks(jax.value_and_grad(problem.fun), x)
    np.testing.assert_allclose(value, np.sum(x * product) + scipy.special.logsumexp(x), 2e-5)
    np.testing.assert_allclose(grad, 2 * product + scipy.special.softmax(x), 1e-4, 1e-3)


def rarely(key):
    return jax.random.uniform(key) < 1 / 60


def gives_nan_once_far(x):
    return jnp.where(x[0] > 0.8, jnp.nan, bowl(x))


MASKED = optax.chain(
    shbjax.block_update(Bernoulli(0.5), key=1), heavy_ball(shbjax.schedules.power_decay(2e-3, 0.3))
)
#: An objective, an optimizer, options, and the status that 300 steps end in.
JOBS = {
    "schedules and masks": (
        bowl,
        MASKED,
        {"estimator": SPSA(lambda t: 0.1 / (1 + t)), "record": ["evaluations", "params"]},
        Status.HEALTHY,
    ),
    "batches, and a counter that wraps": (
        lambda x, rows: jnp.mean((x - rows) ** 2),
        optax.MultiSteps(optax.adam(0.01), 3),
        {"data": shbjax.batches(ROWS, 4), "record_every": 7},
        Status.HEALTHY,
    ),
    "a bad batch": (
        lambda x, bad: jnp.where(bad, jnp.nan, 1) * bowl(x),
        MASKED,
        {"sample": rarely},
        Status.HEALTHY,
    ),
    "a stop": (bowl, heavy_ball(3e-4), {"stop": lambda x, _: x[0] > 0.7}, Status.STOPPED),
    "a lasting NaN": (gives_nan_once_far, heavy_ball(4e-4), {}, Status.NON_FINITE),
    "an overflow that the value hides": (
        lambda x: -jnp.sum(x - jax.lax.stop_gradient(x)),
        optax.sgd(2e36),
        {},
        Status.NON_FINITE,
    ),
    "a radius that fades": (
        bowl,
        heavy_ball(1e-3),
        {"estimator": SPSA(lambda t: jnp.where(t < 150, 0.1, 1e-12))},
        Status.RADIUS_LOST,
    ),
    "a stall": (lambda x: bowl(x + 5), optax.sgd(1e-30), {"start": ZEROS + 9}, Status.STALLED),
}


def job_of(name):
    fun, optimizer, options, status = JOBS[name]
    options = dict(options)
    start = options.pop("start", ZEROS)
    return lambda x, n=300: run(fun, optimizer, x, num_steps=n, key=0, **options), start, status


@pytest.mark.parametrize("name", JOBS)
def test_blocks_of_steps_give_what_the_guard_does(name):
    job, start, status = job_of(name)
    expected = guarded(job, start)
    assert expected.status == status and expected.step > 100
    assert (expected.num_skipped > 0) == (name == "a bad batch")
    assert_same_run(in_fixed_blocks(job, start), expected)
    assert_same_run(in_fixed_blocks(jax.jit(job), start), expected)
    swept = shbjax.sweep(lambda _: job(start), range(2), devices=1)
    assert_same_run(jax.tree.map(lambda x: x[1], swept), expected)


@pytest.mark.parametrize("name", ["a bad batch", "a stop", "a lasting NaN", "a stall"])
def test_so_do_a_cpus_blocks_under_jit(name):
    job, start, status = job_of(name)
    start = np.resize(start, LARGE)
    found = jax.jit(job)(start)
    assert found.status == status
    assert_same_run(found, guarded(job, start))


def test_blocks_of_self_tuned_steps_give_what_the_guard_does(x64):
    def job(x):
        result = run(bowl, heavy_ball(), x, num_steps=20, key=0, estimator=SPSA(), record="radius")
        # A hash shows the last bit, in which the forms may differ.
        return result._replace(estimator_state=result.estimator_state._replace(gradient_hash=None))

    start = np.zeros(6)
    assert_same_run(in_fixed_blocks(job, start), guarded(job, start))


@pytest.mark.parametrize("name", ["schedules and masks", "a bad batch"])
def test_a_run_that_is_cut_inside_a_block_resumes_exactly(drive, name):
    job, start, _ = job_of(name)
    whole = in_fixed_blocks(drive(job), start)
    parts = in_fixed_blocks(drive(lambda x: job(job(x, 37), 263)), start)
    chex.assert_trees_all_equal((parts.params, parts.opt_state), (whole.params, whole.opt_state))


@pytest.mark.parametrize("over", [jax.vmap, pytest.param(jax.pmap, marks=pytest.mark.four_devices)])
def test_lanes_end_at_their_own_steps(over):
    def job(rate):
        return run(gives_nan_once_far, heavy_ball(rate), ZEROS, num_steps=300, key=0)

    rates = np.array([1e-5, 4e-4, 3e-4, 1e-4], np.float32)
    found = in_fixed_blocks(over(job), rates)
    assert len(set(found.diverged_at.tolist())) == 3
    assert_same_run(found, guarded(jax.vmap(job), rates))


def test_large_lanes_end_at_their_own_steps_and_resume_exactly():
    start = np.zeros(LARGE, np.float32)

    def job(rate, x=start, steps=300):
        return run(gives_nan_once_far, heavy_ball(rate), x, num_steps=steps, key=0)

    rates = np.array([1e-5, 4e-4, 3e-4], np.float32)
    found = jax.vmap(job)(rates)
    assert len(set(found.diverged_at.tolist())) == 3
    assert_same_run(found, guarded(jax.vmap(job), rates))
    np.testing.assert_array_equal(found.opt_state.ball_count, np.minimum(found.step + 1, 300))
    parts = jax.vmap(lambda rate: job(rate, job(rate, steps=37), 263))(rates)
    chex.assert_trees_all_equal((parts.params, parts.opt_state), (found.params, found.opt_state))


def test_under_jit_a_cpu_compiles_a_second_loop_only_for_large_and_light_steps():
    def loops(fun, *shape):
        job = jax.vmap(lambda x: run(fun, heavy_ball(1e-3), x, num_steps=300, key=0).params)
        starts = jax.device_put(np.zeros(shape, np.float32), jax.devices("cpu")[0])
        return jax.jit(job).lower(starts).compile().as_text().count(" while(")

    assert loops(bowl, 2, 512) == loops(lambda x: x @ x, 3, 512) < loops(bowl, 3, 512)


def test_side_effects_are_taken_probe_by_probe_and_end_with_the_run(drive):
    fun = Counter(bowl)
    options = {"num_steps": 300, "key": 0, "estimator": SPSA(0.1, num_probes=2)}
    options["stop"] = lambda _, state: state.ball_count == 5
    result = in_fixed_blocks(drive(lambda x: run(fun, heavy_ball(1e-3), x, **options)), ZEROS)
    assert fun.calls == result.num_evaluations == 20


@pytest.mark.parametrize("estimator", [SPSA(), SPSA(0.1, num_probes=7)], ids=["tuned", "fixed"])
def test_probes_that_do_not_all_fit_go_in_several_batches(monkeypatch, estimator):
    monkeypatch.setattr(batching, "BATCH_BYTES", 2**18)
    x = np.linspace(1, 2, 2048, dtype=np.float32)
    estimate = shbjax.value_and_grad(lambda x: jnp.mean(jnp.tanh(x - 1.5)), estimator)

    def job(x):
        state = {} if estimator.radius else {"state": estimator.init(x)}
        return estimate(x, key=0, **state)[:2]

    program = in_fixed_blocks(jax.jit(job).lower, x).as_text()
    assert 1 < int(re.search(r"tanh .*tensor<(\d+)x", program)[1]) < estimator.num_probes
    chex.assert_trees_all_close(in_fixed_blocks(jax.jit(job), x), guarded(job, x), atol=1e-6)


def test_an_objective_that_cannot_be_batched_is_probed_in_turn():
    doubled = jax.extend.core.Primitive("doubled")
    doubled.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(
        doubled, jax.interpreters.mlir.lower_fun(lambda x: [2 * x])
    )
    estimate = shbjax.value_and_grad(doubled.bind, SPSA(0.5))
    assert in_fixed_blocks(jax.jit(lambda x: estimate(x, key=0)[1]), np.float32(1)) == 2


@pytest.mark.parametrize(("size", "batched"), [(500, True), (2**24, False)])
def test_the_form_follows_the_platform_that_is_compiled_for(size, batched):
    def job(x):
        options = {"num_steps": 256, "key": 0, "estimator": SPSA(0.1)}
        return run(lambda x: jnp.sum(jnp.tanh(x)), heavy_ball(1e-3), x, **options).params

    traced = jax.jit(jax.vmap(job)).trace(jax.ShapeDtypeStruct((3, 4, size), np.float32))
    cpu, gpu = (traced.lower(lowering_platforms=(x,)).as_text() for x in ("cpu", "cuda"))
    both_probes, drawn_ahead = rf"tanh .*[<x]2x(\d+x)?4x{size}xf32", r"[<x]128x(\d+x)+ui32"
    for pattern in both_probes, drawn_ahead:
        assert not re.search(pattern, cpu) and bool(re.search(pattern, gpu)) == batched


def test_a_fixed_loop_is_the_plain_one_with_less_in_its_body():
    table = jnp.arange(5.0)

    def body(state, sink, i):
        x, count, safe, doubling, wrapping, key = state
        noise = jax.random.normal(jax.random.fold_in(key, count)) * jnp.cos(safe) + table[wrapping]
        state = x / 2 + noise, count + 3, optax.safe_increment(safe), doubling + doubling
        return (*state, (wrapping + 1) % 5, key), sink.at[i].set(x), (noise, count, 7, doubling)

    start = jnp.float32(1), *[jnp.int32(n) for n in (4, 2, 1, 3)], jax.random.key(0)
    state, sink, logs = start, jnp.zeros(9), []
    for i in range(6):
        state, sink, log = body(state, sink, i)
        logs.append(log)

    def loop(count):
        return fixed_loop(body, start, jnp.zeros(9), count, 9)

    found = jax.jit(loop)(6)
    chex.assert_trees_all_close((found[0][:5], found[1][:6]), (state[:5], sink[:6]), rtol=1e-5)
    np.testing.assert_allclose(np.array(found[2]).T[:6], np.array(logs, float), rtol=1e-5)
    (scan,) = (eqn for eqn in jax.make_jaxpr(loop)(6).eqns if eqn.primitive.name == "scan")
    assert not re.search("cos|random", str(scan.params["jaxpr"]))


def test_a_checkpoint_moves_between_backends(tmp_path):
    problem = shbjax.problems.hilbert_logsumexp(4, 500)

    def go(platform, steps, path):
        options = {"key": 0, "estimator": SPSA(0.1), "checkpoint": path}
        with tracing_for(platform):
            return run(problem.fun, heavy_ball(1e-5), problem.init(0), num_steps=steps, **options)

    whole, first = go("cpu", 20, None), go("cpu", 10, tmp_path / "run.npz")
    with pytest.warns(UserWarning, match="on cpu"):
        resumed = go("gpu", 20, tmp_path / "run.npz")
    assert np.array_equal(resumed.values[:10], first.values)
    np.testing.assert_allclose(resumed.params, whole.params, atol=1e-4)
