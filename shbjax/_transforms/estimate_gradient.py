"""Gradient estimation as the first link of an optax chain."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from shbjax._base import keys
from shbjax._base.checks import RADIUS
from shbjax._base.keys import KeyLike
from shbjax._base.trees import PyTree, wide_dtype
from shbjax._estimators.probing import Estimate
from shbjax._estimators.value_and_grad import Estimator, Oracle, check_estimator, gives_objective

_USE_THE_FUNCTION = "Compute the gradient with shbjax.value_and_grad and pass it to update instead."
_UNSAFE_WRAPPERS = {
    "optax.transforms._accumulation": "MultiSteps, where it would see only the last microbatch",
    "optax.transforms._conditionality": "a conditional wrapper such as apply_if_finite, which "
    "would check the placeholder and let a NaN estimate through",
    "optax.transforms._masking": "masked or partition, where it would see only some parameters",
}
#: optax's code that hands a link's output on, and makes no use of the placeholder that it replaces.
_SAFE_WRAPPERS = "optax.transforms._combining", "optax.schedules._inject", "optax._src.base"


class _Settings(Exception):
    """How a link answers `link_settings`, from inside whatever wraps it."""


class EstimateGradientState(NamedTuple):
    probe_count: jax.Array
    probe_key: jax.Array
    probe_radius: jax.Array  # of the next step
    num_evaluations: jax.Array
    evidence: jax.Array  # of the last step; see resolution.evidence
    # The last step's value, in the field that says what it is. The other is None.
    objective_value: jax.Array | None
    probe_mean: jax.Array | None


def find_link(opt_state: PyTree) -> EstimateGradientState | None:
    """The state of an optimizer's `estimate_gradient` link, if it has one."""

    def is_link(node: Any) -> bool:
        return isinstance(node, EstimateGradientState)

    return next(filter(is_link, jax.tree.leaves(opt_state, is_leaf=is_link)), None)


def link_settings(update: Callable[..., Any], opt_state: PyTree, params: PyTree) -> Any:
    """The link's estimator and `noise_key`, so that `run` can estimate before it calls `update`."""
    try:
        update(params, opt_state, params, value_fn=_Settings)
    except _Settings as answer:
        return answer.args
    raise ValueError(
        "Something that wraps estimate_gradient drops the extra arguments of update, so run cannot "
        "give it the objective. Remove the link, and pass its estimator to run."
    )


def _refuse_unsafe_position() -> None:
    """Raises if optax code between the user and this link would make it silently wrong.

    Wrappers hand their inner transformation nothing that reveals them, so read the call stack.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals["__name__"] == __name__:
        frame = frame.f_back
    while frame is not None and frame.f_globals.get("__name__", "").startswith("optax."):
        module = frame.f_globals["__name__"]
        if module not in _SAFE_WRAPPERS:
            wrapper = frame.f_code.co_qualname.partition(".")[0]
            reason = f"{wrapper}, which would take the placeholder for the gradient"
            raise ValueError(
                f"estimate_gradient cannot run inside {_UNSAFE_WRAPPERS.get(module, reason)}. "
                f"Chain it before the wrapper. Or: {_USE_THE_FUNCTION}"
            )
        if module == "optax.transforms._combining" and frame.f_locals.get("new_state"):
            raise ValueError(
                "estimate_gradient replaces its input, so the links before it would have no "
                "effect. Make it the first link of the chain."
            )
        frame = frame.f_back


def estimate_gradient(
    estimator: Estimator,
    *,
    key: KeyLike,
    value_fn: Callable[..., Any] | None = None,
    noise_key: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """A first link that ignores its input and emits a gradient estimate at `params`.

    `value_and_grad` does the same job and works with every wrapper; prefer it. This link raises
    after another link, and inside any of optax's wrappers but `chain` and `inject_hyperparams`.

    Args:
        estimator: `SPSA` or `FiniteDifference`.
        key: A JAX key or an int. It may be the key given to other components.
        value_fn: The objective `value_fn(params)`. One given to `update`, as `run` does, wins.
        noise_key: As in `value_and_grad`.

    >>> optimizer = optax.chain(
    ...     shbjax.estimate_gradient(shbjax.SPSA(0.5), key=0), shbjax.heavy_ball(0.25)
    ... )
    >>> update, state = optimizer.update(None, optimizer.init(1.0), 1.0, value_fn=jnp.square)
    >>> float(update)
    -0.5
    """
    if estimator is None:
        raise TypeError("estimate_gradient needs an estimator, such as shbjax.SPSA(0.01).")
    check_estimator(estimator)
    data, default_fn = keys.key_data(key), value_fn

    def pack(count: Any, stored: Any, total: Any, evidence: Any, value: Any) -> Any:
        radius = jnp.asarray(RADIUS.at(estimator.radius, count), value.dtype)
        values = (value, None) if gives_objective(estimator) else (None, value)
        return EstimateGradientState(count, stored, radius, total, evidence, *values)

    def init(params: PyTree) -> EstimateGradientState:
        _refuse_unsafe_position()
        count, total, evidence = (jnp.zeros((), jnp.int32) for _ in range(3))
        value = jnp.zeros((), wide_dtype(*jax.tree.leaves(params)))
        return pack(count, jnp.copy(data), total, evidence, value)

    def update(
        updates: PyTree,
        state: EstimateGradientState,
        params: PyTree = None,
        *,
        value_fn: Callable[..., Any] | None = None,
        data_axis: str | None = None,
        block_axis: str | None = None,
        link_estimate: Estimate | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, EstimateGradientState]:
        _refuse_unsafe_position()
        if value_fn is _Settings:
            raise _Settings(estimator, noise_key)
        fun = default_fn if value_fn is None else value_fn
        if fun is None:
            raise TypeError(
                "estimate_gradient needs the objective: pass value_fn= to it or to update. "
                f"If your framework does not forward it: {_USE_THE_FUNCTION}"
            )
        if params is None:
            raise TypeError("estimate_gradient needs the params: update(None, state, params).")
        oracle = Oracle(fun, estimator, False, noise_key, data_axis, block_axis)
        found = link_estimate or oracle.checked_estimate(
            params, (), state.probe_key, state.probe_count
        )
        return found.grad, pack(
            state.probe_count + 1,
            state.probe_key,
            state.num_evaluations + found.evaluations,
            found.evidence,
            found.value.astype(state.probe_radius.dtype),
        )

    return optax.GradientTransformationExtraArgs(init, update)
