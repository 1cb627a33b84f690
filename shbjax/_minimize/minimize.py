"""`minimize`: a good answer from a noisy black box, with no tuning."""

import warnings
from collections.abc import Callable
from typing import Any

import jax

from shbjax._base.keys import KeyLike
from shbjax._base.trees import PyTree
from shbjax._drivers.drive import check_interval, drive
from shbjax._drivers.progress import Interrupted
from shbjax._estimators import objective
from shbjax._minimize.calibrate import Gains
from shbjax._minimize.compiled import minimize_compiled
from shbjax._minimize.job import make_job
from shbjax._minimize.minimizer import Minimizer
from shbjax._minimize.outcome import Ending, MinimizeResult
from shbjax._minimize.search_job import SearchJob
from shbjax._storage.files import PathLike


def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    args: tuple[Any, ...] = (),
    *,
    budget: int,
    key: KeyLike,
    bounds: Any = None,
    scales: Any = None,
    gains: Gains | None = None,
    batched: bool = False,
    noise_key: str | None = None,
    compiled: bool = False,
    callback: Callable[..., Any] | None = None,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 60.0,
    resume: MinimizeResult | None = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    constraints: Any = (),
    tol: float | None = None,
) -> MinimizeResult:
    """Minimizes a noisy function from its values alone, and sets its own radius and step.

    It is a local method, and spends the whole budget. Ctrl-C returns the answer so far. An
    exception from `fun` is raised again, with that answer as its `result` attribute.

    Args:
        fun: `fun(x, *args) -> float`, called as ordinary Python with NumPy arrays. It may return
            None, NaN or infinity where it has no value. If it uses JAX, its matmuls run at the
            highest precision.
        x0: An array of any shape, a list of numbers or a dict of arrays. It is never changed.
            Float dtypes are kept, and ints become float64.
        args: Passed on to `fun`.
        budget: How many times `fun` may be evaluated.
        key: A JAX key or an int.
        bounds: They hold for every evaluation. A `(min, max)` pair for each coordinate, one pair
            for all, a dict of pairs for a dict `x0`, or `scipy.optimize.Bounds`. None in a pair
            is no bound. A start outside them is moved inside.
        scales: A typical change of each parameter. Only their ratios matter much. By default they
            follow the bounds' widths, or are 1.
        gains: An earlier `result.gains`, or those of `calibrate`, to skip the calibration.
        batched: Call `fun` once a round, with all its points along a leading axis.
        noise_key: Pass `fun` a JAX key as `key=`: `"independent"` for each point, or `"shared"` by
            the two probes of a direction, so that common noise cancels.
        compiled: Trace `fun` and run everything in one compiled loop, which works under `jit`,
            `vmap` and `sweep`. It takes no callback, checkpoint or resume.
        callback: Called after each round, as in SciPy: `callback(x)`, or
            `callback(intermediate_result)` if that is its argument's name. Raising `StopIteration`
            ends the search.
        progress: As in `run`.
        checkpoint: A file to save to, and to continue from if it exists. If `fun` or `args` seem to
            have changed, a stored point is evaluated again, outside the budget, to see if they did.
        checkpoint_every: Seconds between saves.
        resume: An unfinished result of the same call, to continue exactly.
        jac: Unused, as are `hess`, `hessp` and `tol`; SciPy and Qiskit pass them.
        constraints: Must be empty. Only bounds are supported.

    Returns:
        A `scipy.optimize.OptimizeResult` with `x`; `fun` and its `stderr`, from repeated
        evaluations at `x`; `success`, `status` and `message`; `nfev`; `nit`, the rounds;
        `num_skipped`, the missing values; `num_recoveries`, the steps taken back; and `gains`.

    >>> rng = np.random.default_rng(0)
    >>> result = shbjax.minimize(
    ...     lambda x: np.sum((x - 3) ** 2) + 0.1 * rng.normal(), [0, 0], budget=500, key=0
    ... )
    >>> result.x.round(1).tolist(), result.nfev, result.success
    ([3.0, 3.0], 500, True)
    """
    objective.check(fun, noise_key)
    if constraints:
        raise ValueError(
            "minimize supports only bounds. Add other constraints to fun as penalties."
        )
    given = {"jac": jac, "hess": hess, "hessp": hessp, "tol": tol}
    if unused := [
        name for name, value in given.items() if value is not None and value is not False
    ]:
        message = f"minimize does not use {', '.join(unused)}: it spends its budget on values."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    args = args if isinstance(args, tuple) else (args,)
    if compiled:
        if any(option is not None for option in (callback, checkpoint, resume)):
            raise ValueError("A compiled search takes no callback, checkpoint or resume.")
        job = make_job(x0, budget, key, bounds, scales, gains)
        return minimize_compiled(fun, job, args, batched, noise_key)

    check_interval(checkpoint_every)
    minimizer = Minimizer(x0, budget=budget, key=key, bounds=bounds, scales=scales, gains=gains)
    search = SearchJob(minimizer, fun, args, batched, noise_key, callback)
    every = None if checkpoint is None else checkpoint_every
    with jax.default_matmul_precision("highest"):
        has_file = checkpoint is not None and search.open(checkpoint, checkpoint_every)
        if resume is not None:
            minimizer.restore(resume.minimizer)
        try:
            return drive(search, progress, every, has_file and resume is None)
        except Interrupted:
            search.ending = Ending.INTERRUPTED
            return search.result()
