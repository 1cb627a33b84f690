"""`run` and our links keep optax's contract with the optimizers and wrappers around them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import pytest
from optax import contrib
from support import Counter, assert_mean, bowl

import shbjax
from shbjax import SPSA, Bernoulli, heavy_ball, reduce_on_stationarity, run

ZEROS = np.zeros(20, np.float32)


def with_spsa(form, optimizer, radius=0.1):
    if form == "link":
        return {"optimizer": optax.chain(shbjax.estimate_gradient(SPSA(radius), key=0), optimizer)}
    return {"optimizer": optimizer, "estimator": SPSA(radius)}


@pytest.mark.parametrize("form", ["estimator", "link"])
def test_a_line_search_gets_the_objective(form):
    search = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(15))
    fun = Counter(bowl)
    result = run(fun, params=ZEROS, num_steps=500, key=0, **with_spsa(form, search))
    assert bowl(result.params) < 0.02 and result.num_evaluations == fun.calls


@pytest.mark.parametrize("form", ["estimator", "link"])
def test_whoever_reads_the_value_gets_the_true_one_at_one_evaluation(form):
    def update(updates, state, params, *, value, **_):
        return 0 * updates, value

    reader = optax.GradientTransformationExtraArgs(lambda _: jnp.float32(0), update)
    options = with_spsa(form, reader, 1.0) | {"record": ["value", "grad_norm"]}
    result = run(bowl, params=ZEROS, num_steps=4, key=0, **options)
    assert jax.tree.leaves(result.opt_state)[-1] == 20 == result.history["value"][0]
    assert (result.history["probe_mean"][0], result.num_evaluations) == (40, 12)


def test_the_link_takes_the_steps_of_a_hand_written_loop():
    link = shbjax.estimate_gradient(SPSA(0.1), key=3, value_fn=bowl)
    optimizer, x = optax.chain(link, heavy_ball(0.002)), jnp.zeros(20)
    result, state = run(bowl, optimizer, x, num_steps=10, key=0), optimizer.init(x)
    for _ in range(10):
        updates, state = optimizer.update(None, state, x)
        x += updates
    np.testing.assert_allclose(result.params, x, atol=1e-4)
    assert optax.tree.get(result.opt_state, "num_evaluations") == 20


@pytest.mark.parametrize("form", ["estimator", "link"])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: optax.MultiSteps(x, 2)], ids=["", "multi"])
def test_reduce_on_plateau(form, wrap):
    optimizer = wrap(optax.chain(optax.sgd(0.01), contrib.reduce_on_plateau(patience=5)))
    if form == "link":  # or optax.chain would drop the arguments of MultiSteps
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    options = with_spsa(form, optimizer) | {"record": "scale"}
    result = run(lambda x: 1 + bowl(x), params=ZEROS, num_steps=1500, key=0, **options)
    assert result.history["scale"][20] == 1 > result.history["scale"][-1]
    assert bowl(result.params) < 0.1


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.polyak_sgd(),
        contrib.momo(),
        contrib.sophia(0.05),
        contrib.sam(optax.sgd(0.05), optax.chain(contrib.normalize(), optax.sgd(0.01))),
    ],
    ids=["polyak", "momo", "sophia", "sam"],
)
def test_optimizers_with_arguments_of_their_own(optimizer):
    assert bowl(run(bowl, optimizer, ZEROS, num_steps=2000, key=0).params) < 0.01


@pytest.mark.parametrize("factory", [optax.sgd, optax.adam, heavy_ball])
def test_an_injected_schedule_is_recorded_at_the_step_that_uses_it(factory):
    schedule = optax.linear_schedule(0.1, 0.0, 10)
    optimizer = optax.inject_hyperparams(factory)(learning_rate=schedule)
    result = run(bowl, optimizer, ZEROS, num_steps=8, key=0, record="learning_rate")
    np.testing.assert_allclose(result.history["learning_rate"], schedule(np.arange(8)), 1e-6)
    with pytest.raises(ValueError, match="2 fields named 'count'"):
        run(bowl, optax.chain(*[optax.adam(1)] * 2), ZEROS, num_steps=1, key=0, record="count")


def first_move(optimizer, start):
    def fun(params):
        return sum(map(jnp.sum, jax.tree.leaves(params)))

    return run(fun, optimizer, start, num_steps=1, key=0).params


def test_links_with_one_key_draw_independently(drive):
    zeros, mask = jnp.zeros(20_000), shbjax.block_update(Bernoulli(0.5), key=0)
    noise = shbjax.gradient_noise(key=0, stddev=1.0)
    masked = np.asarray(drive(lambda x: first_move(optax.chain(mask, mask, mask), x))(zeros))
    assert_mean(masked, 1)
    assert np.var(first_move(optax.chain(noise, mask, noise), zeros)) == pytest.approx(4, rel=0.05)
    for link in mask, noise:
        a, b = first_move(optax.partition({0: link, 1: link}, [0, 1]), [zeros, zeros])
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.03


def test_links_with_their_own_keys_keep_their_draws():
    chain = optax.chain(*(shbjax.gradient_noise(key=key, stddev=1.0) for key in (0, 1)))
    ones = jnp.ones(50)
    expected = chain.update(ones, chain.init(ones))[0]
    np.testing.assert_allclose(first_move(chain, 0 * ones), expected, atol=1e-6)


@pytest.mark.parametrize(
    "wrap", [contrib.mechanize, optax.flatten, lambda x: contrib.schedule_free(x, 0.1)]
)
def test_wrappers_that_read_the_placeholder_are_refused_and_the_remedy_works(wrap):
    link = shbjax.estimate_gradient(SPSA(0.1), key=0, value_fn=bowl)
    with pytest.raises(ValueError, match="cannot run inside.*before the wrapper"):
        wrapped = wrap(optax.chain(link, optax.sgd(0.02)))
        wrapped.update(ZEROS, wrapped.init(ZEROS), ZEROS)
    result = run(bowl, optax.chain(link, wrap(optax.sgd(0.02))), ZEROS, num_steps=2000, key=0)
    assert bowl(result.params) < 0.5


@pytest.mark.parametrize("size", [2, 4])
def test_optimistix_from_a_symmetric_start(size):
    def solve(key):
        estimator = SPSA(0.1, directions="gaussian", num_probes=4)
        link = shbjax.estimate_gradient(estimator, key=key, value_fn=bowl)
        solver = optx.OptaxMinimiser(optax.chain(link, heavy_ball(0.02, 0.5)), rtol=1e-6, atol=1e-6)
        return optx.minimise(lambda x, _: bowl(x), solver, jnp.zeros(size), max_steps=2000).value

    np.testing.assert_allclose(jax.vmap(solve)(jnp.arange(50)), 1, atol=1e-3)


@pytest.mark.parametrize("make", [heavy_ball, reduce_on_stationarity])
@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("f4", jnp.bfloat16), (jnp.bfloat16,) * 2])
def test_map_params_with_partition_specs(make, dtypes):
    params = {"w": jnp.zeros((4, 2), dtypes[0]), "b": jnp.zeros(4, dtypes[1])}
    specs, optimizer = {"w": jax.P("d", None), "b": jax.P("d")}, optax.chain(make(0.1))
    found = optax.tree.map_params(
        optimizer,
        lambda _, spec: spec,
        optimizer.init(params),
        specs,
        transform_non_params=lambda _: jax.P(),
    )
    ball = getattr(found[0], "ball", found[0])
    assert (ball.velocity, ball.ball_count) == (specs, jax.P())
    assert ball.master == (jax.P() if "f4" in dtypes else specs)
    mesh = jax.sharding.Mesh(jax.devices()[:1], "d")
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), found)
    jax.jit(optimizer.init, out_shardings=shardings)(params)
