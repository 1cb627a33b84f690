"""Whether an objective gives a value that a checkpoint holds."""

import enum
from collections.abc import Callable

import numpy as np

#: A value that differs is measured this many more times, to see whether that is noise.
_REPEATS = 7
#: It is noise if it lies within this many times the range of the repeats.
_RANGES = 10.0


class Agreement(enum.IntEnum):
    SAME = 0
    WITHIN_NOISE = 1
    OTHER = 2


def agreement(low: float, high: float, measure: Callable[[int], float]) -> Agreement:
    """Compares `measure(0)` with an interval. `measure(n)` repeats it with new noise."""
    values = [measure(0)]
    if low <= values[0] <= high:
        return Agreement.SAME
    values += map(measure, range(1, _REPEATS + 1))
    finite = [value for value in values if np.isfinite(value)]
    if not finite:
        return Agreement.OTHER
    middle, noise = np.median(finite), _RANGES * np.ptp(finite)
    return Agreement.WITHIN_NOISE if low - noise <= middle <= high + noise else Agreement.OTHER
