import os
import signal
import time
from pathlib import Path

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from support import bowl, finish, start_python

import shbjax
from shbjax._storage import files

HERE = Path(__file__).parent
OPTIMIZER = optax.chain(
    shbjax.gradient_noise(key=jax.random.key(1), stddev=0.1),
    shbjax.block_update(shbjax.Bernoulli(0.5), key=jax.random.key(1)),
    shbjax.heavy_ball(shbjax.schedules.power_decay(0.01, 1, 20)),
)
START = {"w": np.zeros(5, np.float32), "half": np.zeros(2, jnp.bfloat16)}


def loss(params, batch):
    return bowl(params) * (1 + 0.1 * batch)


def go(steps, params=START, fun=loss, optimizer=OPTIMIZER, **options):
    defaults = {"estimator": shbjax.SPSA(0.1), "sample": jax.random.normal, "record_every": 7}
    key = None if isinstance(params, shbjax.Result) else 0
    return shbjax.run(fun, optimizer, params, num_steps=steps, **{"key": key} | defaults | options)


def assert_equal(found, expected):
    chex.assert_trees_all_equal(*jax.device_get((found, expected)))


def test_a_run_continues_from_its_result():
    assert_equal(go(60, go(40)), go(100))
    assert_equal(go(0, go(0)).params, START)


def test_a_run_continues_under_jit():
    found = jax.jit(lambda result: go(28, result))(go(40))
    chex.assert_trees_all_close(found.history, go(68).history, rtol=1e-4)


def test_a_new_process_continues_exactly(tmp_path):  # qiskit-aqua 677
    path = tmp_path / "new folder" / "run.npz"
    code = "import sys, test_resume; test_resume.go(40, checkpoint=sys.argv[1])"
    finish(start_python(code, path, cwd=HERE))
    assert_equal(go(100, checkpoint=path), go(100))
    with pytest.raises(shbjax.CheckpointError, match="already at step 100"):
        go(50, checkpoint=path)


def slow_loss(params, batch):
    jax.debug.callback(lambda: time.sleep(0.005))
    return loss(params, batch)


def test_a_run_survives_sigkill(tmp_path):
    path = tmp_path / "run.npz"
    code = """
        import sys, test_resume as t
        t.go(10**6, fun=t.slow_loss, checkpoint=sys.argv[1], checkpoint_every=0)
    """
    with start_python(code, path, cwd=HERE) as process:
        rows, deadline = 0, time.monotonic() + 120
        while rows < 2 and time.monotonic() < deadline and process.poll() is None:
            time.sleep(0.02)
            rows = int(files.read(path, "run")[1]["result.step"]) // 7 if path.exists() else 0
        process.kill()
    assert rows >= 2
    assert_equal(go(150, fun=slow_loss, checkpoint=path), go(150, fun=slow_loss))


class CtrlC:
    """Presses Ctrl-C at the given call from compiled code, and counts the calls."""

    def __init__(self, at):
        self.at, self.calls = at, 0

    def __call__(self, *_):
        self.calls += 1
        if self.calls == self.at:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.01)


def in_main_thread(name, tmp_path):
    """Signals reach only a main thread, which parallel test runners may not give a test."""
    code = f"import sys, pathlib, test_resume; test_resume.{name}(pathlib.Path(sys.argv[1]))"
    return finish(start_python(code, tmp_path, cwd=HERE))


