"""`sweep`: seeds times a grid, in batches over devices, from one compilation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shbjax._base.tracing import is_traced
from shbjax._base.trees import PyTree
from shbjax._drivers.drive import check_interval, drive
from shbjax._drivers.result import Status, tally, warn_of_failure
from shbjax._storage.files import PathLike
from shbjax._sweep import summaries
from shbjax._sweep.file import SweepFile
from shbjax._sweep.inputs import check_fits, grid_axes, read_keys
from shbjax._sweep.job import SweepJob


def sweep(
    fn: Callable[..., PyTree],
    keys: Any,
    *,
    grid: Mapping[str, Any] | None = None,
    devices: int | Sequence[Any] | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 60.0,
) -> PyTree:
    """Calls `fn(key, **point)` for every key at every point of a grid.

    Each call traces `fn`, and compiles it only if that trace is new. Whatever should differ
    between seeds, such as an optimizer's masks, must be made inside `fn` from its key. If some runs
    fail, a warning says how many. An exception or Ctrl-C carries the runs so far as `.result`, with
    NaN or -1 for the others, and `.finished` says which those are.

    Args:
        fn: Returns a pytree of arrays, such as a `Result`. All results are kept in host memory,
            so for large problems return only what you need.
        keys: An array of keys, as from `jax.random.split`, or a sequence of int seeds.
        grid: Names of `fn`'s arguments, mapped to the numbers to try. They arrive traced, so they
            can be rates, radii or momenta, but not shapes or step counts.
        devices: The devices, or how many local ones. By default, all local devices. For several
            hosts, pass `jax.devices()` on each.
        batch_size: How many runs to hold at once over all devices, rounded up to one a device.
            By default it is chosen from the memory that `fn` needs.
        progress: As in `run`.
        checkpoint: A file to save finished runs to, and to continue from if it exists.
        checkpoint_every: Seconds between saves.

    Returns:
        `fn`'s pytree as NumPy arrays with leading axes `(*grid in order, seed)`.

    >>> shbjax.sweep(lambda key, a: a * jax.random.normal(key), range(5), grid={"a": [1, 2]}).shape
    (2, 5)
    """
    if is_traced():
        raise ValueError(
            "sweep compiles and batches by itself. Call it outside jit, vmap and pmap."
        )
    check_interval(checkpoint_every)
    (keys, seeds), axes = read_keys(keys), grid_axes(grid)
    check_fits(axes)
    job = SweepJob(fn, keys, axes, devices, batch_size, checkpoint is not None)
    if checkpoint is not None:
        job.file = SweepFile(checkpoint, job)
    try:
        every = None if checkpoint is None else checkpoint_every
        result = drive(job, progress, every, job.done > 0)
    except BaseException as error:
        vars(error)["finished"] = job.finished_runs()
        raise
    summaries.remember_seeds(result, seeds)
    if len(failed := job.statuses[job.statuses >= Status.NON_FINITE]):
        message = f"{len(failed)} of {job.total} runs failed: {tally(failed)}."
        warn_of_failure(f"{message} A Result's `status` and `diverged_at` say which.", result)
    return result
