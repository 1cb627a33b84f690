"""The objectives J1, J2 and J3 of Tadipatri and Vidyasagar (arXiv 2303.16241)."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

from shbjax._base.checks import check_count
from shbjax._base.keys import KeyLike
from shbjax._base.trees import widen
from shbjax.problems._block_hilbert import BlockHilbert, hilbert_factor, times_factor
from shbjax.problems._logsumexp import logsumexp_and_sum
from shbjax.problems._problem import Problem, check_shape, start_key


@functools.lru_cache(maxsize=16)
def _logsumexp_minimum(num_blocks: int, block_size: int) -> float:
    """min J1 in float64, by Newton's method on its smooth, low-dimensional dual.

    By symmetry all blocks are equal, and minimizing `B |L'x|^2 + logsumexp(x)` over one block x
    has the dual `max H(p) - p' inv(A) p / 4B` over distributions p. Writing `p = L y` makes that
    `H(L y) - |y|^2 / 4B` subject to `sum(L y) = 1`.
    """
    factor = hilbert_factor(block_size, np.dtype(np.float64))
    ones = factor.sum(axis=0)
    ridge = np.eye(len(ones)) / (2 * num_blocks)
    y = np.linalg.solve(block_size * factor.T @ factor + ridge, ones)  # expanded about uniform p
    y /= ones @ y

    def dual(y: np.ndarray) -> float:
        return scipy.special.entr(factor @ y).sum() - y @ y / (4 * num_blocks)

    for _ in range(50):
        p = factor @ y
        slope = -factor.T @ np.log(p) - y / (2 * num_blocks)
        curvature = (factor.T / p) @ factor + ridge
        free, pull = np.linalg.solve(curvature, np.stack([slope, ones], axis=1)).T
        step = free - pull * (ones @ free) / (ones @ pull)
        if step @ curvature @ step < 1e-15:
            break
        while dual(y + step) < dual(y) - 1e-14:
            step /= 2
        y = y + step
    return math.log(num_blocks) + float(dual(y))


def _hilbert_problem(
    name: str,
    matrix: BlockHilbert,
    axis_name: str | None,
    value: Callable[[jax.Array, jax.Array], jax.Array],
    minimum: Callable[[], float],
) -> Problem:
    """`value(x, squares)` is the objective, where `squares` add up to this device's `x @ A @ x`."""

    @jax.jit
    def fun(params: jax.Array) -> jax.Array:
        share, left = divmod(matrix.num_blocks, lax.axis_size(axis_name) if axis_name else 1)
        if left:
            raise ValueError(
                f"{matrix.num_blocks} blocks do not split evenly over axis {axis_name!r}. "
                "Make num_blocks a multiple of the number of devices."
            )
        reduced = times_factor(params, share, matrix.block_size)
        return value(widen(params), jnp.square(reduced))

    def init(key: KeyLike, dtype: Any = float) -> jax.Array:
        shape = matrix.num_blocks, matrix.block_size
        return jax.random.normal(start_key(key), shape, jnp.float32).astype(dtype)

    title = f"{name}, {matrix.num_blocks} blocks of {matrix.block_size}"
    return Problem(title, fun, init, lambda: (minimum(), None))


def hilbert_logsumexp(
    num_blocks: int = 100, block_size: int = 10_000, *, axis_name: str | None = None
) -> Problem:
    """J1: `x @ A @ x + logsumexp(x)`, which is convex. `init` is standard normal.

    Parameters have shape `(num_blocks, block_size)`. With `axis_name`, `fun` takes one device's
    share of the blocks under `pmap` or `shard_map`, and returns the total on every device.

    >>> problem = shbjax.problems.hilbert_logsumexp(4, 50)
    >>> round(problem.minimum - math.log(200), 6)
    -0.003066
    """

    def value(x: jax.Array, squares: jax.Array) -> jax.Array:
        local, quadratic = logsumexp_and_sum(x, squares)
        if axis_name is None:
            return quadratic + local
        # Unlike an all_gather, these show shard_map that every device has the same total.
        shift = lax.pmax(lax.stop_gradient(local), axis_name)
        total, quadratic = lax.psum((jnp.exp(local - shift), quadratic), axis_name)
        return quadratic + (shift + jnp.log(total))

    matrix = BlockHilbert(num_blocks, block_size)
    minimum = functools.partial(_logsumexp_minimum, num_blocks, block_size)
    return _hilbert_problem("J1", matrix, axis_name, value, minimum)


