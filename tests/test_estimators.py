import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import Counter, assert_mean, bowl, estimates, flat, outputs

import shbjax
from shbjax import SPSA, Bernoulli, FiniteDifference

POINT = {"w": jnp.array([[0.5, -1.0], [2.0, 0.0]]), "b": jnp.array([3.0, -2.0])}
GRADIENT = 2 * (np.asarray(flat(POINT)) - 1)


@pytest.mark.parametrize(
    "estimator",
    [
        SPSA(0.1),
        SPSA(0.1, directions="gaussian"),
        SPSA(0.1, stencil="forward", num_probes=2),
        SPSA(0.1, blocks=Bernoulli(0.4), num_probes=3, parallel=True),
        SPSA(0.1, blocks=shbjax.MultiCoordinate(5), directions="gaussian"),
        FiniteDifference(0.1, blocks=shbjax.SingleCoordinate()),
        FiniteDifference(0.1, blocks=Bernoulli(0.3)),
        FiniteDifference(0.1, blocks=shbjax.MultiCoordinate(5)),
    ],
    ids=str,
)
def test_estimates_are_unbiased_on_a_quadratic(estimator):
    assert_mean(estimates(shbjax.value_and_grad(bowl, estimator), POINT, 20_000), GRADIENT)


def test_one_key_for_every_component_is_unbiased():
    def noisy(params, key):
        return bowl(params) + 0.1 * jax.random.normal(key)

    key = jax.random.key(5)
    chain = optax.chain(
        shbjax.estimate_gradient(
            SPSA(0.1, blocks=Bernoulli(0.5)), key=key, value_fn=noisy, noise_key="independent"
        ),
        shbjax.gradient_noise(key=key, stddev=1.0),
        shbjax.block_update(Bernoulli(0.5), key=key),
    )
    assert_mean(outputs(chain, POINT, 60_000), GRADIENT)


def test_second_moments():
    d, rate, slope = 200, 0.1, np.ones(200) / np.sqrt(200)

    def moment(estimator):
        g = shbjax.value_and_grad(lambda x: x @ slope, estimator)
        return (estimates(g, jnp.zeros(d), 10_000) ** 2).sum(axis=1)

    assert_mean(moment(SPSA(0.1)), d)
    assert_mean(moment(SPSA(0.1, directions="gaussian")), d + 2)
    assert_mean(moment(SPSA(0.1, num_probes=4)), 1 + (d - 1) / 4)
    assert_mean(moment(SPSA(0.1, blocks=Bernoulli(rate))), d - 1 + 1 / rate)  # not d / rate


@pytest.mark.parametrize("kind", [SPSA, FiniteDifference])
@pytest.mark.parametrize(
    ("stencil", "order"),
    [("forward", k) for k in (1, 2, 3, 4)] + [("central", k) for k in (2, 4, 6)],
)
def test_the_bias_has_the_stencils_order(x64, kind, stencil, order):
    def error(radius):  # the same key fixes the direction
        g = shbjax.value_and_grad(jnp.exp, kind(radius, stencil=stencil, order=order))
        return abs(g(0.0, key=0)[1] - 1)

    assert np.log2(error(0.04) / error(0.02)) == pytest.approx(order, abs=0.1)


def test_an_spsa_estimate_is_equation_89(x64):
    seen = []

    def fun(x):
        seen.append(np.asarray(x))
        return jnp.sum(jnp.sin(x) * jnp.arange(40))

    x = jnp.linspace(0, 1, 40)
    value, grad = shbjax.value_and_grad(fun, SPSA(lambda t: 0.1 / t if t else 1))(x, key=1, step=2)
    signs = (seen[0] - x) / 0.05
    np.testing.assert_allclose(abs(signs), 1)
    np.testing.assert_allclose(seen[1], x - 0.05 * signs)
    up, down = (np.sin(point) @ np.arange(40) for point in seen)
    np.testing.assert_allclose(grad, (up - down) / (2 * 0.05 * signs))
    np.testing.assert_allclose(value, (up + down) / 2)


