"""The rows that a run records."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from shbjax._base.tracing import concrete, is_traced, only_when
from shbjax._base.trees import blank, inner, wide_dtype, widen
from shbjax._drivers.result import FAILURES, Result
from shbjax._run.model import Inputs, as_columns, metrics_of
from shbjax._run.plan import MAX_COUNT, Plan, Reader
from shbjax._run.propose import Cost, Proposal


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Facts:
    """What tracing a step shows."""

    cost: Cost
    #: The evaluations that a recorded step makes beyond that.
    row_cost: int
    #: The columns that come from `validate`.
    validated: tuple[str, ...]
    #: The column of the estimate's value.
    value_name: str


def first_row(step: Any, record_every: int) -> Any:
    """How many recorded steps come before this one."""
    return -(-step // record_every)


def rows_between(start: int, end: int, record_every: int) -> int:
    """How many of the steps from `start` up to `end` are recorded."""
    return max(first_row(end, record_every) - first_row(start, record_every), 0)


def _field(name: str, before: Any, after: Any) -> Any:
    def within(path: Any, *containers: str) -> bool:
        return len(path) > 1 and getattr(path[-2], "name", None) in containers

    def found(opt_state: Any) -> list[Any]:
        paths = optax.tree.get_all_with_path(opt_state, name)
        return [(path, x) for path, x in paths if not within(path, "hyperparams_states")]

    # inject_hyperparams and heavy_ball() store a setting during the step that uses it.
    pairs = zip(found(before), found(after), strict=True)
    fields = [(within(path, "hyperparams", "rates"), old, new) for (path, old), (_, new) in pairs]
    # A field beside an injected setting of its name, as in reduce_on_stationarity, is the one used.
    values = [old for injected, old, _ in fields if not injected] or [new for *_, new in fields]
    if len(values) > 1:
        raise ValueError(
            f"The optimizer's state has {len(values)} fields named {name!r}. To record one, pass "
            "a dict from a name to a function of (params, opt_state)."
        )
    if not values or values[0] is None:
        raise ValueError(
            f"Cannot record {name!r}. Use 'value', 'params', 'grad_norm', 'evaluations', an "
            "estimator's 'radius', a field of the optimizer's state, or a dict from names to "
            "functions of (params, opt_state)."
        )
    return values[0]


def _entries(
    plan: Plan, state: Result, inputs: Inputs, step: Any, special: Any, after: Any
) -> dict[str, Any]:
    """What `record` asks for, at the start of a step. `special` gives the step's own numbers."""

    def read(name: str, reader: Reader | None) -> Any:
        if reader is not None:
            return reader(plan.model.split.whole(state.params, inputs.frozen), state.opt_state)
        if name in special:
            return special[name]()
        if name == "params":
            return state.params
        if name == "evaluations":  # within an unguarded block, the count can wrap around
            return jnp.where(state.num_evaluations < 0, MAX_COUNT, state.num_evaluations)
        if name == "radius" and plan.has_radius(state):
            given = state.params, state.opt_state, state.estimator_state, step
            return jnp.asarray(plan.radius(*given), float)
        return _field(name, state.opt_state, after)

    return {name: read(name, reader) for name, reader in plan.record}


def _validation(plan: Plan, state: Result, inputs: Inputs) -> dict[str, Any]:
    if plan.validate is None:
        return {}
    params = plan.model.split.whole(state.params, inputs.frozen)
    output = plan.validate(params, *[state.model_state] * plan.model.has_state)
    # As floats, so that the rows in between can be NaN.
    return jax.tree.map(lambda x: x.astype(wide_dtype(x)), as_columns(output, "validation"))


def _joined(own: dict[str, Any], *others: dict[str, Any]) -> dict[str, Any]:
    row = dict(own)
    for name, entry in (pair for part in others for pair in part.items()):
        if name in row or name in ("step", "final", "value", "probe_mean"):
            raise ValueError(f"The history already has a use for {name!r}. Rename that metric.")
        row[name] = entry
    return row


