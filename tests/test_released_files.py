"""What users stored with each release opens whole."""

import shutil
from pathlib import Path

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import released

import shbjax
from shbjax import Status

DATA = Path(__file__).parent / "data"
pytestmark = pytest.mark.filterwarnings("ignore:.*compared across versions")


@pytest.fixture(params=sorted(path.name for path in DATA.glob("0.*")))
def folder(request, tmp_path):
    return Path(shutil.copytree(DATA / request.param, tmp_path / "stored"))


def numbers_in(path):
    """The bytes of each array in the file, read without shbjax."""
    with np.load(path) as file:
        return {file[name].tobytes() for name in file}


def assert_all_from(path, result):
    stored = numbers_in(path)
    if isinstance(result, shbjax.Result):
        result = result.params, result.opt_state, result.values, result.num_evaluations
    assert all(np.asarray(leaf).tobytes() in stored for leaf in jax.tree.leaves(result))


@pytest.mark.parametrize("name", ["noisy", "exact", "swept"])
def test_a_finished_job_returns_what_is_stored(folder, name):
    before = (path := folder / f"{name}.npz").read_bytes()
    assert_all_from(path, released.JOBS[name](checkpoint=path))
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", released.OPTIMIZERS)
def test_every_optimizer_continues(folder, name):
    path = folder / f"{name}.npz"
    assert_all_from(path, stored := released.trained(name, checkpoint=path))
    extended = released.trained(name, 60, checkpoint=path)
    chex.assert_trees_all_equal(extended.params, released.trained(name, 28, stored).params)
    np.testing.assert_allclose(
        extended.params["w"], released.trained(name, 60).params["w"], atol=0.02
    )
    assert_all_from(path, released.trained(name, 60, checkpoint=path))


@pytest.mark.parametrize("target", [5.0, 1.01, -1.0], ids=["far", "near", "mirrored"])
@pytest.mark.parametrize("name", ["exact", "swept", "searched"])
def test_another_objective_is_refused(folder, name, target):
    before = (path := folder / f"{name}.npz").read_bytes()
    with pytest.raises(shbjax.CheckpointError, match="another problem"):
        released.JOBS[name](target=target, checkpoint=path)
    assert path.read_bytes() == before


def test_other_settings_and_noisy_objectives_are_refused(folder):
    for name, change in (
        ("exact", {"rate": 0.02}),
        ("noisy", {"target": 5.0}),
        ("noisy", {"key": 1}),
    ):
        with pytest.raises(shbjax.CheckpointError, match="another problem"):
            released.JOBS[name](checkpoint=folder / f"{name}.npz", **change)


def test_another_rate_for_a_noisy_run_of_0_2(tmp_path):
    path = shutil.copy(DATA / "0.2.0" / "noisy.npz", tmp_path)
    options = {"sample": jax.random.normal, "estimator": shbjax.SPSA(0.1), "checkpoint": path}

    def fun(x, batch):
        return released.bowl(x) + 0.1 * batch

    with pytest.raises(shbjax.CheckpointError, match="other values"):
        shbjax.run(fun, shbjax.heavy_ball(0.02, 0.5), jnp.zeros(5), num_steps=30, key=0, **options)


def test_a_stored_run_gets_todays_verdict(folder):
    with pytest.warns(shbjax.FailedRunWarning):
        result = released.blown_up(checkpoint=folder / "blown_up.npz")
    assert result.status == Status.DIVERGED


def test_a_search_and_eight_bit_floats(folder):
    result = released.searched(checkpoint=folder / "searched.npz")
    assert result.nfev == 100 and np.allclose(result.x, released.searched().x)
    found = released.eight_bits(checkpoint=folder / "eight_bits.npz")
    assert found.dtype == jnp.float8_e5m2 and found.tobytes() == released.eight_bits().tobytes()


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_states_saved_with_flax_and_orbax(folder):
    blank = {name: make().init(released.START) for name, make in released.OPTIMIZERS.items()}
    by_flax = flax.serialization.from_bytes(blank, (folder / "states.msgpack").read_bytes())
    with ocp.StandardCheckpointer() as checkpointer:
        by_orbax = checkpointer.restore(folder / "states", jax.device_get(blank))
    chex.assert_trees_all_equal(by_flax, jax.device_get(by_orbax))
    for name, state in by_flax.items():
        stored = released.trained(name, checkpoint=folder / f"{name}.npz")
        chex.assert_trees_all_equal(state, jax.device_get(stored.opt_state))


def test_a_whole_result_saved_with_flax(folder):
    """The changelog's upgrade step."""
    blank, data = released.trained("heavy_ball", 0), (folder / "result.msgpack").read_bytes()
    fields = dict(zip(blank._fields[:9], blank, strict=False))
    result = shbjax.Result(**flax.serialization.from_bytes(fields, data))
    assert result.message == "Completed 32 steps."
    found, whole = released.trained("heavy_ball", 28, result), released.trained("heavy_ball", 60)
    assert (found.status, found.num_skipped) == (Status.HEALTHY, 0)
    np.testing.assert_allclose(found.values, whole.values, atol=0.02)
