"""Problems with data, from Chee and Li (arXiv 2008.12224). Each has `sample` for minibatches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy

from shbjax._base.checks import check_count
from shbjax._base.keys import KeyLike
from shbjax._base.trees import widen
from shbjax.problems._problem import Problem, check_shape, start_key


def _data_problem(
    name: str,
    loss: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    data: tuple[np.ndarray, np.ndarray],
    shape: tuple[int, ...],
    batch_size: int,
    spread: float,
    guess: np.ndarray | None,
) -> Problem:
    """`guess` is where the search for the minimum starts, or None if there may be no minimum."""
    check_count("batch_size", batch_size)

    def fun(params: jax.Array, batch: tuple[Any, Any] = data) -> jax.Array:
        check_shape(params, shape, name)
        params, (features, targets) = widen(params), batch
        return loss(params, jnp.asarray(features, params.dtype), jnp.asarray(targets))

    def sample(key: jax.Array) -> tuple[jax.Array, ...]:
        rows = jax.random.randint(key, (batch_size,), 0, len(data[0]), jnp.int32)
        return tuple(jnp.asarray(array)[rows] for array in data)

    def init(key: KeyLike, dtype: Any = float) -> jax.Array:
        return (spread * jax.random.normal(start_key(key), shape, jnp.float32)).astype(dtype)

    def solve() -> tuple[float | None, np.ndarray | None]:
        if guess is None:
            return None, None
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            both, arrays = jax.jit(jax.value_and_grad(fun)), [jnp.array(x.copy()) for x in data]

            def flat(x: np.ndarray) -> tuple[float, np.ndarray]:
                value, grad = both(x.reshape(shape), arrays)
                return float(value), np.ravel(grad)

            options = {"ftol": 1e-15, "gtol": 1e-9, "maxcor": 30}
            found = scipy.optimize.minimize(
                flat, guess.ravel(), jac=True, method="L-BFGS-B", options=options
            )
        # Status 1 is the iteration limit. Status 2 is a line search that rounding has ended.
        return (None, None) if found.status == 1 else (float(found.fun), found.x.reshape(shape))

    return Problem(name, fun, init, solve, sample)


def true_parameters(dim: int) -> np.ndarray:
    """The paper's `(-1)**i * 2 * exp(-0.7 * i)`, for i from 1."""
    check_count("dim", dim)
    index = np.arange(1, dim + 1)
    return (-1.0) ** index * 2 * np.exp(-0.7 * index)


def _gaussian_design(dim: int, rows: int, noise: float, seed: int) -> tuple[np.ndarray, ...]:
    check_count("num_samples", rows)
    if not 0 <= noise < np.inf:
        raise ValueError(f"noise is a standard deviation, so it must be >= 0, but is {noise}.")
    rng, truth = np.random.default_rng(seed), true_parameters(dim)
    return rng.standard_normal((rows, dim)), truth, noise * rng.standard_normal(rows)


def least_squares(
    dim: int = 20,
    num_samples: int = 1000,
    *,
    noise: float = 1.0,
    batch_size: int = 20,
    seed: int = 0,
) -> Problem:
    """The mean of `(x @ w - y)**2 / 2`, with standard normal x and `y = x @ w_true + noise`.

    `w_true` is `true_parameters(dim)`, `seed` draws the data, and `init` is standard normal.

    >>> problem = shbjax.problems.least_squares()
    >>> result = shbjax.run(
    ...     problem.fun, shbjax.reduce_on_stationarity(0.01), problem.init(0),
    ...     num_steps=3000, key=0, sample=problem.sample,
    ... )
    >>> bool(problem.fun(result.params) - problem.minimum < 0.005)
    True
    """
    features, truth, errors = _gaussian_design(dim, num_samples, noise, seed)

    def loss(w: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean((x @ w - y.astype(w.dtype)) ** 2) / 2

    data = features, features @ truth + errors
    return _data_problem("Least squares", loss, data, (dim,), batch_size, 1.0, truth)


def phase_retrieval(
    dim: int = 20,
    num_samples: int = 1000,
    *,
    noise: float = 0.0,
    batch_size: int = 20,
    seed: int = 0,
) -> Problem:
    """The mean of `((x @ w)**2 - y)**2 / 4`, with `y = (x @ w_true)**2 + noise`. Not convex.

    The data is drawn as in `least_squares`, and `init` has a norm near 1. `solution` and its
    negative are the minimizers next to `w_true`.
    """
    features, truth, errors = _gaussian_design(dim, num_samples, noise, seed)

    def loss(w: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean(((x @ w) ** 2 - y.astype(w.dtype)) ** 2) / 4

    data = features, (features @ truth) ** 2 + errors
    return _data_problem("Phase retrieval", loss, data, (dim,), batch_size, dim**-0.5, truth)


def _classifier(
    name: str, losses: Callable[..., Any], features: Any, labels: Any, l2: float, batch_size: int
) -> Problem:
    x, y = np.array(features, np.float64), np.array(labels)
    if x.ndim != 2 or y.shape != x.shape[:1] or not len(y):
        raise ValueError(
            f"{name} takes features of shape (rows, columns) and labels of shape (rows,), "
            f"but got {x.shape} and {y.shape}. Flatten images, and undo one-hot labels with argmax."
        )
    if not np.isfinite(x).all():
        raise ValueError("The features hold NaN or infinity. Drop or fill those rows.")
    binary = losses is optax.sigmoid_binary_cross_entropy
    if y.dtype.kind not in "biuf" or not np.isin(y, range(2 if binary else len(y) + 1)).all():
        raise ValueError(
            f"{name} takes labels {'0 and 1' if binary else '0, 1, 2 and so on'}. "
            "Recode them with numpy.unique(labels, return_inverse=True)[1]."
        )
    if not 0 <= l2 < np.inf:
        raise ValueError(f"l2 must be at least 0, but is {l2}.")
    y = y.astype(np.int32)
    shape = (x.shape[1] + 1,) if binary else (x.shape[1] + 1, int(y.max()) + 1)

    def loss(w: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean(losses(x @ w[:-1] + w[-1:], y)) + l2 / 2 * jnp.sum(w**2)

    return _data_problem(
        name, loss, (x, y), shape, batch_size, 0.0, np.zeros(shape) if l2 else None
    )


def logistic_regression(
    features: Any, labels: Any, *, l2: float = 1e-4, batch_size: int = 20
) -> Problem:
    """Mean cross-entropy for labels 0 and 1, plus `l2 / 2 * |w|**2`. `init` is zero.

    The logits are `features @ w[:-1] + w[-1]`. With `l2=0` the minimum is None, since separable
    data has none.
    """
    losses = optax.sigmoid_binary_cross_entropy
    return _classifier("Logistic regression", losses, features, labels, l2, batch_size)


def softmax_regression(
    features: Any, labels: Any, *, l2: float = 1e-4, batch_size: int = 20
) -> Problem:
    """As `logistic_regression`, for labels 0 to k - 1 and w of shape `(columns + 1, k)`."""
    losses = optax.softmax_cross_entropy_with_integer_labels
    return _classifier("Softmax regression", losses, features, labels, l2, batch_size)
