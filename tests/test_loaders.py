"""Python iterables as `data`: no batch is dropped or repeated, whatever ends a call."""

import itertools
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import shbjax


def echo(x, batch):
    return jnp.mean((x - batch) ** 2), {"first": batch[0], "size": len(batch)}


def go(data, start=0.0, **options):
    return shbjax.run(echo, optax.sgd(0.01), start, key=0, data=data, has_aux=True, **options)


def numbered(count=None, first=0):
    """It refills one buffer, as some loaders do."""
    buffer = np.zeros(3)
    for number in itertools.count(first) if count is None else range(first, count):
        buffer[:] = number
        yield buffer


def assert_took(result, count):
    x = 0.0
    for number in range(count):
        x -= 0.02 * (x - number)
    assert result.history["first"].tolist() == list(range(count)) and result.step == count
    assert np.isclose(result.params, x, rtol=1e-4)


def test_a_generator_goes_on_where_it_stopped():
    data = numbered()
    assert_took(result := go(data, go(data, num_steps=700), budget=5), 705)
    assert next(data)[0] == 705 and result.unused_batches is None


def test_with_no_length_a_run_ends_with_its_data():
    result = go(numbered(300), record_final=True)
    assert result.status == shbjax.Status.HEALTHY and result.history["step"][-1] == 300
    assert np.isclose(result.values[-1], (result.params - 299) ** 2)


def test_running_out_is_an_error_that_keeps_the_work():
    with pytest.raises(ValueError, match="ran out") as caught:
        go(numbered(30), num_steps=31)
    assert_took(caught.value.result, 30)
    assert_took(go(numbered(first=30), caught.value.result, num_steps=4), 34)


def test_ragged_batches_and_epochs():
    loader = np.split(np.arange(11.0), [4, 8])
    result = go(loader, go(itertools.chain.from_iterable(itertools.repeat(loader, 2))))
    x = 0.0
    for batch in loader * 3:
        x -= 0.02 * (x - batch.mean())
    assert result.history["size"].tolist() == [4, 4, 3] * 3 and np.isclose(result.params, x)
    assert go(loader, go(loader, num_steps=3), num_steps=3).step == 6
    with pytest.raises(ValueError, match="stopped partway"):
        go(loader, go(loader, num_steps=2), num_steps=1)


def test_batches_fetched_ahead_are_few_and_not_lost():
    data = numbered()
    stopped = go(data, stop=lambda x, _: x > 5)
    assert stopped.status == shbjax.Status.STOPPED and 0 < len(stopped.unused_batches) < 768
    assert_took(go(data, go(data, stopped, num_steps=1), num_steps=999), int(stopped.step) + 1000)


def test_large_batches_are_held_a_few_at_a_time():
    fetched, ahead = [], []

    def loader():
        for number in range(12):
            fetched.append(number)
            yield np.full(2**22, number, np.float32)

    def fun(x, batch):
        jax.debug.callback(lambda number: ahead.append(len(fetched) - number), batch[0])
        return x * batch[0]

    shbjax.run(fun, optax.sgd(0.1), 0.0, key=0, data=loader())
    assert len(ahead) == 12 and max(ahead) <= 3


@pytest.mark.parametrize("trouble", ["error", "interrupt"])
def test_trouble_in_the_loader_keeps_every_batch(trouble, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def loader():
        yield from numbered(40)
        if trouble == "error":
            raise OSError("the disk is gone")
        os.kill(os.getpid(), signal.SIGINT)
        yield from numbered(first=40)

    with pytest.raises((OSError, shbjax.Interrupted)) as caught:
        go(data := loader(), num_steps=5000)
    result, rest = caught.value.result, numbered(first=40) if trouble == "error" else data
    assert result.step == 40 if trouble == "error" else result.step < 1000
    assert_took(go(rest, result, num_steps=1000 - int(result.step)), 1000)


def test_a_bad_batch_is_skipped():
    result = go(np.full(3, np.nan if number == 5 else number) for number in range(20))
    clean = go(np.full(3, float(number)) for number in range(20) if number != 5)
    assert result.num_skipped == 1 and np.isclose(result.params, clean.params)


def test_a_checkpoint_finds_its_place_in_a_new_loader(tmp_path):
    path = tmp_path / "run.npz"
    go(numbered(), num_steps=300, checkpoint=path)
    before = path.read_bytes()
    for other in numbered(first=1), numbered(200), (x + (x == 150) for x in numbered()):
        with pytest.raises(shbjax.CheckpointError, match="other batches") as caught:
            go(other, num_steps=400, checkpoint=path)
        assert_took(caught.value.result, 300)
    assert path.read_bytes() == before
    for steps in 400, 700, 700:
        assert_took(resumed := go(numbered(), num_steps=steps, checkpoint=path), steps)
    assert resumed.params == go(numbered(), num_steps=700).params


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: jax.jit(lambda: go(numbered(), num_steps=1))(), "shbjax.batches"),
        (lambda: go(numbered, num_steps=1), "call it"),
        (lambda: go([]), "no batches"),
        (lambda: go([["text"]]), "not numbers"),
        (lambda: go([np.array([2**40])]), "does not fit"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
