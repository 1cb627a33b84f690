"""The loop of `run` on the device."""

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
from shbjax._drivers.result import Result, Status, without_states
from shbjax._run import monitor, verdict
from shbjax._run.budget import Length
from shbjax._run.history import Facts, first_row, rows_between
from shbjax._run.model import Inputs
from shbjax._run.plan import Plan
from shbjax._run.step import take_step
from shbjax._transforms.randomized import with_distinct_keys

_COUNTERS = "step", "num_evaluations", "status", "blind_steps"
#: Since the loop needs the hash, XLA takes it first, and keeps no copy of the start for it.
_GUARDS_COUNTERS = "num_skipped", "streak", "streak_evaluations", "mends", "pull", "start_hash"
#: Shuffling for one step at a time would add a fifth to the step of a small model.
_ROWS_AHEAD = 2**12
Step = Callable[[Result, Any, jax.Array], tuple[Any, ...]]


def _drawn_ahead(data: Batches, key: Any, axis: str | None, first: Any) -> Order:
    return data.order(keys.per_device(key, axis), first, max(_ROWS_AHEAD // data.batch_size, 1))


def trace_step(plan: Plan, state: Result, inputs: Inputs, *, guarded: bool) -> Trace:
    """The step of a direct call, as it is now."""
    if isinstance(inputs.data, Batches):
        order = jax.eval_shape(
            lambda data, key: _drawn_ahead(data, key, None, 0), inputs.data, state.key
        )
        inputs = inputs._replace(data=order._replace(data=inputs.data))
    step = functools.partial(take_step, plan, guarded, False)
    return Trace(step, state, inputs, jax.ShapeDtypeStruct((), np.int32))


class Loop(NamedTuple):
    """What the loop depends on, besides its step."""

    record_every: int
    num_rows: int
    stops: bool
    guarded: bool
    data_axis: str | None = None

    def _someone_is_running(self, status: jax.Array) -> Any:
        running = any_lane(status == Status.HEALTHY)
        if not (axes := manual_axes()):
            return running
        # Under pmap, a device that left alone would hang the others in the objective's collectives.
        # Agreeing costs an exchange each step, which only a stop rule repays.
        return lax.pmax(running.astype(jnp.int32), axes) > 0 if self.stops else True

    def advance(
        self, step: Step, row: PyTree, state: Result, inputs: Inputs, count: Any, start: Any
    ) -> tuple[Result, dict[str, PyTree]]:
        """Takes up to `count` steps. Returns the state, and history with a spare last row."""
        every, spare = self.record_every, self.num_rows
        state = state._replace(opt_state=with_distinct_keys(state.opt_state))
        # The spare last row takes the writes of steps that are not recorded.
        rows = varying_as(
            jax.tree.map(lambda x: lax.broadcast(lax.full_like(x, 0), (spare + 1,)), row), row
        )
        names = _COUNTERS + _GUARDS_COUNTERS * self.guarded
        pack, unpack = (functools.partial(f, names=names) for f in (_packed, _unpacked))

        def body(inputs: Inputs, carry: Any) -> tuple[jax.Array, Any, PyTree]:
            done, before, rows = carry
            now = start + done
            after, row, _ = step(unpack(before), inputs, now)
            index = done
            if every > 1:
                index = jnp.where(now % every == 0, now // every - first_row(start, every), spare)

            def write(column: jax.Array, entry: jax.Array) -> jax.Array:
                return lax.dynamic_update_index_in_dim(
                    column, entry, index, 0, allow_negative_indices=False
                )

            return done + 1, pack(after), jax.tree.map(write, rows, row)

        def up_to(end: Any, advance: Callable[[Any], Any], carry: Any) -> Any:
            def goes_on(carry: Any) -> Any:
                status = carry[1].step[names.index("status")]
                return (carry[0] < end) & self._someone_is_running(status)

            return lax.while_loop(goes_on, advance, carry)

        def block(carry: Any) -> Any:
            order = _drawn_ahead(inputs.data, state.key, self.data_axis, start + carry[0])
            end = carry[0] + jnp.minimum(count - carry[0], len(order.rows))
            return up_to(end, functools.partial(body, inputs._replace(data=order)), carry)

        each = block if isinstance(inputs.data, Batches) else functools.partial(body, inputs)
        _, packed, rows = up_to(count, each, (jnp.int32(0), pack(state), rows))
        return unpack(packed), rows


@jax.jit(static_argnames="names")
def _packed(state: Result, names: tuple[str, ...]) -> Result:
    """The counters that change as one vector in `step`, so that one kernel a step updates them."""
    fields = state._asdict() | state.monitor._asdict()
    vector = jnp.stack([fields[name] for name in names])
    return _with(state, dict.fromkeys(names) | {"step": vector})


@jax.jit(static_argnames="names")
def _unpacked(state: Result, names: tuple[str, ...]) -> Result:
    return _with(state, {name: state.step[i] for i, name in enumerate(names)})


def _with(state: Result, fields: dict[str, Any]) -> Result:
    inner = {name: fields.pop(name) for name in state.monitor._fields if name in fields}
    return state._replace(monitor=state.monitor._replace(**inner), **fields)


def run_traced(
    plan: Plan, state: Result, inputs: Inputs, length: Length, first: Any
) -> tuple[Result, Facts, int]:
    """A whole run inside the caller's program, from step `first`. It records only new rows.

    The int is the most steps that any lane can take.
    """
    start = state.step

    # It closes over the inputs, since `args` need not be arrays here, and takes only their order.
    def step(state: Result, order: Any, now: jax.Array) -> Any:
        data = order and order._replace(data=inputs.data)
        return take_step(plan, True, True, state, inputs._replace(data=data), now)

    def bare(order: Any) -> Any:
        return order and order._replace(data=None)

    axis = plan.oracle.data_axis
    order = None if inputs.data is None else _drawn_ahead(inputs.data, state.key, axis, start)

    while True:  # under shard_map, until the state's types are those that a step gives it
        traced = Trace(step, state, bare(order), start)
        before, state = state, varying_as(state, traced.output[0])
        if all(a is b for a, b in zip(*map(jax.tree.leaves, (before, state)), strict=True)):
            break
    (_, row, facts), every = traced.output, plan.record_every
    num_steps, most = length.steps(plan, facts, state, inputs, first)
    taken = first if isinstance(first, int) else 0
    num_rows = rows_between(taken, taken + most, every)
    loop = Loop(every, num_rows, plan.stop is not None, True, axis)
    state, rows = loop.advance(
        lambda state, given, now: traced(state, bare(given.data), now),
        row,
        state,
        inputs,
        num_steps,
        start,
    )
    rest, large = without_states(state)
    rest = _judged(rest, plan.has_radius(state), plan.oracle.block_axis)
    return rest._replace(**large, history=jax.tree.map(lambda x: x[:num_rows], rows)), facts, most


@jax.jit(static_argnums=(1, 2))
def _judged(state: Result, has_radius: bool, axis: str | None) -> Result:
    return verdict.judged(jnp, state, monitor.survey(state.params, None, axis), has_radius)
