"""`value_and_grad`: an estimator as a function, for a loop of your own."""

from collections.abc import Callable
from typing import Any

import jax

from shbjax._base import keys
from shbjax._base.keys import KeyLike
from shbjax._base.trees import PyTree
from shbjax._estimators.oracle import Oracle
from shbjax._estimators.protocol import Estimator

_NO_STATE: Any = object()


def value_and_grad(
    fun: Callable[..., Any],
    estimator: Estimator | None,
    *,
    has_aux: bool = False,
    noise_key: str | None = None,
    data_axis: str | None = None,
    block_axis: str | None = None,
) -> Callable[..., tuple[Any, ...]]:
    """Like `jax.value_and_grad`, from function values alone.

    Args:
        fun: The objective `fun(params, *args)`. All of a step's probes get the same `args`.
        estimator: `SPSA`, `FiniteDifference`, your own `Estimator`, or None for autodiff.
        has_aux: `fun` returns `(value, aux)`. The aux is that of the step's first evaluation.
        noise_key: Call `fun(params, *args, key=...)` with a key that is new each step, and
            `"shared"` by the step's probes (dropout) or `"independent"` for each (measurements).
        data_axis: The `pmap` axis over which the data is split. Values are averaged over it, and
            all devices probe the first device's direction, so only scalars are exchanged.
        block_axis: The `pmap` axis over which the parameters are split; `fun` returns the total
            on every device. Each device probes its own direction, and autodiff's surplus factor
            is removed.

    Returns:
        `g(params, *args, key, step=0) -> (value, grad)`. Pass a new key or a new step each time;
        the step also drives schedules. The value is the mean of the probes for a central stencil,
        and the objective at `params` otherwise. If the radius is too small to move the parameters,
        `g` raises, or under `jit` returns a NaN gradient. An estimator that has a state needs
        `state=`, at first `estimator.init(params)`, and `g` then returns the next one third.

    >>> g = shbjax.value_and_grad(lambda x: jnp.sum(x**2), shbjax.SPSA(0.01, num_probes=8))
    >>> value, grad = jax.jit(g)(jnp.ones(3), key=jax.random.key(0), step=7)
    >>> grad.shape
    (3,)
    """
    oracle = Oracle(fun, estimator, has_aux, noise_key, data_axis, block_axis)

    def estimate(
        params: PyTree,
        *args: Any,
        key: KeyLike | None = None,
        step: Any = 0,
        state: Any = _NO_STATE,
    ) -> tuple[Any, ...]:
        given = oracle.init(params) if state is _NO_STATE else state
        if state is _NO_STATE and jax.tree.leaves(given):
            raise TypeError(
                f"{type(estimator).__name__} has a state. Start from estimator.init(params), and "
                "call `value, grad, state = g(params, key=key, step=step, state=state)`."
            )
        found, after = oracle.checked_estimate(
            params, args, data := keys.key_data(key), step, given
        )
        if has_aux and found.aux is None and estimator is not None:
            found = found._replace(aux=oracle.evaluate(params, args, data, step)[1])
        pair = ((found.value, found.aux) if has_aux else found.value), found.grad
        return pair if state is _NO_STATE else (*pair, after)

    return estimate
