"""Products with a block-diagonal matrix of Hilbert blocks, in O(d) memory."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base.checks import check_count, check_floats
from shbjax._base.platforms import by_platform
from shbjax._base.trees import widen
from shbjax.problems._problem import check_shape


@functools.lru_cache(maxsize=16)
def hilbert_factor(size: int, dtype: np.dtype) -> np.ndarray:
    """A thin float64 L whose `L @ L.T` is the Hilbert matrix to the precision of `dtype`.

    The matrix is Cauchy, `1 / (x[i] + x[j])` with `x[i] = i + 1/2`, and so is each of its Schur
    complements up to a scaling g. That gives pivoted Cholesky in closed form, free of
    cancellation. The complement's trace bounds the error.
    """
    x = np.arange(size) + 0.5
    g = np.ones(size)
    columns = []
    while (diagonal := g * g / (2 * x)).sum() > np.finfo(dtype).eps / 4:
        pivot = diagonal.argmax()
        columns.append(g * np.sqrt(2 * x[pivot]) / (x + x[pivot]))
        g = g * (x - x[pivot]) / (x + x[pivot])
    return np.stack(columns, axis=1)


@functools.lru_cache(maxsize=16)
def _tiled_factor(size: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """L as exact first rows, plus a polynomial basis and its coefficients on each later tile.

    From the third tile on, rows of L are so smooth that each further degree gains a digit. A
    product then costs a third as much. Tiles end at the last row. None if the size is too small.
    """
    factor, terms = hilbert_factor(size, dtype), 2 * dtype.itemsize
    if not (lengths := range(8 * terms, size // 8 + 1)):
        return None
    # Tiles that leave no rows over need no copy.
    length = min(lengths, key=lambda n: (size % n > 0, size % n + 2 * n + terms * size / n))
    left = size % length
    grid = np.linspace(-1, 1, length)
    basis = np.linalg.qr(np.polynomial.legendre.legvander(grid, terms - 1))[0]
    coefficients = basis.T @ factor[left:].reshape(size // length, length, -1)
    coefficients[:2] = 0
    parts = factor[: left + 2 * length], basis, coefficients.reshape(-1, factor.shape[1])
    near, basis, coefficients = (part.astype(dtype) for part in parts)
    return near, basis, coefficients


def _matmul(left: jax.Array, right: np.ndarray) -> jax.Array:
    return jnp.matmul(left, right.astype(left.dtype), precision="highest")


@jax.custom_jvp
def _times_factor(x: jax.Array) -> jax.Array:
    blocks, size = x.shape

    def whole() -> jax.Array:
        return _matmul(x, hilbert_factor(size, x.dtype))

    def by_tiles() -> jax.Array:
        if (tiled := _tiled_factor(size, x.dtype)) is None:
            return whole()
        near, basis, coefficients = tiled
        tiles = x[:, size % len(basis) :].reshape(-1, len(basis))
        moments = _matmul(tiles, basis).reshape(blocks, -1)
        return _matmul(x[:, : len(near)], near) + _matmul(moments, coefficients)

    return by_platform(by_tiles, whole)


@_times_factor.defjvp
def _times_factor_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # The transpose of one matmul writes the gradient once; that of the tiles would pad and add.
    (x,), (dx,) = primals, tangents
    return _times_factor(x), _matmul(dx, hilbert_factor(x.shape[1], x.dtype))


def times_factor(x: jax.Array, num_blocks: int, block_size: int) -> jax.Array:
    """Each block times L, in at least float32."""
    check_shape(x, (num_blocks, block_size), "This block-Hilbert problem")
    check_floats(x, "BlockHilbert")
    return _times_factor(widen(x))


@dataclasses.dataclass(frozen=True)
class BlockHilbert:
    """The matrix A with `num_blocks` Hilbert blocks `1 / (i + j + 1)` on its diagonal.

    Vectors have shape `(num_blocks, block_size)`. Products are differentiable, follow the vector's
    dtype, and are as accurate as dense ones. A Hilbert matrix has a tiny numerical rank, so each
    is one or two thin matmuls.

    >>> matrix = shbjax.problems.BlockHilbert(1, 2)
    >>> round(float(matrix.quadratic_form(jnp.array([[0.0, 3.0]]))), 5)
    3.0
    """

    num_blocks: int
    block_size: int

    def __post_init__(self) -> None:
        check_count("num_blocks", self.num_blocks)
        check_count("block_size", self.block_size)

    def matvec(self, x: jax.Array) -> jax.Array:
        """The product `A @ x`."""
        reduced = times_factor(x, self.num_blocks, self.block_size)
        factor = hilbert_factor(self.block_size, reduced.dtype)
        return _matmul(reduced, factor.T).astype(jnp.result_type(x))

    def quadratic_form(self, x: jax.Array) -> jax.Array:
        """The scalar `x @ A @ x`, in at least float32. It is never negative."""
        return jnp.sum(jnp.square(times_factor(x, self.num_blocks, self.block_size)))
