"""Getting a step's estimate, and handing it to the optimizer as optax's contract asks."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from shbjax._base.repeatable import checked_trace
from shbjax._base.staging import Trace
from shbjax._base.trees import PyTree, widen
from shbjax._drivers.result import Result
from shbjax._estimators import objective
from shbjax._estimators.probing import Estimate
from shbjax._estimators.value_and_grad import gives_objective
from shbjax._run.plan import Plan
from shbjax._transforms.estimate_gradient import link_settings


class Proposal(NamedTuple):
    found: Estimate
    updates: PyTree
    opt_state: PyTree
    #: What the history calls `found.value`.
    value_name: str
    #: The objective at the parameters, if the step knows it; and a way to get it if not.
    value: jax.Array | None
    evaluate: Callable[[], jax.Array]
    #: Whether another try at the same parameters could go differently.
    is_random: bool
    calls_back: bool
    #: For each leaf of the updates, the leaf of `opt_state` that is the same array, if any.
    twins: tuple[int | None, ...]


def propose(
    plan: Plan, state: Result, args: tuple[Any, ...], step: Any, *, reuse: bool
) -> Proposal:
    """With `reuse`, nothing may differentiate the result; see `Trace.as_one_call`."""
    params, update, traces = state.params, plan.update, list[Trace]()
    args = plan.oracle.with_batch(plan.sample, args, state.key, step)

    def checked(name: str, owner: Any, fun: Callable[..., Any], *args: Any) -> Callable[..., Any]:
        traces.append(checked_trace(name, owner, fun, *args))
        return traces[-1].as_one_call if reuse else traces[-1]

    oracle, key, extra = plan.oracle, state.key, dict[str, Any]()
    if (link := plan.link(state.opt_state)) is not None:
        estimator, noise_key = link_settings(update, state.opt_state, params)
        oracle = dataclasses.replace(oracle, estimator=estimator, noise_key=noise_key)
        # A skipped step leaves the link's count alone, but the next must draw anew.
        key, step = link.probe_key, link.probe_count + state.num_skipped

    if callable(radius := getattr(oracle.estimator, "radius", None)):
        checked_trace("The radius", radius, radius, step)

    def probed(point: PyTree, *args: Any, **kwargs: Any) -> jax.Array:
        def call(point: PyTree, kwargs: Any) -> jax.Array:
            return objective.call(oracle.fun, False, point, *args, **kwargs)[0]

        if not traces:  # all of a step's probes have the same types
            calls.append(checked("The objective", oracle.fun, call, point, kwargs))
        return calls[0](point, kwargs)

    def differentiated(params: PyTree) -> tuple[jax.Array, PyTree]:
        found = oracle.estimate(params, args, key, step)
        return found.value, found.grad

    calls: list[Callable[..., Any]] = []
    if oracle.estimator is None:
        value, grad = checked("The objective", oracle.fun, differentiated, params)(params)
        found = Estimate(value, None, grad, 1, 1)
    else:
        found = dataclasses.replace(oracle, fun=probed).estimate(params, args, key, step)
    calls_back = bool(traces[0].contents.callbacks)
    if link is not None:
        extra["link_estimate"] = found
    for name in "data_axis", "block_axis":
        if getattr(oracle, name) is not None:
            extra[name] = getattr(oracle, name)

    # optax's line searches refuse an extra argument that this does not name.
    def value_fn(
        point: PyTree,
        data_axis: Any = None,
        block_axis: Any = None,
        link_estimate: Any = None,
        obj_fn: Any = None,
        **_: Any,
    ) -> jax.Array:
        return oracle.evaluate(point, args, key, step)[0]

    extra["obj_fn"] = lambda point: oracle.evaluate(point, args, key, step)[0]  # for Sophia

    def updated(value: jax.Array) -> tuple[PyTree, PyTree]:
        given = {"value": value, "grad": found.grad, "value_fn": value_fn, **extra}
        return update(found.grad, state.opt_state, params, **given)

    given_value = checked("The optimizer", plan.optimizer.update, updated, found.value)
    exact, spent = gives_objective(oracle.estimator), found.evaluations
    value = found.value if exact else None
    if value is None and traces[-1].reads(0):  # the probes' mean would mislead a line search
        value, spent = widen(value_fn(params)), spent + 1
    updates, opt_state = given_value(found.value if value is None else value)
    spent += sum(n for _, n in optax.tree.get_all_with_path(opt_state, "num_linesearch_steps"))
    outputs, count = traces[-1].jaxpr.outvars, len(jax.tree.leaves(updates))
    places = {id(var): i for i, var in enumerate(outputs[count:])}
    return Proposal(
        found._replace(evaluations=spent),
        updates,
        opt_state,
        "value" if exact else "probe_mean",
        value,
        lambda: widen(value_fn(params)),
        any([plan.sample, oracle.estimator, oracle.noise_key, calls_back]),
        calls_back,
        tuple(places.get(id(var)) for var in outputs[:count]),
    )
