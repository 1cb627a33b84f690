"""The rows that a run records."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from shbjax._base.tracing import is_traced, only_when
from shbjax._base.trees import blank, inner
from shbjax._drivers.result import FAILURES, Result
from shbjax._run.plan import Plan
from shbjax._run.propose import Proposal


def first_row(step: Any, record_every: int) -> Any:
    """How many recorded steps come before this one."""
    return -(-step // record_every)


def _field(name: str, before: Any, after: Any) -> Any:
    def within(path: Any, container: str) -> bool:
        return len(path) > 1 and getattr(path[-2], "name", None) == container

    def found(opt_state: Any) -> list[Any]:
        paths = optax.tree.get_all_with_path(opt_state, name)
        return [(path, x) for path, x in paths if not within(path, "hyperparams_states")]

    # inject_hyperparams stores a schedule's value during the step that uses it.
    pairs = zip(found(before), found(after), strict=True)
    fields = [(within(path, "hyperparams"), old, new) for (path, old), (_, new) in pairs]
    # A field beside an injected setting of its name, as in reduce_on_stationarity, is the one used.
    values = [old for injected, old, _ in fields if not injected] or [new for *_, new in fields]
    if len(values) > 1:
        raise ValueError(
            f"The optimizer's state has {len(values)} fields named {name!r}. To record one, pass "
            "a dict from a name to a function of (params, opt_state)."
        )
    if not values or values[0] is None:
        raise ValueError(
            f"Cannot record {name!r}. Use 'value', 'params', 'grad_norm', a field of the "
            "optimizer's state, or a dict from names to functions of (params, opt_state)."
        )
    return values[0]


def row_of(plan: Plan, state: Result, proposal: Proposal, step: Any) -> tuple[dict[str, Any], Any]:
    """A step's row, and the evaluations that it cost."""

    def read(name: str) -> Any:
        if name == "value":
            return proposal.evaluate() if proposal.value is None else proposal.value
        if name == "params":
            return state.params
        if name == "grad_norm":
            grad = proposal.found.grad
            return jnp.sqrt(inner(grad, grad, plan.oracle.block_axis))
        return _field(name, state.opt_state, proposal.opt_state)

    def extras() -> dict[str, Any]:
        return {
            name: reader(state.params, state.opt_state) if reader else read(name)
            for name, reader in plan.record
            if name != proposal.value_name
        }

    due = step % plan.record_every == 0 if plan.record and plan.record_every > 1 else np.True_
    row = only_when(due, extras) if plan.record and plan.record_every > 1 else extras()
    evaluated = ("value", None) in plan.record and proposal.value is None
    return {proposal.value_name: proposal.found.value, **row}, due.astype(
        jnp.int32
    ) if evaluated else 0


def completed(result: Result, start: Any, was_running: Any, every: int, earlier: Any) -> Result:
    """The result with its rows numbered, blank after its end, and following the earlier ones."""
    xp: Any = jnp if is_traced() else np
    rows = result.history
    steps = (
        first_row(start, every) + xp.arange(len(jax.tree.leaves(rows)[0]), dtype=np.int32)
    ) * every
    # The step that failed has a row, though it was not completed.
    ending = xp.asarray(result.monitor.ending)
    end = xp.asarray(result.step) + ((ending >= min(FAILURES)) & was_running).astype(np.int32)

    def blanked(column: Any) -> Any:
        taken = (steps < end).reshape(-1, *[1] * (column.ndim - 1))
        return xp.where(taken, column, blank(column.dtype))

    if is_traced() or (steps >= end).any():
        rows = jax.tree.map(blanked, rows)
    history = {"step": steps, **rows}
    if earlier:
        history = jax.tree.map(lambda *columns: xp.concatenate(columns), earlier, history)
    return result._replace(history=history)


def check_continues(earlier: dict[str, Any], row: dict[str, Any]) -> None:
    if earlier and earlier.keys() != {"step", *row}:
        raise ValueError(
            f"The result recorded {sorted(earlier)}, but this call records {sorted(['step', *row])}"
            ". Record the same, or drop the old rows with result._replace(history={})."
        )