@pytest.mark.parametrize("directions", ["rademacher", "gaussian"])
def test_probes_give_the_same_estimate_together_in_turn_and_eagerly(directions):
    def estimate(parallel, drive):
        spsa = SPSA(0.1, num_probes=3, directions=directions, parallel=parallel, order=4)
        return flat(drive(shbjax.value_and_grad(bowl, spsa))(POINT, key=2))

    expected = estimate(False, jax.jit)
    np.testing.assert_allclose(estimate(True, jax.jit), expected, atol=1e-3)
    np.testing.assert_allclose(estimate(False, lambda g: g), expected, atol=1e-3)


def test_only_the_block_is_perturbed():
    seen = []
    spsa = SPSA(0.1, blocks=shbjax.ContiguousBlock(3))
    g = shbjax.value_and_grad(lambda x: seen.append(x) or bowl(x), spsa)
    grad = g(jnp.zeros(20), key=0)[1]
    assert np.count_nonzero(grad) == 3
    np.testing.assert_array_equal(seen[0] != 0, grad != 0)


@pytest.mark.parametrize(("stencil", "each", "centre"), [("central", 2, 0), ("forward", 1, 1)])
def test_finite_differences_cost_what_the_block_holds(drive, stencil, each, centre):
    fun = Counter(bowl)
    estimator = FiniteDifference(0.5, stencil=stencil, blocks=Bernoulli(0.05))
    grad = np.asarray(drive(shbjax.value_and_grad(fun, estimator))(jnp.zeros(100), key=1)[1])
    assert 0 < np.count_nonzero(grad) < 15
    assert fun.calls == each * np.count_nonzero(grad) + centre
    np.testing.assert_allclose(grad[grad != 0], (-2 + 0.5 * centre) / 0.05, rtol=1e-5)


def test_an_empty_block_still_reports_a_value(drive):
    g = drive(shbjax.value_and_grad(bowl, FiniteDifference(0.1, blocks=Bernoulli(1e-6))))
    value, grad = g(jnp.zeros(3), key=0)
    assert (value, grad.tolist()) == (3, [0, 0, 0])


@pytest.mark.parametrize("estimator", [SPSA(0.1, num_probes=2), FiniteDifference(0.1), None])
def test_arguments_and_aux_pass_through(drive, estimator):
    def fun(x, batch):
        return jnp.sum(x * batch), {"batch": batch}

    g = drive(shbjax.value_and_grad(fun, estimator, has_aux=True))
    (value, aux), grad = g(jnp.ones(1), jnp.array([3.0]), key=0)
    np.testing.assert_allclose([value, aux["batch"][0], grad[0]], 3, rtol=1e-5)


def test_a_shared_noise_key_cancels_and_independent_ones_do_not():  # MeZO 2, Eq. 89's erratum
    def draws(noise_key):
        g = shbjax.value_and_grad(
            lambda x, key: 2 * x + jax.random.normal(key), SPSA(0.25), noise_key=noise_key
        )
        return map(np.asarray, jax.vmap(lambda t: g(0.0, key=0, step=t))(jnp.arange(5000)))

    values, grads = draws("shared")
    np.testing.assert_allclose(grads, 2, atol=1e-5)
    assert_mean(values**2, 1)  # the key is new each step
    values, grads = draws("independent")
    assert_mean((grads - 2) ** 2, 1 / (2 * 0.25**2))  # an erratum: M^2, not M, is O(1/c^2)


def test_microbatches_match_the_full_batch():  # MeZO 44
    def loss(w, rows):
        return jnp.mean(jnp.tanh(rows @ w) ** 2)

    rows, w = jax.random.normal(jax.random.key(0), (32, 5)), jnp.ones(5)
    whole = shbjax.value_and_grad(loss, SPSA(0.1))(w, rows, key=0)
    parts = shbjax.value_and_grad(shbjax.microbatched(loss), SPSA(0.1))(
        w, rows.reshape(4, 8, 5), key=0
    )
    np.testing.assert_allclose(flat(parts), flat(whole), atol=1e-5)


