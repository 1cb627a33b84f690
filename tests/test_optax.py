"""Every transformation, crossed with every property that optax users rely on."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import bowl, flat

import shbjax
from shbjax import SPSA, Bernoulli, reduce_on_stationarity

# Each takes one number, so that inject_hyperparams has something to inject.
FACTORIES = {
    "heavy_ball": lambda a: shbjax.heavy_ball(a, a),
    "nesterov": lambda a: shbjax.heavy_ball(a, a, nesterov=True),
    "bernoulli": lambda a: shbjax.block_update(Bernoulli(a), key=0),
    "coordinates": lambda a: shbjax.block_update(shbjax.MultiCoordinate(9), key=0),
    "noise": lambda a: shbjax.gradient_noise(key=0, snr_db=a),
    "estimate": lambda a: shbjax.estimate_gradient(SPSA(a), key=0, value_fn=bowl),
    "drift": lambda a: reduce_on_stationarity(a, a),
    "distance": lambda a: reduce_on_stationarity(a, test=shbjax.DistanceTest(threshold=a)),
    "inner_product": lambda a: reduce_on_stationarity(a, test=shbjax.InnerProductTest(2)),
    "watch": lambda a: shbjax.watch_stationarity(optax.sgd(a, a)),
}
PARAMS = {"w": np.linspace(0, 0.5, 8, dtype=np.float32).reshape(4, 2), "b": np.float32(0.25)}


@pytest.fixture(params=FACTORIES)
def name(request):
    return request.param


def make(name):
    return FACTORIES[name](0.5)


def outputs(link, params=PARAMS, scales=(1, -2, 3), **extra):
    """Stacked updates for gradients that are multiples of the parameters."""

    def step(state, scale):
        grads = jax.tree.map(lambda x: x * scale.astype(x.dtype), params)
        updates, state = link.update(grads, state, params, **extra)
        return state, updates

    params = jax.tree.map(jnp.asarray, params)
    return jax.lax.scan(step, link.init(params), jnp.array(scales, jnp.float32))[1]


PLAIN = {}


def plain(name):
    if name not in PLAIN:
        PLAIN[name] = outputs(make(name))
    return PLAIN[name]


def assert_close(found, expected):
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=1e-4, atol=1e-5)


def test_chain_with_unknown_arguments(name):
    chain = optax.chain(make(name), optax.scale(2))
    assert_close(outputs(chain, loss=1.0, unknown=None), jax.tree.map(lambda x: 2 * x, plain(name)))


def test_inject_hyperparams(name):
    injected = optax.inject_hyperparams(FACTORIES[name])(0.25)

    def init(params):  # a changed value must take effect from the very next step
        return optax.tree.set(injected.init(params), a=jnp.float32(0.5))

    assert_close(outputs(injected._replace(init=init)), plain(name))


def wrapped(name, wrap, **options):
    """The wrapper's outputs, or None where the estimator link must refuse."""
    if name != "estimate":
        return outputs(wrap(make(name)), **options)
    with pytest.raises(ValueError, match="cannot run inside.*value_and_grad"):
        outputs(wrap(make(name)), **options)
    return None


def test_multi_steps(name):
    found = wrapped(name, lambda link: optax.MultiSteps(link, 2), scales=(0, 2, -1, -3, 3, 3))
    if found:
        assert_close(jax.tree.map(lambda x: x[1::2], found), plain(name))


def test_apply_if_finite(name):
    found = wrapped(name, lambda link: optax.apply_if_finite(link, 5), scales=(1, np.nan, -2, 3))
    if found:
        assert_close(jax.tree.map(lambda x: np.delete(x, 1, axis=0), found), plain(name))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda link: optax.masked(link, {"in": True, "out": False}),
        lambda link: optax.partition({0: link, 1: optax.identity()}, {"in": 0, "out": 1}),
    ],
    ids=["masked", "partition"],
)
def test_part_of_a_tree(name, wrap):
    found = wrapped(name, wrap, params={"in": PARAMS, "out": np.ones(3, np.float32)})
    if found:
        assert_close(found["in"], plain(name))
        assert found["out"][:, 0].tolist() == [1, -2, 3]


def test_none_and_empty_leaves(name):
    found = outputs(make(name), PARAMS | {"x": None, "y": np.zeros((0, 3), np.float32)})
    assert (found.pop("x"), found.pop("y").shape) == (None, (3, 0, 3))
    assert_close(found, plain(name))
    assert outputs(make(name), {}) == {}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.float64], ids=["16", "32", "64"])
