"""The loop of `run` on the device, with the guard at each step; and what any loop needs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shbjax._base import keys
from shbjax._base.staging import Trace
from shbjax._base.tracing import any_lane, manual_axes, varying_as
from shbjax._base.trees import PyTree
from shbjax._data.batches import Batches, Order
from shbjax._drivers.result import Result, Status
from shbjax._run.history import first_row
from shbjax._run.model import Inputs
from shbjax._run.plan import Plan
from shbjax._run.step import attempt_step

#: Since the loop needs the hash, XLA takes it first, and keeps no copy of the start for it.
_COUNTERS = (
    *("step", "num_evaluations", "status", "blind_steps", "num_skipped"),
    *("streak", "streak_evaluations", "mends", "pull", "start_hash"),
)
#: Shuffling for one step at a time would add a fifth to the step of a small model.
_ROWS_AHEAD = 2**12
#: `step(state, inputs, number)` gives what `guarded` or `unguarded` does, the row and the facts.
Step = Callable[[Result, Inputs, jax.Array], tuple[Any, ...]]
Rows = dict[str, PyTree]
#: How many of the call's steps are done, the state, and the rows.
Carry = tuple[Any, Result, Rows]


class Call(NamedTuple):
    """What stays the same throughout a loop."""

    inputs: Inputs
    start: Any
    count: Any


def steps_ahead(data: Any) -> int | None:
    """For how many steps `batches` shuffles at a time. It is None for any other data."""
    return max(_ROWS_AHEAD // data.batch_size, 1) if isinstance(data, Batches) else None


def with_order(inputs: Inputs, key: Any, axis: str | None, first: Any, count: Any) -> Inputs:
    """The inputs of `count` steps from `first` on. Only `batches` has anything to prepare."""
    if not isinstance(inputs.data, Batches):
        return inputs
    return inputs._replace(data=inputs.data.order(keys.per_device(key, axis), first, count))


def of_step(inputs: Inputs, step: Any) -> Inputs:
    """The inputs that a traced step takes, whose shapes do not depend on the loop."""
    return inputs._replace(data=inputs.data.only(step)) if type(inputs.data) is Order else inputs


def trace_step(plan: Plan, conclude: Any, state: Result, inputs: Inputs) -> Trace:
    """The step of a direct call, as it is now. `conclude` is `guarded` or `unguarded`."""
    if isinstance(data := inputs.data, Batches):
        order = jax.eval_shape(lambda data, key: data.order(key, 0, 1), data, state.key)
        inputs = inputs._replace(data=order._replace(data=data))

    def step(state: Result, inputs: Inputs, now: jax.Array) -> Any:
        attempt, row, facts = attempt_step(plan, False, state, inputs, now)
        return conclude(attempt, state, now), row, facts

    return Trace(step, state, inputs, jax.ShapeDtypeStruct((), np.int32))


def on_any_device(flag: Any) -> Any:
    """Whether the flag holds in any lane of `vmap`, on any device of `pmap` or `shard_map`."""
    flag, axes = any_lane(flag), manual_axes()
    return lax.pmax(flag.astype(jnp.int32), axes) > 0 if axes else flag


class Loop(NamedTuple):
    """What a loop depends on, besides its step."""

    record_every: int
    num_rows: int
    stops: bool
    data_axis: str | None = None
    block_axis: str | None = None

    def empty_rows(self, row: Rows) -> Rows:
        """A spare last row takes the writes of steps that are not recorded."""
        size = (self.num_rows + 1,)
        return varying_as(
            jax.tree.map(lambda x: lax.broadcast(lax.full_like(x, 0), size), row), row
        )

    def place(self, start: Any, now: Any) -> Any:
        """The row of step `now`, in a call that began at step `start`."""
        if (every := self.record_every) == 1:
            return now - start
        return jnp.where(now % every == 0, now // every - first_row(start, every), self.num_rows)

    def _someone_is_running(self, status: jax.Array) -> Any:
        # Under pmap, a device that left alone would hang the others in the objective's collectives.
        # Agreeing costs an exchange each step, which only a stop rule repays.
        if manual_axes() and not self.stops:
            return True
        return on_any_device(status == Status.HEALTHY)

    def advance(self, step: Step, call: Call, carry: Carry) -> tuple[Result, Rows]:
        """Takes guarded steps, until all of the call's are done or every lane has ended."""
        (inputs, start, count), (done, state, rows) = call, carry

        def body(inputs: Inputs, carry: Any) -> tuple[jax.Array, Any, Rows]:
            done, before, rows = carry
            now = start + done
            after, row, _ = step(_unpacked(before), of_step(inputs, now), now)
            return done + 1, _packed(after), written(rows, row, self.place(start, now))

        def up_to(end: Any, advance: Callable[[Any], Any], carry: Any) -> Any:
            def goes_on(carry: Any) -> Any:
                status = carry[1].step[_COUNTERS.index("status")]
                return (carry[0] < end) & self._someone_is_running(status)

            return lax.while_loop(goes_on, advance, carry)

        def block(carry: Any) -> Any:
            ordered = with_order(inputs, state.key, self.data_axis, start + carry[0], ahead)
            end = carry[0] + jnp.minimum(count - carry[0], len(ordered.data.rows))
            return up_to(end, functools.partial(body, ordered), carry)

        ahead = steps_ahead(inputs.data)
        each = block if ahead else functools.partial(body, inputs)
        _, packed, rows = up_to(count, each, (done, _packed(state), rows))
        return _unpacked(packed), rows


def written(rows: PyTree, row: PyTree, place: Any) -> PyTree:
    def write(column: jax.Array, entry: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(
            column, entry, place, 0, allow_negative_indices=False
        )

    return jax.tree.map(write, rows, row)


@jax.jit
def _packed(state: Result) -> Result:
    """The counters that change as one vector in `step`, so that one kernel a step updates them."""
    fields = state._asdict() | state.monitor._asdict()
    vector = jnp.stack([fields[name] for name in _COUNTERS])
    return _with(state, dict.fromkeys(_COUNTERS) | {"step": vector})


@jax.jit
def _unpacked(state: Result) -> Result:
    return _with(state, {name: state.step[i] for i, name in enumerate(_COUNTERS)})


def _with(state: Result, fields: dict[str, Any]) -> Result:
    inner = {name: fields.pop(name) for name in state.monitor._fields if name in fields}
    return state._replace(monitor=state.monitor._replace(**inner), **fields)
