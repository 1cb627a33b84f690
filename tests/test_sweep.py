import chex
import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import optax
import pytest
from support import bowl

import shbjax
from shbjax._sweep.job import SweepJob

KEYS = jax.random.split(jax.random.key(0), 7)


def experiment(key, rate=0.01, momentum=0.5, radius=0.1, share=0.5, snr_db=10.0):
    optimizer = optax.chain(
        shbjax.gradient_noise(key=key, snr_db=snr_db),
        shbjax.block_update(shbjax.Bernoulli(share), key=key),
        shbjax.heavy_ball(rate, momentum),
    )
    start = jax.random.normal(key, (6,))
    return shbjax.run(bowl, optimizer, start, num_steps=30, key=key, estimator=shbjax.SPSA(radius))


def pick(results, *index):
    return jax.tree.map(lambda x: x[index], results)


def assert_same(found, expected):
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-3, atol=1e-4)


@pytest.mark.four_devices
def test_a_seed_is_the_same_on_every_route():
    mesh = jax.sharding.Mesh(jax.devices(), "seeds")
    sharded = jax.device_put(KEYS[:4], jax.NamedSharding(mesh, jax.P("seeds")))
    vmapped = jax.jit(jax.vmap(experiment))(KEYS)
    assert_same(experiment(KEYS[3]), pick(vmapped, 3))
    assert_same(shbjax.sweep(experiment, KEYS), vmapped)
    assert_same(shbjax.sweep(experiment, KEYS, devices=1, batch_size=3), vmapped)
    assert_same(jax.jit(jax.vmap(experiment))(sharded), pick(vmapped, slice(4)))
    nested = jax.pmap(jax.vmap(experiment))(KEYS[:6].reshape(3, 2))
    assert_same(pick(nested, 1, 1), pick(vmapped, 3))


@pytest.mark.four_devices
def test_the_draws_are_identical_on_every_route():
    def draws(key):
        x = jnp.ones((3, 50))
        links = (
            shbjax.block_update(shbjax.Bernoulli(0.25), key=key),
            shbjax.estimate_gradient(shbjax.SPSA(1.0), key=key, value_fn=lambda p: p[0, 0]),
        )
        return [link.update(x, link.init(x), x)[0] for link in links]

    alone = jax.tree.map(lambda *x: np.stack(x), *map(draws, KEYS[:4]))
    for route in jax.vmap(draws), jax.pmap(draws), lambda keys: shbjax.sweep(draws, keys):
        np.testing.assert_array_equal(route(KEYS[:4]), alone)


@pytest.mark.filterwarnings("ignore::shbjax.FailedRunWarning")  # at the high rates
def test_every_setting_can_be_a_grid_axis():  # optax 577, 932
    grid = {
        "snr_db": [0, 30],
        "rate": [0.003, 0.01, 0.02],
        "momentum": [0.0, 0.6],
        "radius": [0.1, 1.0],
        "share": [0.05, 1.0],
    }
    results = shbjax.sweep(experiment, KEYS[:2], grid=grid)
    assert results.params.shape == (2, 3, 2, 2, 2, 2, 6)
    for index in (1, 0, 1, 0, 0), (0, 2, 1, 1, 1):
        point = {name: grid[name][i] for name, i in zip(grid, index, strict=True)}
        assert_same(pick(results, *index, 1), experiment(KEYS[1], **point))


def test_one_trace_a_call_and_one_compilation(compilations):
    chex.clear_trace_counter()
    fn = chex.assert_max_traces(lambda key, a: a * jax.random.normal(key), n=2)
    keys = np.asarray(jax.random.key_data(KEYS))
    compilations.clear()
    first = shbjax.sweep(fn, keys, grid={"a": [1.0, 2.0]}, batch_size=4)
    second = shbjax.sweep(fn, keys, grid={"a": [3.0, 6.0]}, batch_size=4)
    assert len(compilations) == 1
    np.testing.assert_allclose(second, 3 * first, rtol=1e-6)


@pytest.mark.four_devices
def test_all_local_devices_work_by_default():
    calls = []
    shbjax.sweep(lambda key: jax.debug.callback(calls.append, key), range(5))
    jax.effects_barrier()
    assert len(calls) == 8  # five seeds, padded to two on each of four devices


def test_seeds_become_typed_keys_and_keys_come_back():
    keys = shbjax.sweep(lambda key: key, [5, 2, 9])
    np.testing.assert_array_equal(jax.random.key_data(keys[2]), jax.random.PRNGKey(9))


@pytest.mark.four_devices
def test_large_runs_are_batched_by_their_memory():
    def large(key):
        return jax.lax.fori_loop(0, 2, lambda _, x: x + 1, jax.random.normal(key, (10**7,)))[0]

    keys = jax.random.split(KEYS[0], 64)
    assert SweepJob(large, keys, {}, None, None, False).size == 4
    data = np.zeros(10**7, np.float32)  # which all runs share
    assert (
        SweepJob(lambda key: jax.lax.reduce_max(data, (0,)), keys, {}, None, None, False).size == 64
    )


@pytest.fixture(scope="module")
def mixed():
    grid = {"rate": [0.01, 1e3], "momentum": [0.0, 0.5, 1.5]}
    with pytest.warns(shbjax.FailedRunWarning, match="12 of 18 runs failed"):
        return shbjax.sweep(experiment, KEYS[:3], grid=grid), grid


def test_divergence_leaves_the_other_runs_alone(mixed):
    results, _ = mixed
    assert (results.diverged_at >= 0).mean(axis=-1).tolist() == [[0, 0, 1], [1, 1, 1]]
    assert np.isfinite(results.params).all()
    assert_same(pick(results, 0, 1, 2), experiment(KEYS[2]))
    assert "18 runs: 6 healthy" in repr(results)


