"""The one loop on the host, which saves, shows progress, and lets nothing lose the work so far."""

import time
from typing import Any, Protocol

from shbjax._base import host
from shbjax._drivers.progress import Interrupted, Progress, deferred_interrupt

#: Slow writes are spaced out, so that they take at most this share of the time.
_WRITING_SHARE = 0.1


class Job(Protocol):
    """Work in pieces. Whenever it is interrupted, `save` and `result` must still hold."""

    unit: str
    #: Whether several hosts share it.
    shared: bool
    #: Whether Ctrl-C should wait for the current piece, which it would otherwise lose.
    defers_interrupt: bool
    #: How to go on from `result`, for the error's note.
    remedy: str

    @property
    def total(self) -> int | None: ...

    @property
    def done(self) -> int: ...

    @property
    def finished(self) -> bool: ...

    def advance(self) -> None: ...

    def save(self) -> None: ...

    def result(self) -> Any: ...


def check_interval(seconds: float) -> None:
    if not seconds >= 0:
        raise ValueError(f"checkpoint_every is in seconds and must be >= 0, but is {seconds}.")


class _Saver:
    """Saves a job when that is due."""

    def __init__(self, job: Job, every: float | None, has_file: bool) -> None:
        self._job, self._every, self._due_at = job, every, 0.0
        # A finished file is only read, so it may lie where nothing can be written.
        self._needed = every is not None and not (has_file and job.finished)

    def is_due(self) -> bool:
        return self._needed and time.monotonic() >= self._due_at

    def save(self) -> None:
        if self._needed and self._every is not None:
            began, self._needed = time.monotonic(), False  # a failed write is not tried again
            self._job.save()
            now, self._needed = time.monotonic(), not self._job.finished
            spacing = (now - began) * (1 / _WRITING_SHARE - 1)
            self._due_at = now + (self._every and max(self._every, spacing))


def drive(job: Job, progress: bool | None, every: float | None, has_file: bool = False) -> Any:
    """Finishes the job and returns its result. It saves `every` so many seconds, or never.

    Any exception leaves with the result so far as `.result`. Ctrl-C becomes `Interrupted`.
    """
    saver, bar = _Saver(job, every, has_file), Progress(job.total, job.unit, progress, job.done)
    try:
        with bar, deferred_interrupt(job.defers_interrupt) as pressed:
            saver.save()  # so that a path that cannot be written fails before any work is done
            halt = 0
            while not (job.finished or halt):
                job.advance()
                bar.reach(job.done)
                due, halt = host.largest_among_hosts([saver.is_due(), pressed.is_set()], job.shared)
                if due or halt or job.finished:
                    saver.save()
        if not (halt or (pressed.is_set() and not job.shared)):
            return job.result()
    except BaseException as error:
        try:
            if not job.shared:  # the other hosts know nothing of the error, and would not join in
                saver.save()
        except Exception as failure:
            if isinstance(error, KeyboardInterrupt):
                raise _with_result(failure, job) from error
            error.add_note(f"The checkpoint could not be saved either: {failure!r}")
        if not isinstance(error, KeyboardInterrupt):
            _with_result(error, job)
            raise
    raise Interrupted(_stopped(job), job.result())


def _stopped(job: Job) -> str:
    total = "" if job.total is None else f" of {job.total}"
    return f"Stopped after {job.done}{total} {job.unit}s. {job.remedy}"


def _with_result(error: BaseException, job: Job) -> BaseException:
    vars(error)["result"] = job.result()
    error.add_note(_stopped(job))
    return error
