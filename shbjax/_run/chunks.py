"""A direct `run`: the compiled loop in short chunks, between which the host reports and saves."""

import time
from typing import Any, NamedTuple

import jax
import numpy as np

from shbjax._base import host
from shbjax._base.keys import KeyLike
from shbjax._base.trees import PyTree
from shbjax._drivers import placement
from shbjax._drivers.result import FAILURES, Result, Status
from shbjax._run import history, verdict
from shbjax._run.compiled import Compiled
from shbjax._run.file import RunFile
from shbjax._run.history import first_row
from shbjax._run.plan import Plan
from shbjax._run.start import begin
from shbjax._storage.files import CheckpointError, PathLike


class _Reached(NamedTuple):
    """Replaced in one move, so that an interrupt cannot leave it half updated."""

    state: Result
    step: int
    ending: int
    parts: int  # how many of the history's parts belong to it


class RunJob:
    """Runs from `params`, or from the checkpoint at `path`."""

    unit, defers_interrupt = "step", True
    remedy = "The exception's `result` holds the work so far: pass it as `params` to continue."

    def __init__(
        self,
        plan: Plan,
        params: PyTree,
        key: KeyLike | None,
        args: tuple[Any, ...],
        num_steps: int,
        donate: bool,
        path: PathLike | None,
    ) -> None:
        state, is_new = begin(plan, params, key)
        self._asked = placement.shardings(state, args)
        self._shardings = shardings = jax.tree.map(placement.automatic, self._asked)
        state = placement.placed(state, shardings)
        if shardings != self._asked:
            args = jax.tree.map(
                lambda x: host.put(x, placement.automatic(x.sharding)) if x.committed else x, args
            )
        self._args, self._every, self.total = args, plan.record_every, num_steps
        self.shared = host.spans_hosts(state)
        self._compiled = compiled = Compiled(plan, state, args, shardings, donate)
        self._earlier = params.history if isinstance(params, Result) else {}
        history.check_continues(self._earlier, compiled.row)
        self._start, self._was_running = int(state.step), int(state.status) not in FAILURES
        self._parts = [jax.tree.map(lambda x: np.empty((0, *x.shape), x.dtype), compiled.row)]

        self._file, stored = None, None
        if path is not None:
            self._file = RunFile(path, plan, compiled, state, args)
            stored = self._file.open(state)
        if stored is not None:
            if int(stored.step) > self._start + num_steps:
                raise CheckpointError(
                    f"{path} is already at step {int(stored.step)}, past the "
                    f"{self._start + num_steps} asked for. Raise num_steps, or choose another path."
                )
            self._parts = [stored.history]
            state = compiled.placed(verdict.reopened(stored._replace(history={})))
        elif compiled.overwrites:
            rest = state._replace(params=None)
            state = (rest if is_new else placement.copied(rest))._replace(
                params=state.params if donate else placement.copied(state.params)
            )
        self.has_file = stored is not None
        self._reach(state)

    def _reach(self, state: Result) -> None:
        self._now = _Reached(state, int(state.step), int(state.status), len(self._parts))

    @property
    def done(self) -> int:
        return self._now.step - self._start

    @property
    def finished(self) -> bool:
        return self.done >= self.total or self._now.ending != Status.HEALTHY

    def advance(self) -> None:
        compiled, before, began = self._compiled, self._now, time.perf_counter()
        count = min(compiled.notes.get("pace", 1), compiled.longest, self.total - self.done)
        outputs, error = compiled.advance(before.state, self._args, count)
        if error is not None:
            self._salvage(outputs)
            raise error
        try:
            self._take(*outputs)
        finally:  # a second Ctrl-C lands here, when the chunk may have overwritten the old state
            if self._now is before:
                self._take(*outputs)
        if (taken := self._now.step - before.step) > 0:
            pace = np.clip(taken * compiled.seconds / (time.perf_counter() - began), 1, 2**30)
        else:
            pace = count
        (compiled.notes["pace"],) = host.largest_among_hosts([int(pace)], self.shared)

    def _take(self, state: Result, rows: Any) -> None:
        end = int(state.step) + (int(state.status) in FAILURES)
        count = max(first_row(end, self._every) - first_row(self._now.step, self._every), 0)
        self._parts[self._now.parts :] = [
            jax.tree.map(lambda x: host.to_numpy(x)[:count].copy(), rows)
        ]
        self._reach(state)

    def _salvage(self, outputs: Any) -> None:
        """Keeps the steps before a callback raised. Those after it saw NaN, and were skipped."""
        if outputs is not None and int(outputs[0].monitor.streak):
            state, running = verdict.before_streak(outputs[0]), self._now.state.status
            spent = state.num_evaluations - state.monitor.streak_evaluations
            seen = state.monitor._replace(streak_evaluations=state.monitor.streak)
            self._take(
                state._replace(num_evaluations=spent, status=running, monitor=seen), outputs[1]
            )

    def _judged(self, count: int | None = None) -> Result:
        state = self._compiled.judged(self._now.state, self._args)
        return state._replace(history=self._rows(int(state.step), count))

    def _rows(self, step: int, count: int | None) -> dict[str, Any]:
        """This call's rows, cut at the run's end, or filled up to `count`."""
        now = self._now
        end = step + (self._was_running and now.ending in FAILURES)
        kept = max(first_row(end, self._every) - first_row(self._start, self._every), 0)

        def joined(*columns: np.ndarray) -> np.ndarray:
            column = np.concatenate(columns)[:kept]
            missing = np.zeros(((count or kept) - kept, *column.shape[1:]), column.dtype)
            return np.concatenate([column, missing]) if len(missing) else column

        return jax.tree.map(joined, *self._parts[: now.parts])

    def save(self) -> None:
        assert self._file is not None
        self._file.save(self._judged(), self.shared)

    def result(self) -> Result:
        count = None
        if self._now.ending in FAILURES:
            count = first_row(self._start + self.total, self._every)
            count -= first_row(self._start, self._every)
        state = self._judged(count)
        if self._shardings != self._asked:
            placed = jax.tree.map(host.put, state._replace(history={}), self._asked)
            state = placed._replace(history=state.history)
        return history.completed(state, self._start, self._was_running, self._every, self._earlier)
