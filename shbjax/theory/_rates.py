"""Observed rates of convergence, and Theorem 6 on sample paths."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from shbjax._base import keys
from shbjax._base.checks import check_count
from shbjax._base.display import describe
from shbjax._base.keys import KeyLike
from shbjax._drivers.result import Result
from shbjax._run.run import run
from shbjax._sweep.summaries import quantiles
from shbjax._sweep.sweep import sweep
from shbjax._transforms.heavy_ball import heavy_ball
from shbjax._transforms.randomized import gradient_noise
from shbjax.problems import pl_nonconvex
from shbjax.schedules import power_decay
from shbjax.theory._conditions import Report, check


class RateFit(NamedTuple):
    """The median gap falls like `t**-rate`; `low` and `high` bound the confidence interval."""

    rate: float
    low: float
    high: float


def fit_rate(
    runs: Any,
    steps: Any = None,
    *,
    minimum: float = 0.0,
    start: int | None = None,
    confidence: float = 0.95,
) -> RateFit:
    """Fits a power law to the median gap over seeds, with a bootstrap interval over seeds.

    The interval covers sampling error only, not a transient that has yet to end.

    Args:
        runs: A `Result` with a seed axis and a recorded `"value"`, or values of shape
            `(seed, step)`. A diverged run counts as the worst.
        steps: The steps of plain values. By default, 0, 1, 2 and so on.
        minimum: Subtracted from the values.
        start: The first step to use. By default, a tenth of the last.
        confidence: The interval's level.

    >>> steps = np.arange(1, 100)
    >>> round(shbjax.theory.fit_rate(np.outer([1, 2, 3], steps**-0.5), steps).rate, 6)
    0.5
    """
    if isinstance(runs, Result):
        if "value" not in runs.history:
            raise ValueError('A mean of probes lies above the objective. Run with record="value".')
        runs, steps = runs.history["value"], np.atleast_2d(runs.history["step"])[0]
    gaps = np.asarray(runs, np.float64) - minimum
    steps = np.arange(gaps.shape[-1]) if steps is None else np.asarray(steps)
    if gaps.ndim != 2 or len(gaps) < 2 or steps.shape != gaps.shape[1:] or not 0 < confidence < 1:
        raise ValueError(
            f"Expected values of shape (seed, step) for two seeds or more, a step for each column "
            f"and a confidence in (0, 1), but got {gaps.shape}, {steps.shape} and {confidence}."
        )
    late = np.flatnonzero(steps >= max(steps[-1] / 10 if start is None else start, 1))
    if len(late) < 3:
        raise ValueError("Fewer than three recorded steps follow start. Record more, or lower it.")
    # Evenly spaced in log t, so that the many late steps do not outvote the early ones.
    wanted = np.geomspace(steps[late[0]], steps[-1], 40)
    chosen = np.unique(np.searchsorted(steps, wanted).clip(late[0], len(steps) - 1))
    gaps, logs = gaps[:, chosen], np.log(steps[chosen]) - np.log(steps[chosen]).mean()

    def slope(rows: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            return float(-logs @ np.log(quantiles(rows, 0.5, axis=0)) / (logs @ logs))

    if not np.isfinite(rate := slope(gaps)):
        raise ValueError("The median run diverged or reached the minimum, so it has no rate.")
    resamples = np.random.default_rng(0).integers(len(gaps), size=(400, len(gaps)))
    rates = np.array([slope(gaps[rows]) for rows in resamples])
    levels = [(1 - confidence) / 2, (1 + confidence) / 2]
    high, low = -quantiles(-rates, levels, axis=0)  # a resample that diverged has the worst rate
    return RateFit(rate, float(low), float(high))


class SamplePaths(NamedTuple):
    """Gaps of shape `(path, step)`, what Theorem 6 guarantees for them, and what they show."""

    steps: np.ndarray
    gaps: np.ndarray
    guarantee: Report
    fit: RateFit

    def __repr__(self) -> str:
        return f"SamplePaths({describe(self.gaps)})\n{self.guarantee.conclusion}\n{self.fit}"


def sample_paths(
    *,
    key: KeyLike,
    num_paths: int = 1000,
    num_steps: int = 100_000,
    step_power: float = 0.8,
    bias_power: float = 0.6,
    noise_power: float = 0.1,
) -> SamplePaths:
    """Theorem 6 in action on `problems.pl_nonconvex`, with everything that the theorem allows.

    The gradients have bias `t**-bias_power` and noise `t**noise_power`, and each step size is
    `t**-step_power` times a uniform draw from 0.5 to 1.5. The momentum is 0.5.
    """
    check_count("num_paths", num_paths, least=2)
    check_count("num_steps", num_steps, least=100)
    problem, schedule = pl_nonconvex(2), power_decay(0.05, step_power, 50)
    bias = power_decay(1.0, bias_power, 50)
    biased = optax.GradientTransformation(
        lambda params: jnp.int32(0), lambda grad, step, params=None: (grad + bias(step), step + 1)
    )

    def path(key: jax.Array) -> dict[str, Any]:
        def step_size(step: jax.Array) -> jax.Array:
            return schedule(step) * (0.5 + jax.random.uniform(jax.random.fold_in(key, step)))

        noise = gradient_noise(key=key, stddev=power_decay(1.0, -noise_power, 50))
        optimizer = optax.chain(biased, noise, heavy_ball(step_size, 0.5))
        options: dict[str, Any] = {"num_steps": num_steps + 1, "key": key}
        every = max(num_steps // 2000, 1)
        return run(problem.fun, optimizer, problem.init(key), record_every=every, **options).history

    history = sweep(path, jax.random.split(keys.key_data(key), num_paths))
    steps, gaps = history["step"][0], history["value"]
    report = check(schedule, bias_power=bias_power, noise_power=noise_power, momentum=0.5)
    return SamplePaths(steps, gaps, report, fit_rate(gaps, steps))
