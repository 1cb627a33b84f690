"""The end of a search: judging the answer, and reporting it."""

import enum
import math
from typing import Any

import jax
import numpy as np
from scipy.optimize import OptimizeResult

from shbjax._base.display import describe, html_table
from shbjax._base.tracing import concrete
from shbjax._minimize.calibrate import gains_from
from shbjax._minimize.gauge import EXTRA_POINTS
from shbjax._minimize.search import MOMENTUM
from shbjax._minimize.state import Dials


class Ending(enum.IntEnum):
    IMPROVED = 0
    UNIMPROVED = 1
    NO_SIGNAL = 2
    DIVERGED = 3
    NO_VALUES = 4
    UNFINISHED = 5
    INTERRUPTED = 6
    STOPPED = 7


MESSAGES = {
    Ending.IMPROVED: "The budget is spent, and x is measurably better than x0.",
    Ending.UNIMPROVED: "The budget is spent. x lies in a basin, but its value is within the noise "
    "of that at x0, which may already have been a minimum.",
    Ending.NO_SIGNAL: "No change of the objective stood above its noise, so x is x0. Check that it "
    "depends on x, or reduce its noise.",
    Ending.DIVERGED: "The search diverged, or ended where the objective has no value, so x is the "
    "best point seen. Give bounds or scales, or a larger budget.",
    Ending.NO_VALUES: "The objective gave no finite value to start from, so x is x0.",
    Ending.UNFINISHED: "The budget is not yet spent; x is the estimate so far.",
    Ending.INTERRUPTED: "Interrupted; x is the estimate so far. Pass resume=result to continue.",
    Ending.STOPPED: "The callback stopped the search; x is the estimate so far.",
}


class MinimizeResult(OptimizeResult):
    """SciPy's result, which is also a pytree of its numbers. `minimize` lists the fields."""

    @property
    def message(self) -> str:
        status = concrete(self["status"])
        if status is None or status.ndim:
            return "A batch of searches: see success and status."
        return self.get("message") or MESSAGES[Ending(int(status))]

    def _summary(self) -> dict[str, str]:
        names = "success", "x", "fun", "stderr", "nfev", "num_skipped"
        summary = {"message": self.message} | {name: describe(self[name]) for name in names}
        if isinstance(self["x"], np.ndarray) and self["x"].size <= 12:
            summary["x"] = np.array2string(self["x"], precision=5)
        return summary

    def __repr__(self) -> str:
        return "\n".join(f"{name:>12}: {text}" for name, text in self._summary().items())

    def _repr_html_(self) -> str:
        return html_table(self._summary())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


jax.tree_util.register_pytree_node(
    MinimizeResult,
    lambda result: (
        [{k: v for k, v in result.items() if k not in ("message", "minimizer")}],
        None,
    ),
    lambda _, children: MinimizeResult(children[0]),
)


def judge(
    xp: Any, dials: Dials, noise: Any, second_diff: Any, candidates: Any, finals: Any, lines: int
) -> dict[str, Any]:
    """Chooses among the average, the best centre and the start, given values at the average.

    `xp` is NumPy or jax.numpy. With no final values, the average is reported as unfinished.
    """
    average, best, start = candidates
    seen = xp.isfinite(finals)
    count = xp.maximum(seen.sum(), 1)
    # Measured from the median, so that equal values give exactly themselves.
    middle = xp.sort(xp.append(xp.where(seen, finals, xp.inf), xp.inf))[(count - 1) // 2]
    deviations = xp.where(seen, finals - xp.where(seen.any(), middle, 0), 0)
    shift = deviations.sum() / count
    spread = xp.sqrt(xp.where(seen, (deviations - shift) ** 2, 0).sum() / xp.maximum(count - 1, 1))
    stderr = xp.where(count > 1, spread, noise) / xp.sqrt(count)

    at_start = xp.where(dials.calibration_turns > 0, 2 * lines + EXTRA_POINTS, 2)
    doubt = 1.25 * noise * xp.sqrt(1 / count + 1 / at_start)  # of a difference of two medians
    improved = middle < dials.first_value - 3 * doubt
    status = xp.where(second_diff > 0.7 * noise, Ending.UNIMPROVED, Ending.NO_SIGNAL)
    status = xp.where(improved, Ending.IMPROVED, status)
    worse = middle > dials.first_value + 3 * doubt
    status = xp.where(worse, Ending.DIVERGED, status) if len(finals) else Ending.UNFINISHED
    status = xp.where(xp.isinf(dials.expected) & (len(finals) > 0), Ending.NO_VALUES, status)

    value = middle + shift if len(finals) else dials.expected
    lagging = (middle > dials.best_value + 8 * noise) & (len(finals) > 0)
    use_best = lagging | (status == Ending.DIVERGED)
    use_start = (status == Ending.NO_SIGNAL) | xp.isinf(dials.expected)
    value = xp.where(use_start, dials.first_value, xp.where(use_best, dials.best_value, value))
    calibrated = dials.calibrated_radius / math.sqrt(len(average)), dials.calibrated_second_diff
    cost = (dials.calibration_turns * (2 * lines + EXTRA_POINTS)).astype(np.int32)
    return {
        "x": xp.where(use_start, start, xp.where(use_best, best, average)),
        "fun": value,
        "stderr": xp.where(use_start | use_best | (len(finals) == 0), noise, stderr),
        "status": status,
        "success": status <= Ending.UNIMPROVED,
        "nit": dials.turn.astype(np.int32),
        "num_recoveries": dials.recoveries.astype(np.int32),
        "gains": gains_from(*calibrated, dials.calibrated_noise, MOMENTUM, cost),
    }