def hilbert_sine(
    num_blocks: int = 100, block_size: int = 10_000, *, axis_name: str | None = None
) -> Problem:
    """J2: `x @ A @ x + 3 * sin(sum(x))**2`, with minimum 0 and other local minima.

    The arguments are those of `hilbert_logsumexp`.
    """

    def value(x: jax.Array, squares: jax.Array) -> jax.Array:
        sums = jnp.sum(squares), jnp.sum(x)
        quadratic, total = sums if axis_name is None else lax.psum(sums, axis_name)
        return quadratic + 3 * jnp.sin(total) ** 2

    matrix = BlockHilbert(num_blocks, block_size)
    return _hilbert_problem("J2", matrix, axis_name, value, lambda: 0.0)


def matrix_factorization(
    size: int = 1000,
    rank: int = 10,
    num_samples: int = 100,
    l1: float = 1e-3,
    *,
    seed: int = 0,
) -> Problem:
    """J3: the mean of `|(M - U @ V.T) @ x|^2` over samples x, plus `l1 * (|U|_1 + |V|_1)`.

    The parameters are the pair `(U, V)`, each of shape `(size, rank)`. The paper gives only the
    size. The rest is ours: M is a product of two factors drawn like the start, with entries of
    variance `1 / sqrt(size * rank)`, and the samples are standard normal. `seed` draws both.
    """
    for name, count in {"size": size, "rank": rank, "num_samples": num_samples}.items():
        check_count(name, count)
    if not l1 >= 0:
        raise ValueError(f"l1 must be at least 0, but is {l1}.")
    rng = np.random.default_rng(seed)
    scale = (size * rank) ** -0.25
    left, right = scale * rng.standard_normal((2, size, rank))
    samples = rng.standard_normal((num_samples, size))
    targets = samples @ right @ left.T

    def fun(params: tuple[jax.Array, jax.Array]) -> jax.Array:
        if not isinstance(params, tuple | list) or len(params) != 2:
            raise ValueError("J3 takes the pair (U, V), as its init returns it.")
        for factor in params:
            check_shape(factor, (size, rank), "Each factor of J3")
        u, v = map(widen, params)
        hidden = jnp.matmul(samples.astype(v.dtype), v, precision="highest")
        errors = targets.astype(u.dtype) - jnp.matmul(hidden, u.T, precision="highest")
        return jnp.sum(errors**2) / num_samples + l1 * (jnp.sum(abs(u)) + jnp.sum(abs(v)))

    def init(key: KeyLike, dtype: Any = float) -> tuple[jax.Array, jax.Array]:
        u, v = scale * jax.random.normal(start_key(key), (2, size, rank), jnp.float32)
        return u.astype(dtype), v.astype(dtype)

    return Problem(f"J3, {size} by {size} at rank {rank}", fun, init, lambda: (None, None))


def pl_nonconvex(dim: int = 1) -> Problem:
    """The sum of `x**2 + 3 * sin(x)**2`: not convex, but unlike J2 it satisfies PL.

    Its minimum is 0, at the origin, and `init` is normal with deviation 3.
    """
    check_count("dim", dim)

    def fun(params: jax.Array) -> jax.Array:
        check_shape(params, (dim,), "This problem")
        return jnp.sum(params**2 + 3 * jnp.sin(params) ** 2)

    def init(key: KeyLike, dtype: Any = float) -> jax.Array:
        return 3 * jax.random.normal(start_key(key), (dim,), jnp.float32).astype(dtype)

    return Problem("A PL function that is not convex", fun, init, lambda: (0.0, None))
