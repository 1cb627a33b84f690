"""`batches`: each row once an epoch, in an order that only the key decides."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import shbjax
from shbjax import batches, run


def rows_seen(size, batch_size, steps, key=0, first=0):
    data = batches(jnp.arange(size), batch_size)
    draw = jax.jit(jax.vmap(lambda step: data.batch(key, step)))
    return np.asarray(draw(first + jnp.arange(steps))).ravel()


def echo(x, batch):
    return jnp.sum((x - batch["x"].mean()) ** 2), {"rows": batch["row"]}


def go(data, start=0.0, **options):
    return run(echo, optax.sgd(0.1), start, data=data, has_aux=True, **{"key": 0} | options)


def table(size=10):
    return {"row": np.arange(size), "x": np.linspace(0, 1, size)}


@pytest.mark.parametrize("size, batch_size", [(1, 1), (2, 2), (10, 4), (97, 96), (1000, 7)])
def test_each_epoch_is_a_permutation(size, batch_size):
    epochs = rows_seen(size, batch_size, -(-5 * size // batch_size))[: 5 * size].reshape(5, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 10 or len({tuple(epoch) for epoch in epochs}) == 5


def test_late_steps_do_not_overflow():
    size, batch_size = 100_003, 50_001
    first = 2**31 - 10
    skip = -first * batch_size % size
    assert len(set(rows_seen(size, batch_size, 5, first=first)[skip : skip + size])) == size


def test_orders_are_uniform():
    orders = rows_seen(4, 4, 24_000).reshape(-1, 4) @ 4 ** np.arange(4)
    counts = np.unique(orders, return_counts=True)[1]
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 1e-3
    one, two = rows_seen(20_000, 100, 400).reshape(2, -1)
    pairs = (one, np.arange(20_000)), (one, two), (one[1:], one[:-1])
    for a, b in (*pairs, (one, rows_seen(20_000, 100, 200, key=1))):
        assert stats.chisquare(np.histogram2d(a, b, 10)[0].ravel(), ddof=18).pvalue > 1e-3


def test_run_takes_those_batches_under_every_interface(tmp_path):
    data = batches(table(), 4)
    whole = go(data, num_steps=data.steps(epochs=4))
    assert np.array_equal(whole.history["rows"].ravel(), rows_seen(10, 4, 10))
    x = 0.0
    for rows in whole.history["rows"]:
        x -= 0.2 * (x - table()["x"][rows].mean())
    assert np.isclose(whole.params, x)

    go(data, num_steps=3, checkpoint=tmp_path / "run.npz")
    resumed = go(data, num_steps=10, checkpoint=tmp_path / "run.npz")
    for same in resumed, go(data, go(data, num_steps=3), num_steps=7):
        assert same.params == whole.params
        assert np.array_equal(same.history["rows"], whole.history["rows"])
    jitted = jax.jit(lambda data: go(data, num_steps=10))(data)
    assert np.array_equal(jitted.history["rows"], whole.history["rows"])
    swept = shbjax.sweep(lambda key: go(data, num_steps=10, key=key), range(2)).history["rows"]
    assert np.array_equal(swept[0], whole.history["rows"]) and (swept[0] != swept[1]).any()
    with pytest.raises(shbjax.CheckpointError, match="differs in its data"):
        go(batches(table() | {"x": np.ones(10)}, 4), num_steps=10, checkpoint=tmp_path / "run.npz")


def test_changed_data_is_seen_without_compiling(compilations):
    data = batches(arrays := table(), 4)
    go(data, num_steps=50)
    compilations.clear()
    arrays["x"][:] = 7
    assert np.isclose(go(data, num_steps=50).params, 7, atol=1e-3) and not compilations


@pytest.mark.four_devices
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_rows(kind, drive):
    where = jax.NamedSharding(jax.make_mesh((4,), ("d",), (kind,)), jax.P("d"))
    data = batches(jax.device_put(table(16), where), 8)
    with jax.set_mesh(where.mesh) if drive is jax.jit else contextlib.nullcontext():
        found = drive(lambda data: go(data, num_steps=5))(data)
        assert jax.jit(lambda data: data.batch(0))(data)["x"].sharding.is_equivalent_to(where, 1)
    assert np.array_equal(np.ravel(found.history["rows"]), rows_seen(16, 8, 5))


@pytest.mark.four_devices
def test_each_device_shuffles_its_own_share():
    shares = jax.tree.map(lambda x: x.reshape(4, 8), table(32))
    train = jax.pmap(lambda share: go(batches(share, 4), num_steps=2, data_axis="d"), "d")
    result = train(shares)
    rows = np.asarray(result.history["rows"]).reshape(4, 8)
    assert np.array_equal(np.sort(rows), shares["row"]) and len(set(map(tuple, rows % 8))) == 4
    assert len(set(np.asarray(result.params))) == 1


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: batches((np.ones(3), np.ones(4)), 2), r"lengths are \[3, 4\]"),
        (lambda: batches(np.ones(3), 4), "smaller batch"),
        (lambda: batches([1.0, 2.0], 1), "one number"),
        (lambda: batches({"name": np.array(["a", "b"])}, 1), "name.*not numbers"),
        (lambda: go(batches(table() | {"row": np.full(10, 2**40)}, 2), num_steps=1), "not fit"),
        (lambda: go(batches(table(), 2)), "num_steps and budget"),
        (lambda: go(batches(table(), 2), num_steps=1, sample=jax.random.normal), "one of them"),
        (lambda: go(table(), num_steps=1), "shbjax.batches"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
