"""`run`: one compiled loop for any optax optimizer."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from shbjax._base.keys import KeyLike
from shbjax._base.tracing import is_traced
from shbjax._base.trees import PyTree
from shbjax._data.batches import Batches
from shbjax._data.feed import Feed
from shbjax._drivers import statuses
from shbjax._drivers.drive import check_interval, drive
from shbjax._drivers.result import Result, Status, warn_of_failure
from shbjax._estimators.oracle import Oracle
from shbjax._estimators.protocol import Estimator
from shbjax._run import history, options
from shbjax._run.chunks import RunJob
from shbjax._run.model import Inputs, Model, Split
from shbjax._run.plan import MAX_COUNT, Plan, Reader
from shbjax._run.start import begin
from shbjax._run.traced import run_traced
from shbjax._storage.files import PathLike


def run(
    fun: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    params: PyTree,
    *,
    num_steps: int | None = None,
    budget: int | None = None,
    key: KeyLike | None = None,
    estimator: Estimator | None = None,
    sample: Callable[[jax.Array], Any] | None = None,
    data: Batches | Iterable[Any] | None = None,
    trainable: PyTree = None,
    has_aux: bool = False,
    model_state: PyTree = None,
    validate: Callable[..., Any] | None = None,
    validate_every: int | None = None,
    record_every: int = 1,
    record: options.Record = (),
    record_final: bool = False,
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
        fun: The objective `fun(params, batch, model_state, *args)`, where `batch` is there only
            with `sample` or `data`, and `model_state` only with that option. It returns the value,
            followed by the metrics with `has_aux`, and then by the new `model_state`.
        optimizer: An optax optimizer. It receives `value`, `grad` and `value_fn` as extra
            arguments, so line searches work, and `steps_left` if the run's length is known. If it
            reads `value` and the estimator does not give it, that costs one more evaluation a step.
        params: The start, or a `Result` to continue, whose history is then extended. It brings its
            key and its states; pass every other option again.
        num_steps: How many steps to take. Give this or `budget`, or with a Python iterable as
            `data`, neither: the run then ends with the data.
        budget: How many evaluations of `fun` this call may make. It takes the most steps that fit.
        key: A JAX key or an int, for directions, batches and noise. A `Result` brings its own.
        estimator: `SPSA`, `FiniteDifference` or your own `Estimator`. None means autodiff.
        sample: `sample(key) -> batch`, called once a step. All probes see the same batch. It
            must draw from its key: one that uses NumPy or an iterator is refused.
        data: In place of `sample`: `batches(arrays, batch_size)`, or in a direct call any Python
            iterable of batches, such as a generator or a loader.
        trainable: A prefix tree of bools. Leaves under False may be anything. They are never
            probed, moved or copied, and are None for the optimizer and the estimator.
        has_aux: `fun` also returns metrics. A dict's entries are recorded under their names, and
            anything else as `"aux"`. Beside a `probe_mean`, floats are means over probes too.
        model_state: A pytree that `fun` updates, such as BatchNorm's statistics. All probes read
            the same one, and the next comes from the unperturbed params, which costs one more
            evaluation a step if the estimator does not visit them.
        validate: `validate(params)`, or with a model state `validate(params, model_state)`. A
            dict's entries are recorded under their names, and anything else as `"validation"`. It
            is traced, so it must be written in JAX.
        validate_every: The steps between validations, which `validate` needs: a multiple of
            `record_every`. The rows in between are NaN.
        record_every: The history has a row for each step that is a multiple of this.
        record: What else to record. Names may be `"value"` (the unperturbed objective, at one
            more evaluation a row if the estimator does not give it), `"params"` (the trainable
            ones), `"grad_norm"`, `"evaluations"` (those before the step), the estimator's
            `"radius"`, and fields of the optimizer's state, such as the `"learning_rate"` of
            `heavy_ball()`. A dict maps new names to functions of `(params, opt_state)`, and the
            names above to None.
        record_final: End the history with a row for the final params, at one more evaluation. It
            is marked in a column `"final"`, and its `values` entry is the objective itself.
        args: Arrays passed on to `fun`.
        stop: `stop(params, opt_state) -> bool`, asked after each step. True ends the run; under
            `vmap` the loop ends when every lane has.
        noise_key: As in `value_and_grad`: `fun` then gets the keyword argument `key`.
        data_axis: As in `value_and_grad`. Each device also draws its own batches.
        block_axis: As in `value_and_grad`. It is passed on to shbjax's transformations.
        progress: Show a progress bar. By default, one appears after a second in a terminal or
            a notebook.
        checkpoint: A file to save to, and to continue from if it exists. `num_steps` and
            `budget` count from `params`, so repeating a killed call finishes it, and a larger
            number extends it.
        checkpoint_every: Seconds between saves.
        donate: Let the loop overwrite `params`, which saves one copy of them.

    >>> result = shbjax.run(
    ...     lambda x: jnp.sum((x - 1) ** 2), shbjax.heavy_ball(), jnp.zeros(5),
    ...     budget=4000, key=0, estimator=shbjax.SPSA(),
    ... )
    >>> bool(jnp.allclose(result.params, 1, atol=1e-2)), int(result.num_evaluations) <= 4000
    (True, True)
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax transformation, not a {type(optimizer).__name__}. "
            "Call its factory, as in shbjax.heavy_ball()."
        )
    if not isinstance(args, tuple):
        raise TypeError("args must be a tuple. For one argument, write args=(data,).")
    is_fed = options.is_fed(data, sample)
    earlier, start, unused = {}, 0, None
    if isinstance(params, Result):
        start, earlier = options.first_step(params), history.to_continue(params)
        if trainable is None and params.monitor and params.monitor.partly_frozen is not None:
            raise ValueError(
                "The result was trained with frozen leaves. Pass the same trainable again, or "
                "trainable=True to train them all."
            )
        split, unused = Split(params.params, trainable), params.unused_batches
        has_state = model_state is not None or params.model_state is not None
        params = params._replace(params=split.trainable)
    else:
        split, has_state = Split(params, trainable), model_state is not None
        params = split.trainable
    length = options.length(num_steps, budget, is_fed, record_final, start)
    plan = Plan(
        Model(fun, split, has_aux, has_state),
        Oracle(fun, estimator, False, noise_key, data_axis, block_axis),
        optimizer,
        sample,
        options.readers(record),
        options.period("record_every", record_every),
        stop,
        validate,
        options.validation_period(validate, validate_every, record_every),
    )
    # The end is known once a step has been traced, and its cost with it.
    end = None if length == (None, None) else np.int32(MAX_COUNT)
    inputs = Inputs(args, split.arrays, None if is_fed else data, end)

    if is_traced():
        if checkpoint is not None:
            raise ValueError(
                "run cannot write a checkpoint under jit, vmap or pmap. "
                "Call it directly, or pass checkpoint= to sweep."
            )
        inputs = inputs._replace(frozen=jax.tree.map(jnp.asarray, inputs.frozen))
        state = begin(plan, params, key, model_state)[0]
        result, facts, most = run_traced(plan, state, inputs, length, start)
        history.check_continues(earlier, result.history)
        statuses.report(result.status)
        was_running = not isinstance(params, Result) or state.status == Status.HEALTHY
        result = history.completed(result, plan, facts, start, was_running, earlier)
        if record_final:
            row = history.final_row(plan, result, inputs)
            result = history.with_final_row(result, row, start + most)
        return result._replace(params=split.whole(result.params, split.arrays))

    check_interval(checkpoint_every)
    inputs = Inputs(
        *map(options.on_device, ("args", "A frozen leaf", "data", "end"), inputs, strict=True)
    )
    begun = begin(plan, params, key, model_state)
    feed = Feed(data, unused, start, checkpoint is not None) if is_fed else None
    job = RunJob(plan, begun, earlier, inputs, feed, length, donate, checkpoint)
    result = drive(job, progress, None if checkpoint is None else checkpoint_every, job.has_file)
    if record_final:
        result = job.with_final_row(result)
    if int(result.diverged_at) >= 0:
        warn_of_failure(result.message, result)
    return result
