"""Gradient estimation as the first link of an optax chain."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from shbjax._base import keys
from shbjax._base.keys import KeyLike
from shbjax._base.trees import PyTree, wide_dtype
from shbjax._estimators import resolution
from shbjax._estimators.oracle import Oracle
from shbjax._estimators.protocol import Estimate, Estimator, check_estimator, gives_objective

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
    """The state of `estimate_gradient`. The last step's value is in the field that says what it
    is, `objective_value` or `probe_mean`, and the other is None. `probe_radius` is the next step's.
    """

    probe_count: jax.Array
    probe_key: jax.Array
    probe_radius: jax.Array | None
    num_evaluations: jax.Array
    evidence: jax.Array  # of the last step
    objective_value: jax.Array | None
    probe_mean: jax.Array | None


class StatefulEstimateState(NamedTuple):
    """The state of `estimate_gradient` around an estimator that has a state of its own."""

    link: EstimateGradientState
    estimator_state: Any


def _unpacked(state: Any) -> StatefulEstimateState:
    return state if isinstance(state, StatefulEstimateState) else StatefulEstimateState(state, None)


def find_link(opt_state: PyTree) -> StatefulEstimateState | None:
    """The state of an optimizer's `estimate_gradient` link, if it has one."""

    def is_link(node: Any) -> bool:
        return isinstance(node, EstimateGradientState | StatefulEstimateState)

    links = list(filter(is_link, jax.tree.leaves(opt_state, is_leaf=is_link)))
    if len(links) > 1:
        raise ValueError("The optimizer has several estimate_gradient links. Keep the first link.")
    return _unpacked(links[0]) if links else None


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


def _check_handed_on(updates: PyTree, grad: PyTree) -> None:
    """`run` gives the optimizer the estimate itself, so the link is right if that reaches it."""
    ours, theirs = jax.tree.leaves(updates), jax.tree.leaves(grad)
    if len(ours) != len(theirs) or any(a is not b for a, b in zip(ours, theirs, strict=True)):
        raise ValueError(
            "estimate_gradient replaces its input, so a link before it or a wrapper around it "
            "would have no effect. Make it the first link of the chain, before the wrapper."
        )


def _refuse_unsafe_position() -> None:
    """Raises if optax code between a user's own loop and this link would make it silently wrong.

    There the input may be anything, such as optimistix's own gradient, and optax hands a link
    nothing that shows its place. So this reads the call stack.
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

    `value_and_grad` does the same job and works with every wrapper; prefer it. This link's
    `update` raises after another link, and inside any of optax's wrappers but `chain` and
    `inject_hyperparams`. Under `run`, it raises only if those change the gradient on its way in.

    Args:
        estimator: `SPSA`, `FiniteDifference` or your own `Estimator`.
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

    def pack(params: PyTree, count: Any, stored: Any, total: Any, found: Estimate, own: Any) -> Any:
        dtype = wide_dtype(*jax.tree.leaves(params))
        radius = resolution.radius_of(estimator, own, count, params)
        radius = None if radius is None else jnp.asarray(radius, dtype)
        value, evidence = jnp.asarray(found.value, dtype), jnp.asarray(found.evidence, jnp.int32)
        values = (value, None) if gives_objective(estimator) else (None, value)
        link = EstimateGradientState(count, stored, radius, total, evidence, *values)
        return link if own is None else StatefulEstimateState(link, own)

    def init(params: PyTree) -> Any:
        count, total, zero = (jnp.zeros((), jnp.int32) for _ in range(3))
        nothing = Estimate(jnp.zeros(()), None, 0, evidence=zero)
        return pack(params, count, jnp.copy(data), total, nothing, estimator.init(params))

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        value_fn: Callable[..., Any] | None = None,
        data_axis: str | None = None,
        block_axis: str | None = None,
        link_estimate: tuple[Estimate, Any] | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, Any]:
        if value_fn is _Settings:
            raise _Settings(estimator, noise_key)
        link, own = _unpacked(state)
        if link_estimate is not None:
            found, own = link_estimate
            _check_handed_on(updates, found.grad)
        else:
            _refuse_unsafe_position()
            if (fun := default_fn if value_fn is None else value_fn) is None:
                raise TypeError(
                    "estimate_gradient needs the objective: pass value_fn= to it or to update. "
                    f"If your framework does not forward it: {_USE_THE_FUNCTION}"
                )
            if params is None:
                raise TypeError("estimate_gradient needs the params: update(None, state, params).")
            oracle = Oracle(fun, estimator, False, noise_key, data_axis, block_axis)
            found, own = oracle.checked_estimate(params, (), link.probe_key, link.probe_count, own)
        total = link.num_evaluations + found.evaluations
        return found.grad, pack(params, link.probe_count + 1, link.probe_key, total, found, own)

    return optax.GradientTransformationExtraArgs(init, update)