def interrupt_a_run_and_a_sweep(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    press = CtrlC(10)

    def fun(params, batch):
        jax.debug.callback(press)
        return loss(params, batch)

    with pytest.raises(KeyboardInterrupt) as caught:
        go(60, fun=fun, checkpoint=folder / "run.npz")
    part = caught.value.result
    assert 5 <= part.step < 60
    finished = go(60, fun=fun, checkpoint=folder / "run.npz")
    assert press.calls == 120  # no step was repeated
    assert_equal(finished, go(60, fun=fun))
    assert_equal(finished, go(60 - int(part.step), part, fun=fun))

    press = CtrlC(3)

    def fn(key):
        jax.debug.callback(press, key)
        return jax.random.normal(key)

    with pytest.raises(KeyboardInterrupt, match="of 10 runs"):
        shbjax.sweep(fn, range(10), checkpoint=folder / "sweep.npz")
    finished = shbjax.sweep(fn, range(10), checkpoint=folder / "sweep.npz")
    assert press.calls == 10
    np.testing.assert_allclose(finished, shbjax.sweep(fn, range(10)), rtol=1e-6)
    print("checked")


def test_ctrl_c_loses_no_work(tmp_path):
    assert "checked" in in_main_thread("interrupt_a_run_and_a_sweep", tmp_path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "run.npz"
    go(10, checkpoint=path)
    return path.read_bytes()


def assert_refused(path, content, message, call):
    path.write_bytes(content)
    with pytest.raises(shbjax.CheckpointError, match=message):
        call(checkpoint=path)
    assert path.read_bytes() == content


def test_a_damaged_checkpoint_is_refused_and_kept(tmp_path, saved):
    flipped = bytearray(saved)
    flipped[300] ^= 1
    for content in b"", saved[:100], saved[:-5], bytes(flipped), b"my notes":
        assert_refused(tmp_path / "f", content, "truncated, damaged", lambda **k: go(20, **k))


@pytest.mark.parametrize(
    "change",
    [
        {"key": 1},
        {"params": START | {"w": np.ones(5, np.float32)}},
        {"params": START | {"w": np.zeros(6, np.float32)}},
        {"fun": lambda params, batch: bowl(params) * (1 + 0.11 * batch)},
        {"estimator": shbjax.SPSA(0.2)},
        {"record_every": 3},
    ],
    ids=["key", "start", "shape", "objective", "radius", "record"],
)
def test_another_problems_checkpoint_is_refused_and_kept(tmp_path, saved, change):
    assert_refused(tmp_path / "f", saved, "another problem", lambda **k: go(20, **change, **k))


def test_sweeps_refuse_other_checkpoints(tmp_path, saved):
    def sweep(data=np.ones(3), grid=(1.0,), **options):  # noqa: B008
        return shbjax.sweep(lambda key, a: a * data, range(2), grid={"a": grid}, **options)

    path = tmp_path / "f"
    sweep(checkpoint=path)
    own = path.read_bytes()
    assert_refused(path, own, "another problem", lambda **k: sweep(grid=(2.0,), **k))
    assert_refused(path, own, "another problem", lambda **k: sweep(np.arange(3.0), **k))
    assert_refused(path, saved, "written by run", sweep)


def test_a_newer_format_is_refused(tmp_path):
    files.write(path := tmp_path / "f", {"kind": "run", "format_version": 3}, {})
    assert_refused(path, path.read_bytes(), "Upgrade shbjax", lambda **k: go(1, **k))


def test_a_checkpoint_of_format_1_opens(tmp_path):
    (path := tmp_path / "f").write_bytes((HERE / "data" / "run-format-1.npz").read_bytes())
    with pytest.warns(UserWarning, match="across versions"):
        result = go(14, checkpoint=path)
    assert result.history["probe_mean"].tolist() == [7.0, 5.0]  # the file's marker values
    assert result.step == 14


def test_a_failed_write_keeps_the_old_file(tmp_path, saved, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    (path := tmp_path / "f").write_bytes(saved)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        go(20, checkpoint=path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [saved]


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_states_round_trip_through_flax_and_orbax(tmp_path):
    part, blank = go(40), go(0)
    data = flax.serialization.to_bytes(part)
    assert_equal(go(60, flax.serialization.from_bytes(blank, data)), go(100))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", part.opt_state)
        checkpointer.wait_until_finished()
        assert_equal(checkpointer.restore(tmp_path / "state", blank.opt_state), part.opt_state)
