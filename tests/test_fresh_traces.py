"""What runs is what was passed: a direct call sees functions and data as they are now."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback
from support import bowl

import shbjax
from shbjax import SPSA, heavy_ball, run

SCALAR = jax.ShapeDtypeStruct((), np.float32)


def by_run(fun, **options):
    return run(fun, heavy_ball(0.05, 0.5), jnp.zeros(3), num_steps=400, key=0, **options).params


def by_sweep(fun):
    def one(key):
        return run(fun, heavy_ball(0.05, 0.5), jnp.zeros(3), num_steps=400, key=key).params

    return shbjax.sweep(one, [0])[0]


ROUTES = {
    "autodiff": by_run,
    "SPSA": lambda fun: by_run(fun, estimator=SPSA(0.1)),
    "sweep": by_sweep,
    "minimize": lambda fun: shbjax.minimize(fun, jnp.zeros(3), budget=300, key=0, compiled=True).x,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["number", "new array", "float32", "float64", "0-d"])
def test_changed_data_is_seen(route, kind, compilations):
    shape, dtype = () if kind == "0-d" else 3, np.float32 if kind == "float32" else float
    data = {"number": 1.0, "new array": jnp.ones(3)}.get(kind, np.ones(shape, dtype))
    fives = jnp.full(3, 5.0, np.float32)

    def fun(x):
        return jnp.sum((x - data) ** 2)

    np.testing.assert_allclose(ROUTES[route](fun), 1, atol=1e-2)
    if isinstance(data, np.ndarray):
        data[...] = 5
    else:
        data = 5.0 if kind == "number" else fives
    compilations.clear()
    np.testing.assert_allclose(ROUTES[route](fun), 5, atol=1e-2)
    assert kind in ("number", "0-d") or not compilations


def test_args_are_seen_though_a_jit_of_the_users_holds_their_old_values():
    data = np.ones(3)
    held = jax.jit(lambda x: x - data)
    held(0.0)
    data[:] = 5
    np.testing.assert_allclose(by_run(lambda x, d: bowl(x - d), args=(data,)), 6, atol=1e-3)


def test_a_kept_exception_hides_no_change(tmp_path):
    data = np.zeros(3)
    (tmp_path / "file").touch()
    with pytest.raises(OSError) as caught:  # as a notebook keeps it, with its frames
        by_run(lambda x: bowl(x - data), checkpoint=tmp_path / "file" / "run.npz")
    data[:] = 5
    np.testing.assert_allclose(by_run(lambda x: bowl(x - data)), 6, atol=1e-3)
    assert caught.value.result.step == 0


def test_every_other_function_is_seen_as_it_is_now():
    now = {"rate": 0.0, "batch": 1.0, "label": 1.0, "goal": 9.0, "first": 0.0}
    optimizer = optax.chain(
        optax.GradientTransformation(lambda _: jnp.float32(now["first"]), lambda g, s, _: (g, s)),
        optax.sgd(lambda t: now["rate"]),
    )
    options = {
        "sample": lambda key: now["batch"],
        "record": {"label": lambda *_: now["label"]},
        "stop": lambda x, _: x > now["goal"],
    }

    def fun(x, batch):
        return -batch * x

    assert run(fun, optimizer, 0.0, num_steps=9, key=0, **options).params == 0
    now.update(rate=0.5, batch=2.0, label=7.0, goal=2.5, first=3.0)
    result = run(fun, optimizer, 0.0, num_steps=9, key=0, **options)
    assert (result.params, result.history["label"][0], result.opt_state[0]) == (3, 7, 3)


def test_a_changed_derivative_rule_is_seen():
    @jax.custom_jvp
    def fun(x):
        return x

    slope = 1.0
    fun.defjvps(lambda dx, *_: slope * dx)
    assert run(fun, optax.sgd(1.0), 0.0, num_steps=1, key=0).params == -1
    slope = 3.0
    assert run(fun, optax.sgd(1.0), 0.0, num_steps=1, key=0).params == -3


def test_equal_optimizers_and_new_callbacks_compile_nothing(compilations):
    def go(seed, target, log):
        def fun(x):
            jax.debug.callback(log.append, x[0])
            return jax.pure_callback(lambda x: np.sum((np.array(x) - target) ** 2), SCALAR, x)

        mask = shbjax.block_update(shbjax.Bernoulli(0.5), key=seed)
        optimizer = optax.chain(mask, optax.clip(9.0), heavy_ball(lambda t: 0.05, 0.5))
        return run(fun, optimizer, jnp.zeros(3), num_steps=200, key=0, estimator=SPSA(0.1)).params

    np.testing.assert_allclose(go(0, 1, first := []), 1, atol=0.01)
    compilations.clear()
    np.testing.assert_allclose(go(1, 5, second := []), 5, atol=0.01)
    assert not compilations and len(first) == len(second) == 400


@pytest.mark.four_devices
def test_closed_over_arrays_may_lie_on_any_device():
    a, b = (jax.device_put(jnp.ones(3), device) for device in jax.devices()[1:3])
    start = jax.device_put(jnp.zeros(3), jax.devices()[3])

    def fun(x):
        return jnp.sum((x - a - b) ** 2)

    for found in by_run(fun), by_sweep(fun), run(fun, optax.sgd(0.5), start, num_steps=1, key=0)[0]:
        np.testing.assert_allclose(found, 2, atol=1e-3)


def outside_samplers():
    rng, data, buffer = np.random.default_rng(0), np.arange(90.0).reshape(30, 3), np.zeros(3)
    rows, arrays = itertools.cycle(data), itertools.cycle([jnp.zeros(3), jnp.ones(3)])
    short = iter(data[:1])

    def refilled(key):
        buffer[:] = rng.normal(size=3)
        return buffer

    return {
        "NumPy": lambda key: rng.normal(size=3),
        "random": lambda key: random.random(),
        "an index": lambda key: jnp.asarray(data)[rng.integers(2)],
        "a loader": lambda key: next(rows),
        "a loader of JAX arrays": lambda key: next(arrays),
        "a short loader": lambda key: next(short),
        "one buffer": refilled,
        "both ways": lambda key: jax.random.normal(key, (3,)) + rng.normal(),
    }


@pytest.mark.parametrize("name", outside_samplers())
def test_a_sample_that_draws_outside_jax_is_refused(drive, name):
    sample = outside_samplers()[name]
    with pytest.raises(ValueError, match="sample draws outside JAX.*from its key"):
        drive(lambda: by_run(lambda x, batch: bowl(x - batch), sample=sample))()


def test_so_are_objectives_and_schedules_that_do():
    rng = np.random.default_rng(0)
    for estimator in None, SPSA(0.1):
        with pytest.raises(ValueError, match="The objective changes from call to call"):
            by_run(lambda x: bowl(x - rng.normal()), estimator=estimator)
    with pytest.raises(ValueError, match="The optimizer changes"):
        run(bowl, heavy_ball(lambda t: rng.uniform()), 0.0, num_steps=1, key=0)
    with pytest.raises(ValueError, match="The estimator changes"):
        by_run(bowl, estimator=SPSA(lambda t: 0.1 + rng.uniform()))
    with pytest.raises(ValueError, match="The objective changes"):
        ROUTES["minimize"](lambda x: bowl(x - rng.normal(size=3)))
    with pytest.raises(ValueError, match="The function changes"):
        shbjax.sweep(lambda key: rng.normal(size=3), range(2))
    with pytest.raises(ValueError, match="sample draws"):
        shbjax.calibrate(lambda x, b: bowl(x - b), 0.0, key=0, sample=lambda key: rng.normal())


def test_constant_samples_and_the_remedy_work():
    def fun(x, batch):
        return bowl(x - batch["x"])

    constant = {"x": np.array([1.0, 2, np.nan])[:1], "name": "text", "gap": np.full(2, np.nan)}
    np.testing.assert_allclose(by_run(fun, sample=lambda key: constant), 2, atol=1e-3)
    loader = (np.float32(i % 2 * 4) for i in itertools.count())
    found = by_run(fun, sample=lambda key: {"x": io_callback(lambda: next(loader), SCALAR)})
    np.testing.assert_allclose(found, 3, atol=0.2)
