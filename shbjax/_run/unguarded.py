"""Steps without the guard, in blocks. Whoever takes them must be able to take them back.

A step only moves the state and leaves a note, and the run's bookkeeping follows after the block.
If the notes or the parameters show anything but ordinary steps, the status becomes `NON_FINITE`,
which here means that the guard is needed.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shbjax._base import xla
from shbjax._base.ahead import fixed_loop
from shbjax._base.costs import accelerator_seconds
from shbjax._base.staging import Trace
from shbjax._base.tracing import any_lane, as_carry, packing, while_loop
from shbjax._base.trees import PyTree, flatten
from shbjax._drivers.result import Result, Status, without_states
from shbjax._estimators import resolution
from shbjax._run import monitor
from shbjax._run.history import Facts
from shbjax._run.loop import (
    Call,
    Carry,
    Loop,
    Rows,
    Step,
    of_step,
    steps_ahead,
    with_order,
    written,
)
from shbjax._run.model import Inputs
from shbjax._run.plan import MAX_COUNT
from shbjax._run.step import Attempt, blind_steps, moved
from shbjax._transforms.reduce import unchecked_velocities

#: Up to this size, a second copy of the state is worth a faster step.
SMALL_STATE_BYTES = 2**27
#: The steps in a block that can end at any of them.
_OPEN_LENGTH = 256
#: On an accelerator, steps that are quick enough go in blocks of a fixed length, within these
#: limits. A call's last block is filled up with steps that are dropped, so it must be short.
_FIXED_LENGTHS, _FIXED_SECONDS = (32, 128), 0.02
#: XLA would dissolve a loop of one pass, and might then round it differently.
_LEAST = 2
#: A note's code is the estimate's evidence, which is under both of these; or one of them.
_UNUSABLE, _STOPS = 2, 4
_MOVING = "params", "opt_state", "estimator_state", "model_state", "num_evaluations"


class _Note(NamedTuple):
    value: jax.Array
    code: jax.Array  # in the value's dtype, so that one write stores both
    radius: jax.Array | None


@jax.jit
def unguarded(attempt: Attempt, state: Result, step: Any) -> tuple[list[PyTree], _Note]:
    """The fields that a step moves, and its note."""
    found, radius = attempt.found, attempt.radius
    params = moved(state, attempt.updates, xla.after((found.value, attempt.opt_state), step))[0]
    if attempt.checks_gradient:  # with no pass of its own, and even if the optimizer hides it
        params = jax.tree.map(
            lambda x, g: jnp.where(jnp.isfinite(g), x, g.astype(x.dtype)), params, found.grad
        )
    spent = jnp.asarray(found.evaluations + attempt.recording, jnp.int32)
    code = found.evidence
    if attempt.stop is not None:
        code += jnp.where(attempt.stop, _STOPS, 0)
    code = jnp.where(attempt.is_usable(state), code, _UNUSABLE).astype(found.value.dtype)
    radius = None if radius is None else jnp.asarray(radius, state.monitor.radius.dtype)
    moving = [params, attempt.next_opt_state(state), *attempt.carried]
    return [*moving, state.num_evaluations + spent], _Note(found.value, code, radius)


def _fixed_length(step: Trace, most: int) -> int | None:
    """The length of an accelerator's blocks, for calls of `most` steps; or None for a slow step."""
    shortest, longest = _FIXED_LENGTHS
    if step.platform == "cpu" or jax.config.jax_disable_jit:
        return None
    seconds = accelerator_seconds(step.jaxpr, _FIXED_SECONDS / shortest)
    if math.isinf(seconds):
        return None
    while longest * seconds > _FIXED_SECONDS:
        longest //= 2
    return math.ceil(most / max(math.ceil(most / longest), 1))


def _open_loop(body: Any, state: Any, sink: Any, count: Any, length: int) -> tuple[Any, ...]:
    """As `fixed_loop`, but it ends after `count` passes, or once no lane's note is ordinary."""
    likes, structure = flatten(jax.eval_shape(body, state, sink, np.int32(0))[2])
    pack, unpack = packing(likes)

    def one_pass(carry: Any) -> Any:
        i, _, state, sink, notes = carry
        state, sink, note = body(state, sink, i)
        notes = written(notes, pack(jax.tree.leaves(note)), i)
        return i + 1, any_lane(note.code < _UNUSABLE), state, sink, notes

    empty = [lax.broadcast(x, (length,)) for x in pack([lax.full_like(x, 0) for x in likes])]
    carry = jnp.int32(0), jnp.bool(True), state, sink, empty
    count, _, state, sink, notes = while_loop(lambda x: (x[0] < count) & x[1], one_pass, carry)
    return count, state, sink, structure.unflatten(jax.vmap(unpack)(notes))