def test_labels(mixed):
    dataset = shbjax.labelled(*mixed)
    assert dataset.probe_mean.dims == ("rate", "momentum", "seed", "step")
    found = dataset.probe_mean.sel(rate=0.01, momentum=0.5, seed=2, step=7)
    assert found == mixed[0].history["probe_mean"][0, 1, 2, 7]
    with pytest.raises(ValueError, match="Pass the grid"):
        shbjax.labelled(mixed[0])


def test_seeds_keep_their_names():
    results = shbjax.sweep(lambda key: {"seed word": jax.random.key_data(key)[1]}, [100, 200])
    table = shbjax.labelled(results).to_dataframe()
    assert table.index.tolist() == table["seed word"].tolist() == [100, 200]
    doubled = 2 * results["seed word"]
    assert shbjax.labelled(doubled, seeds=[100, 200]).value.sel(seed=200) == 400
    assert "seed" not in shbjax.labelled(doubled).coords
    with pytest.raises(ValueError, match="Pass the seeds"):
        shbjax.labelled(doubled, seeds=[1])


@pytest.mark.parametrize("value", [10**10, -(2**31) - 1, 1e40, 1e-50])
def test_a_grid_value_arrives_or_is_refused(value):
    def sweep():
        return shbjax.sweep(lambda key, a: a, [0], grid={"a": [1, value]})[1, 0]

    with pytest.raises(ValueError, match="grid.'a'. holds .*jax_enable_x64"):
        sweep()
    with jax.enable_x64(True):
        assert sweep() == value


def test_so_do_the_args_of_run():
    with pytest.raises(ValueError, match="args holds 10000000000"):
        shbjax.run(jnp.multiply, optax.sgd(1), 0.0, num_steps=1, key=0, args=(np.int64(10**10),))


def test_failures_rank_worst_among_scores():
    accuracies = np.array([0.7, 0.8, 0.9, np.nan, np.nan])
    found = shbjax.quantiles(accuracies, [0.1, 0.5, 0.875], axis=0, higher_is_better=True)
    assert found.tolist() == pytest.approx([-np.inf, 0.7, 0.85])
    ax = shbjax.plot.band(accuracies[:, None], ax=new_axes(), higher_is_better=True)
    assert ax.lines[0].get_ydata() == [0.7]


def test_plots_bridge_skipped_steps_and_end_at_a_blow_up():
    def one(key, rate):
        def fun(x, bad):
            return jnp.where(bad, jnp.nan, bowl(x))

        options = {"num_steps": 60, "key": key, "sample": lambda k: jax.random.uniform(k) < 0.1}
        return shbjax.run(fun, optax.sgd(rate), jnp.zeros(2), **options)

    good, bad = (jax.vmap(one, (0, None))(KEYS, rate) for rate in (0.01, 1.3))
    assert np.isnan(good.values[:, 3:]).any() and np.isfinite(bad.params).all()
    assert np.isfinite(shbjax.plot.band(good, ax=new_axes()).lines[0].get_ydata()[3:]).all()
    assert shbjax.plot.band(bad, ax=new_axes()).lines[0].get_ydata()[-1] == np.inf


def test_quantiles_are_numpys_until_they_meet_a_diverged_run():
    values = np.random.default_rng(0).standard_normal((3, 11))
    expected = np.quantile(values, [0.1, 0.55], axis=1)
    np.testing.assert_allclose(shbjax.quantiles(values, [0.1, 0.55], axis=1), expected)
    found = shbjax.quantiles([1, 2, 3, np.nan, np.nan], [0.5, 0.6], axis=0)
    assert found.tolist() == [3, np.inf]


def new_axes():
    return matplotlib.figure.Figure().subplots()


@pytest.mark.parametrize("plot", [shbjax.plot.band, shbjax.plot.paths])
def test_curves_show_divergence(plot):
    values = np.array([[4, 3, 2], [5, 9, np.nan], [6, 4, 1]])
    ax = new_axes()
    assert plot(values, ax=ax, steps=[0, 10, 20], label=r"$\oops$") is ax
    ax.figure.draw_without_rendering()
    assert "1/3 diverged" in ax.get_legend().get_texts()[0].get_text()
    assert [line.get_xydata().tolist() for line in ax.lines if line.get_marker() == "x"] == [
        [[10, 9]]
    ]
    if plot is shbjax.plot.band:
        assert ax.lines[0].get_ydata().tolist() == [5, 4, 2]


def test_plots_take_results(mixed):
    results, grid = mixed
    ax = shbjax.plot.heat_map(results, grid, ax=new_axes(), minimum=0)
    image = ax.images[0].get_array()
    assert image[0, 1] == pytest.approx(np.median(results.values[0, 1, :, -1]))
    assert (image.mask.sum(), len(ax.texts), ax.get_xlabel()) == (4, 4, "momentum")
    assert shbjax.plot.band(pick(results, 1, 0), ax=new_axes()).get_ylabel() == "mean of probes"
    with pytest.raises(ValueError, match="Choose one grid point"):
        shbjax.plot.band(results, ax=new_axes())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": KEYS[0]}, "one key for each seed"),
        ({"keys": jax.random.PRNGKey(0)}, "one key for each seed"),
        ({"keys": 5}, r"range\(n\)"),
        ({"grid": {"rate": []}}, "non-empty"),
        ({"grid": {"rate": ["fast"]}}, "Loop in Python"),
        ({"devices": 99}, "this host has"),
        ({"batch_size": 0}, "at least 1"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        shbjax.sweep(lambda key, **_: 0.0, **{"keys": KEYS} | options)
