"""A whole `run` inside the caller's program, as under `jit`, `vmap`, `pmap` or `sweep`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shbjax._base.costs import PRODUCTS, bytes_in, peak_bytes
from shbjax._base.platforms import by_platform, least_lanes
from shbjax._base.staging import Trace
from shbjax._base.tracing import UNGUARDED, as_carry, lane_count, manual_axes, varying_as
from shbjax._base.trees import PyTree, select
from shbjax._drivers import placement, statuses
from shbjax._drivers.result import Result, Status, without_states
from shbjax._run import monitor, verdict
from shbjax._run.budget import Length
from shbjax._run.history import Facts, rows_between
from shbjax._run.loop import Call, Carry, Loop, Step, on_any_device, with_order
from shbjax._run.model import Inputs
from shbjax._run.plan import Plan
from shbjax._run.step import attempt_step, guarded
from shbjax._run.unguarded import SMALL_STATE_BYTES, Blocks, blocks_for, open_blocks, unguarded
from shbjax._transforms.randomized import with_distinct_keys

#: The lanes of `vmap` go without the guard if their blocks, with nothing fused, need at most this.
_MOST_BYTES = 2**31


def run_traced(
    plan: Plan, state: Result, inputs: Inputs, length: Length, first: Any
) -> tuple[Result, Facts, int]:
    """The run from step `first`. It records only new rows.

    The int is the most steps that any lane can take.
    """
    placement.check_traceable(state.params)
    start, axis = state.step, plan.oracle.data_axis
    repeats = plan.stop is None and statuses.can_repeat()
    state = state._replace(opt_state=with_distinct_keys(state.opt_state))

    # It closes over the inputs, since `args` need not be arrays here, and takes only their order.
    def attempted(state: Result, order: Any, end: Any, now: jax.Array) -> Any:
        given = inputs._replace(data=order and order._replace(data=inputs.data), end=end)
        with UNGUARDED(repeats):
            return attempt_step(plan, not repeats, state, given, now)

    def only_order(given: Inputs) -> Any:
        return given.data and given.data._replace(data=None)

    order = only_order(with_order(inputs, state.key, axis, start, 1))
    while True:  # under shard_map, until the state's types are those that a step gives it
        trace, before = Trace(attempted, state, order, start, start), state
        if manual_axes():
            state = varying_as(state, jax.eval_shape(guarded, trace.output[0], state, start))
        if all(a is b for a, b in zip(*map(jax.tree.leaves, (before, state)), strict=True)):
            break

    def step(conclude: Any, state: Result, given: Inputs, now: jax.Array) -> Any:
        attempt, row, facts = trace(state, only_order(given), given.end, now)
        return conclude(attempt, state, now), row, facts

    (_, row, facts), every = trace.output, plan.record_every
    count, most = length.steps(plan, facts, state, inputs, first)
    taken = first if isinstance(first, int) else 0
    num_rows = rows_between(taken, taken + most, every)
    loop = Loop(every, num_rows, plan.stop is not None, axis, plan.oracle.block_axis)
    call = Call(inputs._replace(end=start + count), start, count)
    carry = jnp.int32(0), state, loop.empty_rows(row)
    bare = functools.partial(step, unguarded)

    blocks = blocks_for(loop, trace, facts, inputs, most)
    if repeats:
        state, rows = blocks.advance(bare, call, carry)
    else:
        if blocks.is_fixed and not trace.calls_out and bytes_in(state) <= SMALL_STATE_BYTES:
            speculated = functools.partial(_speculated, bare, call, begun := carry)
            on_cpu = open_blocks(loop, facts, inputs, most), least_lanes(state.params)
            carry = by_platform(
                lambda: speculated(*on_cpu) if _suits_a_cpu(trace) else begun,
                lambda: speculated(blocks, 1),
            )
        state, rows = loop.advance(functools.partial(step, guarded), call, carry)
    now = _survey(state, loop)
    rest, large = without_states(_doubted(state, now) if repeats else state)
    rest = _judged(rest, now, plan.has_radius(state))
    return rest._replace(**large, history=jax.tree.map(lambda x: x[:num_rows], rows)), facts, most


def _suits_a_cpu(step: Trace) -> bool:
    """Beside matrix products, the guard is too little of a step to repay compiling two loops.

    And devices that share an axis cannot leave an open block on their own.
    """
    return not (step.contents.primitives & PRODUCTS or manual_axes())


def _survey(state: Result, loop: Loop) -> monitor.Survey:
    return monitor.survey(state.params, None, loop.block_axis)


def _stands_still(state: Result, now: monitor.Survey) -> jax.Array:
    """Only the guard sees whether such a run is at a minimum or has stalled."""
    return (now.hash == state.monitor.start_hash) & (state.step >= verdict.LEAST_STEPS)


def _needs_guard(state: Result) -> jax.Array:
    return (state.status != Status.HEALTHY) | (state.num_skipped > 0)


def _doubted(state: Result, now: monitor.Survey) -> Result:
    """Has `sweep` repeat the run if it needs the guard. Till then, its parameters are finite."""
    statuses.repeat_if(_needs_guard(state) | _stands_still(state, now))
    return state._replace(params=_finite(state.params))


@jax.jit
def _finite(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), params)


def _speculated(step: Step, call: Call, carry: Carry, blocks: Blocks, least: int) -> Carry:
    """Takes unguarded blocks up to the first step that needs the guard, which it finds by halving.

    So which loop takes a step does not depend on where a call begins, and a run resumes exactly.
    It takes none with fewer than `least` lanes, or with so many that the blocks do not fit.
    """

    def tried(given: tuple[Any, Any, Carry]) -> tuple[Any, Any, Carry]:
        _, suspect, (done, state, rows) = given
        count = jnp.where(done < suspect, jnp.maximum((suspect - done) // 2, 1), blocks.length)
        count = jnp.minimum(count, call.count - done)
        reached, after, rows = blocks.take(step, call, count, (done, state, rows))
        still = on_any_device(_stands_still(after, _survey(after, blocks.loop)))
        failed = still | on_any_device(after.status == Status.NON_FINITE)
        done, state = select(failed, (done, state), (reached, after))
        over = still | (failed & (count == 1)) | on_any_device(_needs_guard(state))
        return over, jnp.where(failed, reached, suspect), (done, state, rows)

    start = as_carry(tried, (on_any_device(_needs_guard(carry[1])), jnp.int32(0), carry))
    once = Trace(tried, start)

    def all_blocks() -> Carry:
        return lax.while_loop(lambda x: ~x[0] & (x[2][0] < call.count), once, start)[2]

    # The count is a constant, so XLA keeps only one of the branches, and only its memory.
    most = max(_MOST_BYTES // peak_bytes(once.jaxpr, len(once.consts)), 1)
    lanes = lane_count(*lax.stop_gradient([*once.consts, *jax.tree.leaves(start)]))
    return lax.cond((least <= lanes) & (lanes <= most), all_blocks, lambda: start[2])


@jax.jit(static_argnums=2)
def _judged(state: Result, now: monitor.Survey, has_radius: bool) -> Result:
    return verdict.judged(jnp, state, now, has_radius)