def test_types_are_stable(name, dtype, x64):  # optax 1440, 1210
    link, params = make(name), jax.tree.map(lambda x: jnp.asarray(x, dtype), PARAMS)
    state = link.init(params)
    with jax.numpy_dtype_promotion("standard" if name == "estimate" else "strict"):
        after = jax.eval_shape(link.update, params, state, params)

    def types(tree):
        return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)

    assert types(after) == types((params, state))


def test_one_trace_with_donation_and_kept_sharding(name):
    mesh = jax.sharding.Mesh(jax.devices(), "d")
    shardings = {"w": jax.NamedSharding(mesh, jax.P("d")), "b": jax.NamedSharding(mesh, jax.P())}
    link, params, traces = make(name), jax.device_put(PARAMS, shardings), []

    @jax.jit(donate_argnums=0)
    def step(state, params, scale):
        traces.append(1)
        return link.update(jax.tree.map(lambda x: scale * x, params), state, params)

    for _ in range(2):  # a second init shows that donation did not take the link's key
        state, seen = link.init(params), []
        placed = lambda x: x.sharding if x.committed else shardings["b"]  # noqa: E731
        state = jax.device_put(state, jax.tree.map(placed, state))
        for scale in 1.0, -2.0, 3.0:
            updates, state = step(state, params, scale)
            seen.append(updates)
    assert len(traces) == 1
    assert_close(jax.tree.map(lambda *rows: np.stack(rows), *seen), plain(name))
    for leaf in jax.tree.leaves((updates, state)):
        assert leaf.shape != (4, 2) or leaf.sharding.is_equivalent_to(shardings["w"], 2)


def test_eager_calls_agree_and_compile_only_once(name, compilations):
    link, params = make(name), jax.tree.map(jnp.asarray, PARAMS)
    state = link.init(params)
    for step, grads in enumerate([jax.tree.map(lambda x: s * x, params) for s in (1, -2, 3)]):  # noqa: B023
        compilations.clear()
        updates, state = link.update(grads, state, params)
        assert step == 0 or not compilations
        assert_close(updates, jax.tree.map(lambda x, i=step: np.asarray(x)[i], plain(name)))


def test_integer_leaves_are_refused(name):
    with pytest.raises(TypeError, match="floating-point"):
        outputs(make(name), {"n": np.arange(3)})


def test_the_estimator_link_must_come_first():
    late = optax.chain(optax.clip(1.0), make("estimate"))
    with pytest.raises(ValueError, match="first link"):
        outputs(late)
    with pytest.raises(ValueError, match="before watch_stationarity"):
        outputs(shbjax.watch_stationarity(make("estimate")))
    guarded = optax.chain(make("estimate"), optax.apply_if_finite(optax.sgd(1.0), 5))
    assert not flat(outputs(guarded, value_fn=lambda params: jnp.nan)).any()


def test_state_fields_have_distinct_names():
    chain = optax.chain(*map(make, ["estimate", "noise", "bernoulli", "drift"]), optax.adam(1))
    state = chain.init(PARAMS)
    for field in "count", "learning_rate", "momentum", "statistic", "num_cuts", "num_evaluations":
        assert optax.tree.get(state, field) is not None


@pytest.mark.parametrize("seed", range(8))
def test_random_trees_and_settings(seed, x64):
    """For a linear objective, SPSA's estimate is `(g . u) * u * weight`, whatever the layout."""
    rng = np.random.default_rng(seed)
    sizes, dtypes = [1, 2, 3, 31, 32, 33, 100], [np.float32, np.float64]
    shapes = [tuple(rng.choice(sizes, rng.integers(3))) for _ in range(rng.integers(1, 5))]
    params = [jnp.zeros(shape, dtypes[rng.integers(2)]) for shape in shapes]
    slopes = [rng.standard_normal(shape) for shape in shapes]
    rate, stencil = rng.uniform(0.3, 1), ["central", "forward"][rng.integers(2)]
    estimator = SPSA(
        0.5, blocks=Bernoulli(rate), stencil=stencil, order=2 * int(rng.integers(1, 3))
    )

    def fun(params):
        return sum(jnp.sum(x * slope) for x, slope in zip(params, slopes, strict=True))

    grad = jax.jit(shbjax.value_and_grad(fun, estimator))(params, key=seed)[1]
    chex.assert_trees_all_equal_shapes_and_dtypes(grad, params)
    found, truth = np.asarray(flat(grad)), np.asarray(flat(slopes))
    signs = np.sign(found)
    np.testing.assert_allclose(found, (truth @ signs) * signs / rate, rtol=1e-5)
    assert abs(np.mean(signs != 0) - rate) < 2.5 / np.sqrt(len(signs))