@jax.jit
def _tallied(
    state: Result, evaluations: Any, fault: Any, notes: _Note, first: Any, count: Any
) -> Result:
    """The bookkeeping of a block. `state` is from before it, and holds no large array."""
    number = np.arange(len(notes.code), dtype=np.int32)
    event = jnp.min(jnp.where((number < count) & (notes.code >= _UNUSABLE), number, count))
    stopped = jnp.any((number == event) & (notes.code > _UNUSABLE))
    # An open loop ends at a stop. A fixed one has gone too far, unless that was its last step.
    taken = event + stopped.astype(jnp.int32)
    sound = (state.status == Status.HEALTHY) & (taken == count) & (fault == resolution.NONE)
    status = jnp.where(sound, jnp.where(stopped, Status.STOPPED, Status.HEALTHY), Status.NON_FINITE)
    evidence = jnp.where(notes.code > _UNUSABLE, notes.code - _STOPS, notes.code).astype(jnp.int32)
    evidence = jnp.where(number < taken, evidence, 0)
    seen = state.monitor
    seen = seen._replace(values=monitor.with_values(seen, notes.value, first, count))
    if notes.radius is not None:
        seen = seen._replace(radius=notes.radius)
    return state._replace(
        step=state.step + taken,
        num_evaluations=jnp.where(evaluations < state.num_evaluations, MAX_COUNT, evaluations),
        status=status.astype(jnp.int32),
        blind_steps=blind_steps(
            state.blind_steps, jnp.any(evidence > 0), jnp.sum(evidence, dtype=jnp.int32)
        ),
        monitor=seen,
    )


class Blocks(NamedTuple):
    """How a run's unguarded steps are grouped."""

    loop: Loop
    length: int
    is_fixed: bool
    value_name: str

    def take(self, step: Step, call: Call, count: Any, carry: Carry) -> Carry:
        """One block, of `count` steps."""
        (inputs, start, _), (done, state, rows), loop = call, carry, self.loop
        first, others = start + done, {k: v for k, v in rows.items() if k != self.value_name}
        inputs = with_order(inputs, state.key, loop.data_axis, first, self.length)

        def place(i: Any) -> Any:
            return jnp.where(i < count, loop.place(start, first + i), loop.num_rows)

        def body(moving: Any, others: Rows, i: Any) -> Any:
            before = state._replace(**dict(zip(_MOVING, moving, strict=True)))
            (moving, note), row, _ = step(before, of_step(inputs, first + i), first + i)
            return moving, written(others, {name: row[name] for name in others}, place(i)), note

        moving = [getattr(state, name) for name in _MOVING]
        if self.is_fixed:
            moving, others = as_carry(lambda x: body(*x, np.int32(0))[:2], (moving, others))
            moving, others, notes = fixed_loop(body, moving, others, count, self.length)
        else:
            count, moving, others, notes = _open_loop(body, moving, others, count, self.length)
        *large, evaluations = moving
        small = without_states(state._replace(params=None))[0]
        radius = None if notes.radius is None else notes.radius[count - 1]
        fault = resolution.fault(large[0], radius)
        if velocities := unchecked_velocities(large[1]):
            fault = jnp.maximum(fault, resolution.fault(velocities))
        if loop.block_axis is not None:
            fault = lax.pmax(fault, loop.block_axis)
        state = _tallied(small, evaluations, fault, notes._replace(radius=radius), first, count)
        values = rows[self.value_name].at[place(np.arange(self.length, dtype=np.int32))]
        values = values.set(notes.value, mode="promise_in_bounds", wrap_negative_indices=False)
        state = state._replace(**dict(zip(_MOVING[:-1], large, strict=True)))
        return done + count, state, others | {self.value_name: values}

    def advance(self, step: Step, call: Call, carry: Carry) -> tuple[Result, Rows]:
        """Takes blocks, until all of the call's steps are done or no lane is healthy."""

        def goes_on(carry: Any) -> Any:
            return (carry[0] < call.count) & any_lane(carry[1].status == Status.HEALTHY)

        def block(carry: Any) -> Any:
            return self.take(step, call, jnp.minimum(call.count - carry[0], self.length), carry)

        return lax.while_loop(goes_on, block, carry)[1:]


def open_blocks(loop: Loop, facts: Facts, inputs: Inputs, most: int) -> Blocks:
    """Blocks that can end at any step, for calls of up to `most` steps."""
    ahead = max(steps_ahead(inputs.data) or _OPEN_LENGTH, _FIXED_LENGTHS[0])
    return Blocks(loop, max(min(ahead, _OPEN_LENGTH, most), _LEAST), False, facts.value_name)


def blocks_for(loop: Loop, step: Trace, facts: Facts, inputs: Inputs, most: int) -> Blocks:
    """The blocks that suit the step's platform and cost."""
    if (fixed := _fixed_length(step, most)) is None:
        return open_blocks(loop, facts, inputs, most)
    return Blocks(loop, max(fixed, _LEAST), True, facts.value_name)
