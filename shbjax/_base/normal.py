"""Standard normals from random words, by the inverse distribution function.

For x uniform in (-1, 1), the normal is `sqrt(2) * erfinv(x)`. That over x is so smooth a function
of `(1 - x**2)**(1/16)` that one polynomial serves centre and tails. It takes a CPU a third as long
as `lax.erf_inv`, with its logarithm and its two branches (benchmarks/main_job.py).
"""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shbjax._base.platforms import by_platform
from shbjax._base.xla import stored

#: x is an odd multiple of `2**-_BITS`. The degree leaves an error under float32's own.
_BITS, _ROOTS, _DEGREE = 24, 4, 14
_CENTRE = 0.6875  # of the polynomial's argument, so that its terms do not cancel


@functools.cache
def _coefficients() -> np.ndarray:
    def ratio(shifted: np.ndarray) -> np.ndarray:
        x = np.sqrt(1 - (shifted + _CENTRE) ** 2**_ROOTS)
        return np.vectorize(statistics.NormalDist().inv_cdf)((1 + x) / 2) / x

    domain = np.array([2.0 ** ((1 - _BITS) / 2**_ROOTS), 1]) - _CENTRE
    fit = np.polynomial.Chebyshev.interpolate(ratio, _DEGREE, domain)
    return fit.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32)


def to_normal(words: jax.Array) -> jax.Array:
    """A float32 for each uint32, as a vector."""
    odd = lax.bitcast_convert_type(words, jnp.int32) >> 31 - _BITS | 1
    uniform = odd.astype(jnp.float32) * 2.0**-_BITS
    # Fused with the hash, this would not be vectorized on a CPU.
    x = by_platform(lambda: stored(uniform), lambda: uniform).reshape(-1)
    root = (1 - x) * (1 + x)
    for _ in range(_ROOTS):
        root = jnp.sqrt(root)
    shifted = root - _CENTRE
    return x * functools.reduce(lambda total, term: total * shifted + term, _coefficients()[::-1])
