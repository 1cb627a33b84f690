"""Whether a run's values have blown up. docs/verdicts.md states the rules."""

from typing import Any, NamedTuple

from shbjax._run.monitor import Monitor, samples

#: An increase counts once it is this many times its yardstick, throughout this many last steps.
_INCREASE, _LASTING = 100.0, 6
#: Noise, drift, momentum and a warm-up together raise a value no faster than this power of time.
_DEGREE = 4
#: Parameters are far at this many times their first size (or 1).
_FAR = 10.0
#: At these multiples, a tenth of the increase counts; a fall counts; and any past increase counts.
_FURTHER, _RUN_AWAY, _LOST = 1e2, 1e3, 1e6
#: Short of that, exponential growth counts once it is this large and has changed their size so.
_LARGE_INCREASE, _RESIZED = 1e3, 0.1
#: A first value under this, in itself and as a share of its first change, is a minimum of zero.
_NEGLIGIBLE = 1e-6


class Growth(NamedTuple):
    #: The last step at which the value was seen not to be blown up, or -1 if it is not now.
    blown_up_at: Any
    unbounded: Any
    #: Whether the last values are above the first.
    has_risen: Any


def growth(xp: Any, monitor: Monitor, steps: Any, size: Any, skipped: Any) -> Growth:
    """`size` is that of the parameters after so many steps. `xp` is NumPy or jax.numpy."""
    at, held = samples(xp, monitor, steps)
    largest = xp.finfo(monitor.values.dtype).max

    def earliest(chosen: Any, among: Any) -> Any:
        step = xp.min(xp.where(chosen, at, steps))
        return xp.sum(xp.where(chosen & (at == step), among, 0))

    def least(chosen: Any, among: Any) -> Any:
        return xp.min(xp.where(chosen, among, largest))

    first = earliest(held, monitor.values)
    increases = xp.where(held, monitor.values, first) - first
    change, fall = abs(earliest(increases != 0, increases)), -xp.min(increases)
    recent = held & (at >= xp.maximum(steps - _LASTING, steps // 2))
    increase = xp.where(recent.any(), least(recent, increases), 0)

    # The first yardstick is what noise could have made of the first change, by the time the value
    # outgrew that. The second is the first value itself. Neither is less than the deepest fall.
    allowed = xp.maximum(change * (xp.maximum(at, 0) + 1).astype(increase.dtype) ** _DEGREE, fall)
    by_growth = least(increases / _INCREASE > allowed, allowed)
    at_zero = abs(first) < _NEGLIGIBLE * xp.minimum(change, 1)
    by_size = xp.where(at_zero, largest, xp.maximum(abs(first), fall))
    before = monitor.start_size
    spread = size / xp.maximum(before, 1)
    large = (increase > _LARGE_INCREASE) & (abs(size - before) > _RESIZED * before)
    early, peak = held & (at < steps // 2), -least(recent, -increases)
    by_growth = xp.minimum(by_growth, xp.maximum(-least(early, -increases), change))
    fast = (peak / _INCREASE > by_growth) & (increase / _INCREASE > xp.maximum(change, fall))
    fast &= (spread > _FAR) | large
    by_size = xp.where(spread > _FURTHER, by_size / _FAR, by_size)
    high = (spread > _FAR) & (increase / _INCREASE > by_size)
    yardstick = xp.minimum(xp.where(fast, by_growth, largest), xp.where(high, by_size, largest))
    below = held & (increases / _INCREASE <= yardstick) & ~recent
    blown_up_at = xp.where(fast | high, xp.max(xp.where(below, at, 0)), -1)
    # A network that has blown up can die, and then has an ordinary value at absurd parameters.
    spiked = increases / _INCREASE > by_size
    dead = (spread > _LOST) & (spiked.any() | (skipped > 0)) & ~(fast | high)
    blown_up_at = xp.where(dead, xp.min(xp.where(spiked, at, steps)), blown_up_at)

    # Falling faster than any such power, both overall and in the last half of the run.
    so_far = xp.maximum(change * steps.astype(increase.dtype) ** _DEGREE, -least(early, increases))
    return Growth(
        blown_up_at, (-increase / _INCREASE > so_far) & (spread > _RUN_AWAY), increase > 0
    )