def test_probes_run_at_the_highest_precision():
    def program(**options):
        g = shbjax.value_and_grad(lambda x: x @ x, SPSA(0.1, **options))
        return jax.jit(g).lower(jnp.ones(3), key=0).as_text()

    assert "HIGHEST" in program()
    assert "HIGHEST" not in program(precision=None)


def test_a_slope_through_large_matmuls_matches_float64():
    """A GPU's default, TF32, would round most of this perturbation away."""
    rng = np.random.default_rng(0)
    weights, rows = rng.standard_normal((2, 256, 256), np.float32)

    def loss(w, xp=jnp):
        return xp.mean(xp.tanh(rows @ w / 16) * rows)

    grad = jax.jit(shbjax.value_and_grad(loss, SPSA(2e-4)))(weights, key=0)[1]
    signs = np.sign(np.asarray(grad, np.float64))
    up, down = (loss(weights + c * signs, np) for c in (2e-4, -2e-4))
    assert abs(grad[0, 0]) == pytest.approx((up - down) / 4e-4, rel=0.01)


def test_an_eager_closure_is_never_stale():
    g = shbjax.value_and_grad(lambda x: slope * x, SPSA(0.5))  # noqa: B023
    for slope in 1.0, 2.0:
        assert g(0.0, key=0)[1] == slope


def test_the_link_is_the_function():
    spsa = SPSA(lambda t: 0.1 + t, stencil="forward")
    found = outputs(shbjax.estimate_gradient(spsa, key=4, value_fn=bowl), POINT, 3)
    expected = estimates(shbjax.value_and_grad(bowl, spsa), POINT, 3, key=4)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "radius"), [(jnp.float32, 1e-9), (jnp.bfloat16, 1e-3)])
def test_a_radius_that_rounds_away_is_loud(dtype, radius):
    g = shbjax.value_and_grad(bowl, SPSA(radius))
    params = {"fine": jnp.zeros(3, dtype), "big": jnp.full(3, 2, dtype)}
    with pytest.raises(ValueError, match=r"too small for .*\['big'\]"):
        g(params, key=0)
    assert np.isnan(flat(jax.jit(g)(params, key=0)[1])).all()


def call(fun=bowl, params=POINT, **options):
    return jax.jit(shbjax.value_and_grad(fun, SPSA(0.1)))(params, **{"key": 0} | options)


def link_update(**options):
    link = shbjax.estimate_gradient(SPSA(0.1), key=0)
    return link.update(None, link.init(POINT), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SPSA(0), "radius must be positive"),
        (lambda: FiniteDifference(lambda t: -1.0), "radius must be positive"),
        (lambda: SPSA(1, order=3), "order=4"),
        (lambda: SPSA(1, stencil="backward"), "'central', 'forward'"),
        (lambda: SPSA(1, directions="uniform"), "'rademacher', 'gaussian'"),
        (lambda: SPSA(1, num_probes=0), "at least 1"),
        (lambda: shbjax.value_and_grad(bowl, SPSA), "an instance"),
        (lambda: call(lambda p: p["b"]), r"scalar, but returned shape \(2,\)"),
        (lambda: call(lambda p: (1.0, 2.0)), "has_aux"),
        (lambda: call(lambda p: 1j * bowl(p)), "jnp.real"),
        (lambda: call(lambda p: np.asarray(p["b"]).sum()), "shbjax.minimize"),
        (lambda: call(lambda p: float(p["b"][0])), "shbjax.minimize"),
        (lambda: call(params={"n": jnp.arange(3)}), r"params\['n'\] is int32"),
        (lambda: call(params=jnp.ones(3) * 1j), "real and imaginary"),
        (lambda: call(key=None), "key is required"),
        (lambda: link_update(params=POINT), "value_fn"),
        (lambda: link_update(value_fn=bowl), "needs the params"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_many_eager_probes_equal_the_compiled_ones():
    g = shbjax.value_and_grad(lambda x: jnp.sum(x**2), shbjax.SPSA(0.1, num_probes=150))
    eager, compiled = (f(jnp.arange(3.0), key=0)[1] for f in (g, jax.jit(g)))
    np.testing.assert_allclose(eager, compiled, atol=1e-4)
