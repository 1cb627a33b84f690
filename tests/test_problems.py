import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special

from shbjax import problems


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1, 7, 512, 1031, 1024, 3000])
def test_the_hilbert_product_is_as_accurate_as_the_dense_one(x64, dtype, size):
    rng, dense = np.random.default_rng(size), scipy.linalg.hilbert(size)
    tail = rng.standard_normal(size) * (np.arange(size) >= size // 2)
    x = np.stack([rng.standard_normal(size), np.ones(size), tail]).astype(dtype)
    exact = x.astype(np.longdouble) @ dense.astype(np.longdouble)
    matrix = problems.BlockHilbert(3, size)
    found = matrix.matvec(jnp.asarray(x))
    assert found.dtype == dtype

    def error(product):
        return np.linalg.norm((product - exact).astype(float), axis=1)

    rounding = np.finfo(dtype).eps * np.linalg.norm(exact.astype(float), axis=1)
    allowed = 4 * np.maximum(error(np.asarray(jnp.asarray(x) @ dense.astype(dtype))), 2 * rounding)
    np.testing.assert_array_less(error(np.asarray(found)), allowed)
    form = float((x * exact).sum())
    assert matrix.quadratic_form(jnp.asarray(x)) == pytest.approx(
        form, 20 * float(np.finfo(dtype).eps)
    )


def dense_j1(x):
    return np.sum(x * (x @ scipy.linalg.hilbert(x.shape[1]))) + scipy.special.logsumexp(x)


@pytest.mark.parametrize("offset", [0.0, 500.0, -500.0])
def test_j1_and_its_derivatives(x64, offset):
    problem = problems.hilbert_logsumexp(2, 2048)
    x, hilbert = np.asarray(problem.init(0)) + offset, scipy.linalg.hilbert(2048)
    value, grad = jax.value_and_grad(problem.fun)(x)
    np.testing.assert_allclose(value, dense_j1(x), rtol=1e-13)
    p = scipy.special.softmax(x)
    np.testing.assert_allclose(grad, 2 * x @ hilbert + p, rtol=1e-11, atol=1e-12)
    u = np.cos(x)
    curvature = jax.jvp(jax.grad(problem.fun), (x,), (u,))[1]
    np.testing.assert_allclose(curvature, 2 * u @ hilbert + p * (u - np.sum(p * u)), atol=1e-11)


def test_j1_under_vmap_with_one_huge_lane():
    problem = problems.hilbert_logsumexp(1, 3)
    points = np.array([[[0.0, 1, 2]], [[100, -200, 100]]])
    np.testing.assert_allclose(jax.vmap(problem.fun)(points), list(map(dense_j1, points)), 1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (3, 3)])
def test_the_minimum_of_j1_against_scipy(shape):
    found = scipy.optimize.minimize(
        lambda x: dense_j1(x.reshape(shape)), np.zeros(math.prod(shape)), tol=1e-10
    )
    assert problems.hilbert_logsumexp(*shape).minimum == pytest.approx(found.fun, abs=1e-8)


def test_the_minimum_of_j1_at_full_size():
    gap = math.log(1e6) - problems.hilbert_logsumexp().minimum
    assert gap == pytest.approx(1.295e-6, rel=1e-3)


def test_erratum_j2_has_a_local_minimum_that_is_not_global(x64):
    problem, hilbert = problems.hilbert_sine(1, 3), scipy.linalg.hilbert(3)

    def dense(x):
        return x @ hilbert @ x + 3 * np.sin(x.sum()) ** 2

    start = np.linalg.solve(hilbert, np.ones(3)) * np.pi / 9
    x = scipy.optimize.minimize(dense, start, tol=1e-12).x[None]
    assert problem.fun(x) == pytest.approx(1.057, abs=1e-3)
    assert abs(jax.grad(problem.fun)(x)).max() < 1e-5
    assert np.linalg.eigvalsh(jax.hessian(problem.fun)(x).reshape(3, 3)).min() > 0
    assert problem.fun(0 * x) == problem.minimum == 0


def test_j3_is_the_papers_formula(x64):
    problem = problems.matrix_factorization(6, 2, 4, l1=0.1, seed=3)
    rng = np.random.default_rng(3)
    left, right = rng.standard_normal((2, 6, 2)) / 12**0.25
    u, v = map(np.asarray, problem.init(0))
    errors = [(left @ right.T - u @ v.T) @ x for x in rng.standard_normal((4, 6))]
    expected = np.sum(np.square(errors)) / 4 + 0.1 * (abs(u).sum() + abs(v).sum())
    assert problem.fun((u, v)) == pytest.approx(expected, 1e-12)
    assert problem.minimum is None


def test_memory_is_linear_in_the_dimension():
    problem = problems.hilbert_logsumexp(2, 100_000)
    like = jax.ShapeDtypeStruct((2, 100_000), jnp.float32)
    memory = jax.jit(jax.grad(problem.fun)).lower(like).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 40 * 4 * like.size


def test_a_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"shape \(4, 50\), but got shape \(200,\)"):
        problems.hilbert_logsumexp(4, 50).fun(jnp.ones(200))
    with pytest.raises(ValueError, match=r"pair \(U, V\)"):
        problems.matrix_factorization(4).fun(jnp.ones(3))
