"""Whatever stops a direct call carries the result so far."""

import errno
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from support import bowl

import shbjax
from shbjax import SPSA, Status, heavy_ball, run

SCALAR = jax.ShapeDtypeStruct((), np.float32)


class Flaky:
    def __init__(self, fail_at=None, error=ConnectionError):
        self.calls, self.failures = 0, [fail_at, error]

    def __call__(self, x):
        self.calls += 1
        if self.calls == self.failures[0]:
            raise self.failures[1]("the queue is down")
        return np.sum((np.asarray(x) - 1) ** 2, dtype=np.float32)


def go(fun, params=None, steps=500, **options):
    params = jnp.zeros(3) if params is None else params
    options = {"num_steps": steps, "key": 0, "estimator": SPSA(0.1)} | options
    return run(fun, heavy_ball(1e-4), params, **options)


def assert_equal(found, expected):
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(x)) for x in (found, expected)))


@pytest.mark.parametrize("call", [jax.pure_callback, io_callback])
@pytest.mark.parametrize("fail_at", [1, 900, 999])
@pytest.mark.parametrize("donate", [False, True])
def test_an_objective_that_raises_loses_no_step(tmp_path, call, fail_at, donate):
    simulator, path = Flaky(fail_at), tmp_path / "run.npz"

    def fun(x):
        return call(simulator, SCALAR, x)

    with pytest.raises(ConnectionError, match="the queue is down") as caught:
        go(fun, checkpoint=path, donate=donate)
    part, done = caught.value.result, (fail_at - 1) // 2
    assert (part.step, part.status, simulator.calls) == (done, Status.HEALTHY, fail_at)
    finished = go(fun, checkpoint=path)
    assert simulator.calls == fail_at + 2 * (500 - done)
    assert_equal(finished, go(fun))
    assert_equal(finished, go(fun, part, 500 - done))


@pytest.mark.parametrize("hidden", ["by nan_to_num", "in a log", "in a loop"])
def test_an_error_that_no_value_shows_still_gives_a_true_state(hidden):
    simulator = Flaky(900)

    def fun(x):
        if hidden == "in a log":
            jax.debug.callback(simulator, x)
            return bowl(x)
        if hidden == "in a loop":  # it would wait for ever for a finite value
            return jax.lax.while_loop(
                jnp.isnan, lambda _: io_callback(simulator, SCALAR, x), jnp.nan
            )
        return jnp.nan_to_num(jax.pure_callback(simulator, SCALAR, x))

    with pytest.raises(ConnectionError) as caught:
        go(fun)
    part = caught.value.result
    assert 0 < part.step < 450
    assert_equal(part, go(fun, steps=int(part.step)))


@pytest.mark.parametrize("sample", [None, jax.random.normal])
def test_an_adjoint_solver_that_raises(sample):
    simulator = Flaky(31)

    @jax.custom_vjp
    def solve(x):
        return bowl(x)

    def adjoint(x, weight):
        return (2 * weight * (x - 1) + 0 * jax.pure_callback(simulator, SCALAR, x),)

    solve.defvjp(lambda x: (bowl(x), x), adjoint)
    fun, options = lambda x, *_: solve(x), {"estimator": None, "sample": sample}
    with pytest.raises(ConnectionError) as caught:
        go(fun, steps=60, **options)
    assert_equal(go(fun, caught.value.result, 30, **options), go(fun, steps=60, **options))


def test_an_interrupt_inside_a_callback():
    simulator = Flaky(51, KeyboardInterrupt)
    with pytest.raises(shbjax.Interrupted) as caught:
        go(lambda x: jax.pure_callback(simulator, SCALAR, x))
    assert caught.value.result.step == 25


@pytest.fixture
def disk_fills(monkeypatch):
    """The first write succeeds."""
    writes, real = [], os.fsync

    def fsync(handle):
        writes.append(handle)
        if len(writes) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(handle)

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("donate", [False, True])
def test_a_full_disk_in_run(tmp_path, disk_fills, donate):
    with pytest.raises(OSError, match="No space.*run.npz") as caught:
        go(bowl, checkpoint=tmp_path / "run.npz", donate=donate)
    assert_equal(caught.value.result, go(bowl, donate=donate))
    assert [file.name for file in tmp_path.iterdir()] == ["run.npz"]


def test_a_full_disk_in_sweep_and_minimize(tmp_path, disk_fills):
    with pytest.raises(OSError, match="No space") as caught:
        shbjax.sweep(jax.random.normal, range(20), checkpoint=tmp_path / "sweep.npz")
    assert caught.value.finished.all()
    np.testing.assert_allclose(
        caught.value.result, shbjax.sweep(jax.random.normal, range(20)), 1e-6
    )
    with pytest.raises(OSError, match="No space") as caught:
        shbjax.minimize(Flaky(), np.zeros(3), budget=100, key=0, checkpoint=tmp_path / "m.npz")
    assert caught.value.result.nfev == 0  # its first write already failed


def test_a_full_disk_does_not_hide_the_objectives_error(tmp_path, disk_fills):
    with pytest.raises(ConnectionError, match="could not be saved either") as caught:
        shbjax.minimize(Flaky(50), np.zeros(3), budget=100, key=0, checkpoint=tmp_path / "m.npz")
    assert caught.value.result.nfev == 50


def test_a_sweep_keeps_its_finished_runs(tmp_path):
    simulator = Flaky(145)

    def sweep(**options):
        def one(key):
            def fun(x):
                return jax.pure_callback(simulator, SCALAR, x, vmap_method="sequential")

            return go(fun, steps=5, key=key)

        return shbjax.sweep(one, range(16), devices=1, **options)

    with pytest.raises(ConnectionError) as caught:
        sweep(checkpoint=tmp_path / "sweep.npz")
    part, finished = caught.value.result, caught.value.finished
    assert finished.tolist() == [True] * 14 + [False] * 2
    assert part.message == "16 runs: 2 not_run, 14 healthy." and (part.diverged_at[14:] == 0).all()
    whole = sweep(checkpoint=tmp_path / "sweep.npz")
    assert simulator.calls == 145 + 20 and np.isnan(part.params[14:]).all()
    np.testing.assert_array_equal(whole.params[:14], part.params[:14])
    assert_equal(whole, sweep())
