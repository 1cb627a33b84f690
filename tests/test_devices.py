"""One problem over four simulated devices, and over two processes."""

import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_mean, bowl, finish, start_python

import shbjax
from shbjax import SPSA, Bernoulli, heavy_ball, problems

pytestmark = pytest.mark.four_devices
MESH = jax.sharding.Mesh(jax.devices(), "blocks")
BY_BLOCK = jax.NamedSharding(MESH, jax.P("blocks"))


def collectives(text):
    """The element counts of what a compiled program exchanges."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute"
    found = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", text)
    return [size for shapes in found for size in sizes(shapes)]


def sizes(text, dtype=r"\w+"):
    shapes = re.findall(dtype + r"\[([\d,]*)\]", text)
    return [int(np.prod([int(n) for n in shape.split(",") if n])) for shape in shapes]


@pytest.mark.parametrize(
    ("estimator", "blocks"),
    [
        (SPSA(0.1), Bernoulli(0.2)),
        (SPSA(0.1, directions="gaussian", num_probes=2), shbjax.MultiCoordinate(9)),
        (shbjax.FiniteDifference(0.1, blocks=shbjax.ContiguousBlock(3)), Bernoulli(1.0)),
        (None, Bernoulli(0.2)),
    ],
    ids=["signs", "gaussians", "differences", "autodiff"],
)
def test_a_sharded_run_matches_one_device_and_gathers_nothing(x64, estimator, blocks):
    problem = problems.hilbert_logsumexp(8, 4096)
    optimizer = optax.chain(
        shbjax.gradient_noise(key=0, snr_db=20),
        shbjax.block_update(blocks, key=0),
        heavy_ball(1e-5),
    )

    def go(x):
        return shbjax.run(problem.fun, optimizer, x, num_steps=5, key=0, estimator=estimator)

    start = problem.init(0)
    sharded = jax.device_put(start, BY_BLOCK)
    compiled = jax.jit(go).lower(sharded).compile()
    expected = go(start)
    for result in compiled(sharded), go(sharded):
        np.testing.assert_allclose(result.params - start, expected.params - start, atol=1e-11)
        assert result.params.sharding.is_equivalent_to(BY_BLOCK, 2)
    text = compiled.as_text()
    assert 0 < max(collectives(text)) < 10
    assert max(sizes(text, "(?:u32|pred)")) <= start.size // 4  # nobody draws for the others
    assert start.size // 32 not in sizes(text, "u32")  # not even the packed bits


def test_many_leaves_shard_without_a_gather():
    g = shbjax.value_and_grad(bowl, SPSA(0.5, blocks=Bernoulli(0.3)))
    layers = jax.device_put([jnp.zeros((8, 64))] * 9, BY_BLOCK)
    step = jax.jit(lambda x: optax.tree.sub(x, g(x, key=0)[1]), out_shardings=BY_BLOCK)
    assert max(collectives(step.lower(layers).compile().as_text())) < 10


@pytest.mark.parametrize("shape", [(40_000,), (10_000, 4), (8, 50, 100)])
def test_other_shapes_shard_without_a_gather(shape):
    g = shbjax.value_and_grad(bowl, SPSA(0.5, blocks=Bernoulli(0.3)))
    x = jax.device_put(jnp.zeros(shape), BY_BLOCK)
    compiled = jax.jit(lambda x: x - g(x, key=0)[1], out_shardings=BY_BLOCK).lower(x).compile()
    assert max(collectives(compiled.as_text())) < 10
    np.testing.assert_allclose(compiled(x), -g(jnp.zeros(shape), key=0)[1], rtol=1e-3)


def test_a_sharded_run_compiles_once(compilations):
    optimizer, x = heavy_ball(1e-5), jax.device_put(jnp.zeros((4, 64)), BY_BLOCK)
    shbjax.run(bowl, optimizer, x, num_steps=1, key=0, estimator=SPSA(0.1))
    compilations.clear()
    shbjax.run(bowl, optimizer, x, num_steps=100, key=0, estimator=SPSA(0.1))
    assert not compilations


def test_a_run_stays_on_its_parameters_device():
    x, key = map(jax.device_put, (jnp.zeros(3), jax.random.key(0)), jax.devices()[1:3], strict=True)
    result = shbjax.run(bowl, heavy_ball(0.1), x, num_steps=3, key=key, estimator=SPSA(0.1))
    assert result.params.devices() == x.devices()


def test_a_mesh_with_explicit_axes():
    problem, optimizer = problems.hilbert_logsumexp(4, 64), heavy_ball(1e-3)
    optimizer = optax.chain(shbjax.block_update(Bernoulli(0.5), key=0), optimizer)
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("blocks",)), jax.P("blocks"))
    found, expected = (
        shbjax.run(problem.fun, optimizer, x, num_steps=5, key=0, estimator=SPSA(0.1)).params
        for x in (jax.device_put(problem.init(0), sharding), problem.init(0))
    )
    assert found.sharding.is_equivalent_to(sharding, 2)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.raises(ValueError, match="jax.sharding.Mesh"):
        jax.jit(lambda x: shbjax.run(problem.fun, optimizer, x, num_steps=5, key=0))(found)


@pytest.mark.parametrize("estimator", [SPSA(0.1), None])
def test_data_parallel_matches_one_device(x64, estimator):
    rows = jax.random.normal(jax.random.key(0), (32, 50))

    def loss(w, rows):
        return jnp.mean((rows @ w - 1) ** 2)

    def go(rows, key, axis):
        options = {"estimator": estimator, "args": (rows,), "data_axis": axis}
        return shbjax.run(loss, heavy_ball(1e-3), jnp.zeros(50), num_steps=20, key=key, **options)

    # Different keys on the devices do no harm: all follow the first one's directions.
    inputs = rows.reshape(4, 8, 50), jnp.arange(4)
    parallel = jax.pmap(lambda rows, key: go(rows, key, "data"), "data")
    np.testing.assert_allclose(parallel(*inputs).params, [go(rows, 0, None).params] * 4, atol=1e-12)
    exchanged = max(collectives(parallel.lower(*inputs).compile().as_text()))
    assert exchanged <= 2 if estimator else exchanged == 50


def test_data_parallel_devices_draw_their_own_batches():
    def go(_):
        options = {"sample": jax.random.normal, "data_axis": "data"}
        return shbjax.run(
            lambda x, b: b + 0 * x, heavy_ball(0.1), 0.0, num_steps=2000, key=0, **options
        )

    assert_mean(np.asarray(jax.pmap(go, "data")(jnp.arange(4)).values)[0] ** 2, 1 / 4)


@pytest.mark.parametrize("make", [problems.hilbert_logsumexp, problems.hilbert_sine])
def test_split_blocks_match_one_device(x64, make):
    whole, split = make(8, 10), make(8, 10, axis_name="blocks")
    start = whole.init(0)
    parts = start.reshape(4, 2, 10)

    def go(problem, x, axis):
        return shbjax.run(problem.fun, heavy_ball(1e-4), x, num_steps=10, key=0, block_axis=axis)

    found, expected = (
        jax.pmap(lambda x: go(split, x, "blocks"), "blocks")(parts),
        go(whole, start, None),
    )
    np.testing.assert_allclose(np.reshape(found.params, (8, 10)), expected.params, atol=1e-12)
    np.testing.assert_allclose(found.values, [expected.values] * 4)
    gradient = jax.grad(whole.fun)(start)
    naive = jax.pmap(jax.grad(split.fun), "blocks")(parts)
    np.testing.assert_allclose(np.reshape(naive, (8, 10)), 4 * gradient)  # the documented trap

    g = shbjax.value_and_grad(split.fun, SPSA(1e-6), block_axis="blocks")
    many = jax.pmap(
        lambda x: jax.vmap(lambda t: g(x, key=0, step=t)[1])(jnp.arange(8000)), "blocks"
    )
    samples = np.moveaxis(np.asarray(many(parts)), 0, 1).reshape(8000, 80)
    assert_mean(samples, gradient.ravel())  # so the devices' directions are independent
    signs = np.sign(samples[0])
    np.testing.assert_allclose(samples[0], signs @ gradient.ravel() * signs, rtol=1e-5)


def test_split_blocks_share_one_signal_to_noise_ratio():
    link = shbjax.gradient_noise(key=0, snr_db=0.0)
    grads = jnp.zeros((4, 20_000)).at[0].set(2.0)
    noisy = jax.pmap(lambda g: link.update(g, link.init(g), block_axis="b")[0], "b")(grads)
    noise = np.asarray(noisy) - np.asarray(grads)
    np.testing.assert_allclose(np.cov(noise), np.eye(4), atol=0.04)


@pytest.mark.parametrize("axis", ["blocks", None])
def test_one_device_diverging_does_not_hang_the_rest(axis):
    def go(x, rate):
        fun = lambda x: jax.lax.psum(x, "blocks")  # noqa: E731
        return shbjax.run(fun, optax.sgd(rate), x, num_steps=5, key=0, block_axis=axis)

    result = jax.pmap(go, "blocks")(jnp.zeros(4), jnp.array([1, 1, jnp.inf, 1]))
    assert result.diverged_at.tolist() == ([0] * 4 if axis else [-1, -1, 0, -1])


HOST = """
    import sys, jax, numpy as np, shbjax
    rank, port, folder = int(sys.argv[1]), sys.argv[2], sys.argv[3]
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

    problem, optimizer = shbjax.problems.hilbert_logsumexp(4, 64), shbjax.heavy_ball(1e-3)
    def go(x, key=0, steps=40, **options):
        return shbjax.run(problem.fun, optimizer, x, num_steps=steps, key=key,
                          estimator=shbjax.SPSA(0.1), **options)

    start = np.asarray(problem.init(0))
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "blocks"), jax.P("blocks"))
    spread = jax.make_array_from_callback(start.shape, sharding, lambda index: start[index])
    go(spread, steps=15, checkpoint=f"{folder}/run.npz")
    found, alone = go(spread, checkpoint=f"{folder}/run.npz"), go(start)
    for shard in found.params.addressable_shards:
        np.testing.assert_allclose(shard.data, alone.params[shard.index], atol=1e-4)
    np.testing.assert_allclose(found.values, alone.values, rtol=1e-4)

    swept = shbjax.sweep(lambda key: go(start, key).params, range(5), devices=jax.devices())
    np.testing.assert_allclose(swept[4], go(start, 4).params, atol=1e-4)
    print("devices", jax.device_count())
"""


def test_two_hosts(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with start_python(HOST, 0, port, tmp_path) as a, start_python(HOST, 1, port, tmp_path) as b:
        try:
            assert "devices 4" in finish(a)
            assert "devices 4" in finish(b)
        finally:
            b.kill()
