"""The compiled programs of a direct `run`, and which of them takes the next steps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base import host
from shbjax._base.costs import PRODUCTS, bytes_in, has_layers
from shbjax._base.platforms import platform_of, tracing_for
from shbjax._base.staging import Trace
from shbjax._base.tracing import UNGUARDED
from shbjax._base.xla import LOW_MEMORY, options_for
from shbjax._data.feed import Window
from shbjax._drivers import placement
from shbjax._drivers.programs import Program
from shbjax._drivers.result import FAILURES, Result, without_states
from shbjax._run import loop, monitor, verdict
from shbjax._run.model import Inputs
from shbjax._run.plan import Plan
from shbjax._run.step import guarded
from shbjax._run.unguarded import SMALL_STATE_BYTES, blocks_for, unguarded
from shbjax._transforms.randomized import with_distinct_keys

_MAX_ROWS, _MAX_ROW_BYTES = 2**15, 2**20
#: Beside frozen leaves this many times as large, the guard costs too little to be worth a copy.
_MOSTLY_FROZEN = 10
#: The shortest and the longest chunk, and how much state makes it a second long.
_SECONDS, _BYTES_A_SECOND = (0.25, 1.5), 2**24
#: How many steps are tried, and then dropped, to learn why a run has not moved.
_TRIAL_STEPS = 16


class Compiled:
    """Programs that take any number of steps, up to what their rows of history can hold.

    Where the state is small and the step has no side effects, a run goes without the guard up to
    the first step that needs it. Which program takes a step never depends on the clock, since the
    two may round differently.
    """

    def __init__(
        self, plan: Plan, state: Result, inputs: Inputs, shardings: Any, donate: bool
    ) -> None:
        like = jax.tree.map(placement.abstract, (state, inputs))
        self._device = next(iter(state.step.sharding.device_set))
        self.platform = platform = platform_of(self._device)

        @functools.cache
        def trace(is_guarded: bool) -> Trace:
            with tracing_for(platform), UNGUARDED(not is_guarded):
                return loop.trace_step(plan, guarded if is_guarded else unguarded, *like)

        self._trace = trace
        size = bytes_in(state)
        small = not donate and bytes_in(inputs.frozen) / _MOSTLY_FROZEN <= size <= SMALL_STATE_BYTES
        first = self._trace(not small)
        self.speculative = small and not first.calls_out
        #: A callback may raise halfway, and then the state before the chunk must still be there.
        self.overwrites = not self.speculative and not first.contents.callbacks
        _, self.row, self.facts = first.output
        num_rows = int(np.clip(_MAX_ROW_BYTES // bytes_in(self.row), 1, _MAX_ROWS))
        self.longest = min(num_rows * plan.record_every, 2**31 - 1)
        # A speculative chunk first copies the state, so a large one needs longer to repay that.
        self.seconds = float(np.clip(self.speculative * size / _BYTES_A_SECOND, *_SECONDS))
        self._loop = loop.Loop(plan.record_every, num_rows, plan.stop is not None)
        most = len(jax.tree.leaves(inputs.data)[0]) if type(inputs.data) is Window else self.longest
        self._blocks = blocks_for(self._loop, first, self.facts, inputs, most)
        self._shardings = shardings
        self._has_radius = plan.has_radius(state)
        # On one large array, LOW_MEMORY would save nothing and slow the reductions.
        self._layered = self.platform == "cpu" and self._has_radius and has_layers(state.params)
        self._home = placement.home(state)
        self._programs: dict[bool, Program] = {}
        self.notes = self._program(not self.speculative).notes

    @property
    def guarded_step(self) -> Trace:
        """What identifies the run, whichever program takes its steps."""
        return self._trace(True)

    def _program(self, is_guarded: bool) -> Program:
        if is_guarded not in self._programs:
            trace, shardings = self._trace(is_guarded), self._shardings
            options: dict[str, Any] = {"donate_argnums": 1} if self.overwrites else {}
            lean = bool(self._layered and trace.contents.primitives & PRODUCTS)
            options["compiler_options"] = options_for(self._device) | (LOW_MEMORY if lean else {})
            own = self._loop if is_guarded else self._blocks
            chunk = functools.partial(_chunk, own, self._loop, self.row)

            def build(step: Any) -> Any:
                out = shardings, None
                return jax.jit(functools.partial(chunk, step), out_shardings=out, **options)

            settings = own, self.overwrites, lean, *jax.tree.leaves(shardings)
            program = self._programs[is_guarded] = Program(trace, build, *settings)
            program.consts = placement.beside(program.consts, self._home)
        return self._programs[is_guarded]

    def whole_blocks(self, count: int) -> int:
        """The fewest steps from `count` up of which a program drops none."""
        length = self._blocks.length if self.speculative and self._blocks.is_fixed else 1
        return -(-count // length) * length

    def advance(self, state: Result, inputs: Any, count: int, meanwhile: Any) -> tuple[Any, Any]:
        """Takes from 1 to `count` steps, as `Program.attempt`. The outputs are a state and rows.

        It calls `meanwhile()` before it waits for the device.
        """
        while self.speculative and not int(state.num_skipped):
            after, rows = self._program(False)(state, inputs, np.int32(count))
            meanwhile()
            if int(after.status) not in FAILURES:
                return (after, rows), None
            if count == 1:
                break
            reached = int(after.step) - int(state.step)
            count = reached if 0 < reached < count else max(min(reached, count) // 2, 1)
        return self._program(True).attempt(state, inputs, np.int32(count))

    def judged(self, state: Result, inputs: Any) -> Result:
        """The state with its verdict, which the host works out."""
        now = jax.tree.map(host.to_numpy, monitor.direct_survey(state.params, None))
        small, states = without_states(state._replace(params=None))
        before = jax.tree.map(host.to_numpy, small)
        seen = before.monitor
        # Only the guard sees whether a run that stands still is at a minimum or has stalled.
        if self.speculative and now.hash == seen.start_hash and before.step >= verdict.LEAST_STEPS:
            tried = self._program(True)(state, inputs, np.int32(_TRIAL_STEPS))[0]
            later = monitor.direct_survey(tried.params, None)
            if host.to_numpy(later.hash) == now.hash:  # or it is only about to move
                seen = seen._replace(pull=host.to_numpy(tried.monitor.pull))
        with np.errstate(all="ignore"):
            after = before._replace(params=state.params, monitor=seen)
            after = verdict.judged(np, after, now, self._has_radius)._replace(params=None)

        def changed(leaf: jax.Array, old: np.ndarray, new: Any) -> jax.Array:
            if new is old or new == old:
                return leaf
            new = np.asarray(new, leaf.dtype)
            return host.put(new, leaf.sharding) if leaf.committed else jnp.asarray(new)

        small = jax.tree.map(changed, small, before, after)
        return small._replace(params=state.params, **states)

    def replay(self, state: Result, inputs: Any, count: int) -> dict[str, Any]:
        """The rows of the next steps. It may overwrite the state."""
        rows = self._program(not self.speculative)(state, inputs, np.int32(count))[1]
        return jax.tree.map(host.to_numpy, rows)

    def placed(self, state: Result) -> Result:
        """A state from the host, in new buffers on the run's devices."""
        return placement.copied(placement.placed(state, self._shardings))


def _chunk(
    own: Any, rows: loop.Loop, row: Any, step: Any, consts: Any, state: Any, inputs: Any, count: Any
) -> tuple[Result, Any]:
    state = state._replace(opt_state=with_distinct_keys(state.opt_state))
    carry = jnp.int32(0), state, rows.empty_rows(row)
    return own.advance(functools.partial(step, consts), loop.Call(inputs, state.step, count), carry)