def row_of(
    plan: Plan, state: Result, inputs: Inputs, proposal: Proposal, step: Any
) -> tuple[dict[str, Any], Any, Facts]:
    """A step's row, and the evaluations that it cost."""
    grad, value = proposal.found.grad, proposal.value
    special = {
        "value": proposal.evaluate if value is None else lambda: value,
        "grad_norm": lambda: jnp.sqrt(inner(grad, grad, plan.oracle.block_axis)),
        proposal.value_name: lambda: proposal.found.value,
    }

    def periodic(every: int, make: Any) -> dict[str, Any]:
        return only_when(step % every == 0, make) if every > 1 else make()

    own = {proposal.value_name: proposal.found.value}
    if plan.record:
        entries = functools.partial(
            _entries, plan, state, inputs, step, special, proposal.opt_state
        )
        own |= periodic(plan.record_every, entries)
    validation = periodic(plan.validate_every, lambda: _validation(plan, state, inputs))
    cost = int(("value", None) in plan.record and value is None)
    spent = (step % plan.record_every == 0).astype(jnp.int32) if cost else 0
    facts = Facts(proposal.cost, cost, tuple(validation), proposal.value_name)
    return _joined(own, proposal.metrics, validation), spent, facts


def final_row(plan: Plan, state: Result, inputs: Inputs) -> dict[str, Any]:
    """The entries at the final parameters, for one evaluation. It has no `grad_norm`."""
    value, outputs = plan.evaluate(state, inputs)
    special = {name: lambda: widen(value) for name in ("value", "probe_mean")}
    known = special | {"grad_norm": lambda: None}
    row = _entries(plan, state, inputs, state.step, known, state.opt_state)
    row |= metrics_of(outputs, plan.oracle.data_axis) | _validation(plan, state, inputs)
    return row | {name: read() for name, read in special.items()}


def with_final_row(result: Result, row: dict[str, Any], step: Any) -> Result:
    """The history gains a column `"final"`, by which a continued run knows to drop that row."""
    xp: Any = jnp if is_traced() else np
    sound = xp.asarray(result.monitor.ending) < min(FAILURES)

    def extended(column: Any, entry: Any) -> Any:
        entry = blank(column.dtype) if entry is None else xp.asarray(entry, column.dtype)
        return xp.concatenate([column, xp.where(sound, entry, blank(column.dtype))[None]])

    steps = xp.concatenate([result.history["step"], xp.asarray(step, np.int32)[None]])
    history = {
        name: steps if name == "step" else jax.tree.map(extended, column, row[name])
        for name, column in result.history.items()
    }
    history["final"] = xp.arange(len(steps)) == len(steps) - 1
    return result._replace(history=history, num_evaluations=result.num_evaluations + 1)


def to_continue(result: Result) -> dict[str, Any]:
    """The history without its final row, and if possible the blank rows that `jit` reserved."""
    rows = result.history
    if "final" in rows:
        rows = {k: jax.tree.map(lambda x: x[:-1], v) for k, v in rows.items() if k != "final"}
    known = [concrete(x) for x in (rows.get("step"), result.step, result.status)]
    if "step" not in rows or any(x is None for x in known) or int(result.status) in FAILURES:
        return rows
    steps = np.append(rows["step"], result.step)
    taken = steps[:-1] < np.minimum.accumulate(steps[:0:-1])[::-1]
    return rows if taken.all() else jax.tree.map(lambda x: x[taken], rows)


def completed(
    result: Result, plan: Plan, facts: Facts, start: Any, was_running: Any, earlier: Any
) -> Result:
    """The result with its rows numbered, blank where they hold nothing, and after the earlier."""
    xp: Any = jnp if is_traced() else np
    rows, every = dict(result.history), plan.record_every
    count = len(jax.tree.leaves(rows)[0])
    steps = (first_row(start, every) + xp.arange(count, dtype=np.int32)) * every
    # The step that failed has a row, though it was not completed.
    ending = xp.asarray(result.monitor.ending)
    end = xp.asarray(result.step) + ((ending >= min(FAILURES)) & was_running).astype(np.int32)

    def only(kept: Any, columns: Any) -> Any:
        def blanked(column: Any) -> Any:
            return xp.where(kept.reshape(-1, *[1] * (column.ndim - 1)), column, blank(column.dtype))

        return jax.tree.map(blanked, columns) if is_traced() or not kept.all() else columns

    rows |= {name: only(steps % plan.validate_every == 0, rows[name]) for name in facts.validated}
    history = {"step": steps, **only(steps < end, rows)}
    if earlier:
        history = jax.tree.map(lambda *columns: xp.concatenate(columns), earlier, history)
    return result._replace(history=history)


def check_continues(earlier: dict[str, Any], row: dict[str, Any]) -> None:
    if earlier and earlier.keys() != {"step", *row}:
        raise ValueError(
            f"The result recorded {sorted(earlier)}, but this call records {sorted(['step', *row])}"
            ". Record the same, or drop the old rows with result._replace(history={})."
        )
