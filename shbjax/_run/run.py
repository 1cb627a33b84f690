"""`run`: one compiled loop for any optax optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from shbjax._base.checks import check_count, representable
from shbjax._base.host import as_it_is_now
from shbjax._base.keys import KeyLike
from shbjax._base.tracing import concrete, is_traced
from shbjax._base.trees import PyTree
from shbjax._drivers import statuses
from shbjax._drivers.drive import check_interval, drive
from shbjax._drivers.result import Result, Status, warn_of_failure
from shbjax._estimators.value_and_grad import Estimator, Oracle
from shbjax._run import history, loop
from shbjax._run.chunks import RunJob
from shbjax._run.plan import MAX_COUNT, Plan, Reader
from shbjax._run.start import begin
from shbjax._storage.files import PathLike

Record = str | Sequence[str] | Mapping[str, Reader | None]


def run(
    fun: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    params: PyTree,
    *,
    num_steps: int,
    key: KeyLike | None = None,
    estimator: Estimator | None = None,
    sample: Callable[[jax.Array], Any] | None = None,
    record_every: int = 1,
    record: Record = (),
    args: tuple[Any, ...] = (),
    stop: Reader | None = None,
    noise_key: str | None = None,
    data_axis: str | None = None,
    block_axis: str | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 60.0,
    donate: bool = False,
) -> Result:
    """Minimizes `fun` in one compiled loop. It also works under `jit`, `vmap` and `pmap`.

    A run that blows up, stays non-finite or cannot move says so in `status`, `diverged_at` and
    `message`, and a direct call also warns. A single non-finite step is skipped and counted. A
    direct call sees `fun` and its data as they are now, and compiles only if the traced step is
    new. Whatever stops it carries the work so far as `.result`; Ctrl-C raises `Interrupted`.

    Args:
        fun: The objective `fun(params, *args)`, or with `sample`, `fun(params, batch, *args)`.
        optimizer: An optax optimizer. It receives `value`, `grad` and `value_fn` as extra
            arguments, so line searches work. If it reads `value` and the estimator does not give
            it, that costs one more evaluation a step.
        params: The start, or a `Result` to continue for `num_steps` more steps.
        num_steps: How many steps to take.
        key: A JAX key or an int, for directions, batches and noise. A `Result` brings its own.
        estimator: `SPSA` or `FiniteDifference`. None means autodiff.
        sample: `sample(key) -> batch`, called once a step. All probes see the same batch. It
            must draw from its key: one that uses NumPy or an iterator is refused.
        record_every: The history has a row for each step that is a multiple of this.
        record: What else to record. Names may be `"value"` (the unperturbed objective, at one
            more evaluation a row if the estimator does not give it), `"params"`, `"grad_norm"`
            and fields of the optimizer's state. A dict maps new names to functions of
            `(params, opt_state)`, and the names above to None.
        args: Arrays passed on to `fun`.
        stop: `stop(params, opt_state) -> bool`, asked after each step. True ends the run; under
            `vmap` the loop ends when every lane has.
        noise_key: As in `value_and_grad`.
        data_axis: As in `value_and_grad`. Each device also draws its own batches.
        block_axis: As in `value_and_grad`. It is passed on to shbjax's transformations.
        progress: Show a progress bar. By default, one appears after a second in a terminal or
            a notebook.
        checkpoint: A file to save to, and to continue from if it exists. `num_steps` counts
            from `params`, so repeating a killed call finishes it, and a larger number extends it.
        checkpoint_every: Seconds between saves.
        donate: Let the loop overwrite `params`, which saves one copy of them.

    >>> result = shbjax.run(
    ...     lambda x: jnp.sum((x - 1) ** 2), shbjax.heavy_ball(0.01, 0.5), jnp.zeros(5),
    ...     num_steps=500, key=0, estimator=shbjax.SPSA(0.01),
    ... )
    >>> bool(jnp.allclose(result.params, 1, atol=1e-3)), int(result.num_evaluations)
    (True, 1000)
    """
    check_count("num_steps", num_steps, least=0)
    check_count("record_every", record_every)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax transformation, not a {type(optimizer).__name__}. "
            "Call its factory, as in shbjax.heavy_ball(0.01)."
        )
    if not isinstance(args, tuple):
        raise TypeError("args must be a tuple. For one argument, write args=(data,).")
    oracle = Oracle(fun, estimator, False, noise_key, data_axis, block_axis)
    plan = Plan(oracle, optimizer, sample, _readers(record), min(record_every, MAX_COUNT), stop)
    earlier, start = (params.history, params.step) if isinstance(params, Result) else ({}, 0)
    if np.ndim(start):
        raise ValueError("This Result holds a batch of runs. Continue it under jax.vmap.")
    known = concrete(start)
    taken = 0 if known is None else int(known)
    if taken + num_steps > MAX_COUNT:
        raise ValueError(f"A run is limited to {MAX_COUNT} steps. Start anew from its params.")

    if is_traced():
        if checkpoint is not None:
            raise ValueError(
                "run cannot write a checkpoint under jit, vmap or pmap. "
                "Call it directly, or pass checkpoint= to sweep."
            )
        every, state = plan.record_every, begin(plan, params, key)[0]
        offset = taken % every
        num_rows = history.first_row(offset + num_steps, every) - (offset > 0)
        result = loop.run_traced(plan, state, args, num_steps, num_rows)
        history.check_continues(earlier, result.history)
        statuses.report(result.status)
        was_running = not isinstance(params, Result) or state.status == Status.HEALTHY
        first = start if known is None else taken
        return history.completed(result, first, was_running, every, earlier)

    check_interval(checkpoint_every)
    args = jax.tree.map(lambda x: jnp.asarray(as_it_is_now(representable("args", x))), args)
    job = RunJob(plan, params, key, args, num_steps, donate, checkpoint)
    result = drive(job, progress, None if checkpoint is None else checkpoint_every, job.has_file)
    if int(result.diverged_at) >= 0:
        warn_of_failure(result.message, result)
    return result


def _readers(record: Record) -> tuple[tuple[str, Reader | None], ...]:
    if not isinstance(record, Mapping):
        record = dict.fromkeys([record] if isinstance(record, str) else record)
    for name, reader in record.items():
        if not isinstance(name, str) or not (reader is None or callable(reader)):
            raise TypeError(
                "record takes names, or a dict from names to functions of (params, opt_state)."
            )
        if name == "step" or (reader and name in ("value", "probe_mean")):
            raise ValueError(f"run itself records {name!r}. Choose another name.")
    return tuple(record.items())
