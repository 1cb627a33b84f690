"""The compiled programs of a direct `run`, and which of them takes the next steps."""

import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base import host, jaxprs
from shbjax._base.staging import Trace
from shbjax._base.trees import PyTree
from shbjax._base.xla import LOW_MEMORY, on_cpu
from shbjax._drivers import placement
from shbjax._drivers.programs import Program
from shbjax._drivers.result import FAILURES, Result, without_states
from shbjax._run import loop, monitor, verdict
from shbjax._run.model import Inputs
from shbjax._run.plan import Plan

_MAX_ROWS, _MAX_ROW_BYTES = 2**15, 2**20
#: Up to this size, a second copy of the state is worth a faster step.
_SMALL_STATE_BYTES = 2**27
#: Beside frozen leaves this many times as large, the guard costs too little to be worth a copy.
_MOSTLY_FROZEN = 10
#: The shortest and the longest chunk, and how much state makes it a second long.
_SECONDS, _BYTES_A_SECOND = (0.25, 1.5), 2**24
#: How many steps are tried, and then dropped, to learn why a run has not moved.
_TRIAL_STEPS = 16

_PRODUCTS = {"dot_general", "conv_general_dilated"}


class Compiled:
    """Programs that take any number of steps, up to what their rows of history can hold.

    The guard costs a pass over the parameters. So where the state is small and the step has no side
    effects, a run goes without it up to the first step that needs it. Which program takes a step
    never depends on the clock, since the two may round differently.
    """

    def __init__(
        self, plan: Plan, state: Result, inputs: Inputs, shardings: Any, donate: bool
    ) -> None:
        like = jax.tree.map(placement.abstract, (state, inputs))
        self._trace = functools.cache(lambda guarded: loop.trace_step(plan, *like, guarded=guarded))
        size = _bytes(state)
        small = not donate and _bytes(inputs.frozen) / _MOSTLY_FROZEN <= size <= _SMALL_STATE_BYTES
        first = self._trace(not small)
        self.speculative = small and not first.calls_out
        #: A callback may raise halfway, and then the state before the chunk must still be there.
        self.overwrites = not self.speculative and not first.contents.callbacks
        _, self.row, self.facts = first.output
        num_rows = int(np.clip(_MAX_ROW_BYTES // _bytes(self.row), 1, _MAX_ROWS))
        self.longest = min(num_rows * plan.record_every, 2**31 - 1)
        # A speculative chunk first copies the state, so a large one needs longer to repay that.
        self.seconds = float(np.clip(self.speculative * size / _BYTES_A_SECOND, *_SECONDS))
        self._loop = loop.Loop(plan.record_every, num_rows, plan.stop is not None, guarded=True)
        self._shardings = shardings
        self._has_radius = plan.has_radius(state)
        self._layered = on_cpu() and self._has_radius and _has_layers(state.params)
        self._home = placement.home(state)
        self._programs: dict[bool, Program] = {}
        self._surveyed: Any = lambda: None, None
        self.notes = self._program(not self.speculative).notes

    @property
    def guarded_step(self) -> Trace:
        """What identifies the run, whichever program takes its steps."""
        return self._trace(True)

    def _program(self, guarded: bool) -> Program:
        if guarded not in self._programs:
            trace, shardings = self._trace(guarded), self._shardings
            options: dict[str, Any] = {"donate_argnums": 1} if guarded and self.overwrites else {}
            if lean := bool(self._layered and trace.contents.primitives & _PRODUCTS):
                options["compiler_options"] = LOW_MEMORY
            own = self._loop._replace(guarded=guarded)
            chunk = functools.partial(_chunk, own, self.row)

            def build(step: Any) -> Any:
                out = shardings, None
                return jax.jit(functools.partial(chunk, step), out_shardings=out, **options)

            settings = own, self.overwrites, lean, *jax.tree.leaves(shardings)
            program = self._programs[guarded] = Program(trace, build, *settings)
            program.consts = placement.beside(program.consts, self._home)
        return self._programs[guarded]

    def advance(self, state: Result, inputs: Any, count: int, meanwhile: Any) -> tuple[Any, Any]:
        """Takes from 1 to `count` steps, as `Program.attempt`. The outputs are a state and rows.

        It calls `meanwhile()` before it waits for the device.
        """
        while self.speculative and not int(state.num_skipped):
            after, rows = self._program(False)(state, inputs, np.int32(count))
            meanwhile()
            if not int(self._survey(after).fault) and int(after.status) not in FAILURES:
                return (after, rows), None
            if count == 1:
                break
            count = max(min(count, int(after.step) - int(state.step) + 1) // 2, 1)
        return self._program(True).attempt(state, inputs, np.int32(count))

    def _survey(self, state: Result) -> monitor.Survey:
        if self._surveyed[0]() is not state.step:
            radius = state.monitor.radius if self._has_radius else None
            self._surveyed = weakref.ref(state.step), monitor.direct_survey(state.params, radius)
        return self._surveyed[1]

    def judged(self, state: Result, inputs: Any) -> Result:
        """The state with its verdict, which the host works out."""
        now = jax.tree.map(host.to_numpy, self._survey(state))
        small, states = without_states(state._replace(params=None))
        before = jax.tree.map(host.to_numpy, small)
        seen = before.monitor
        # Only the guard sees whether a run that stands still is at a minimum or has stalled.
        if self.speculative and now.hash == seen.start_hash and before.step >= verdict.LEAST_STEPS:
            tried = self._program(True)(state, inputs, np.int32(_TRIAL_STEPS))[0]
            if host.to_numpy(self._survey(tried).hash) == now.hash:  # or it is only about to move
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
    own: loop.Loop, row: Any, step: Any, consts: Any, state: Any, inputs: Any, count: Any
) -> tuple[Result, Any]:
    return own.advance(functools.partial(step, consts), row, state, inputs, count, state.step)


def _has_layers(params: PyTree) -> bool:
    """On one large array, LOW_MEMORY would save nothing and slow the reductions."""
    return 2 * max(map(_bytes, jax.tree.leaves(params)), default=0) < _bytes(params)


def _bytes(tree: PyTree) -> int:
    return sum(map(jaxprs.size_in_bytes, jax.tree.leaves(tree)))
