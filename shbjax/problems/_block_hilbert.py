"""Products with a block-diagonal matrix of Hilbert blocks, in O(d) memory."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base.checks import check_count, check_floats
from shbjax._base.trees import widen
from shbjax.problems._problem import check_shape


@functools.lru_cache(maxsize=16)
def hilbert_factor(size: int, dtype: np.dtype) -> np.ndarray:
    """A thin L whose `L @ L.T` is the Hilbert matrix to the precision of `dtype`.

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
    return np.stack(columns, axis=1).astype(dtype)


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
        reduced, factor = self._reduce(x)
        return jnp.matmul(reduced, factor.T, precision="highest").astype(jnp.result_type(x))

    def quadratic_form(self, x: jax.Array) -> jax.Array:
        """The scalar `x @ A @ x`, in at least float32. It is never negative."""
        return jnp.sum(jnp.square(self._reduce(x)[0]))

    def _reduce(self, x: jax.Array) -> tuple[jax.Array, np.ndarray]:
        check_shape(x, (self.num_blocks, self.block_size), "This block-Hilbert problem")
        check_floats(x, "BlockHilbert")
        x = widen(x)
        factor = hilbert_factor(self.block_size, x.dtype)
        return jnp.matmul(x, factor, precision="highest"), factor
