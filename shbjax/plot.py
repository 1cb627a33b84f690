"""Plots of sweeps. Each takes and returns matplotlib axes, and shows the runs that diverged.

They need the `plot` extra.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shbjax._base.extras import require
from shbjax._drivers.result import Result
from shbjax._sweep.summaries import quantiles

__all__ = ["band", "heat_map", "paths"]


def _axes(ax: Any) -> Any:
    return require("matplotlib.pyplot", "plot").subplots()[1] if ax is None else ax


def _literal(text: Any) -> str:
    """Text that matplotlib will not read as mathematics, or hide from a legend."""
    text = str(text).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def _values_of(runs: Result) -> np.ndarray:
    """The values, NaN from where each run failed. Any other run keeps its last finite value."""
    values, steps = np.array(runs.values, np.float64), np.asarray(runs.history["step"])
    known = np.where(np.isfinite(values), np.arange(values.shape[-1]), 0)
    held = np.take_along_axis(values, np.maximum.accumulate(known, axis=-1), axis=-1)
    failed_at = np.asarray(runs.diverged_at)[..., None]
    return np.where(
        (failed_at < 0) | (steps < failed_at), held, np.where(steps > failed_at, np.nan, values)
    )


def _measured(values: np.ndarray) -> np.ndarray:
    """The columns to draw. A metric such as `validate`'s is NaN in all runs between its turns."""
    seen = np.flatnonzero(~np.isnan(values).all(axis=0))
    if len(seen) < 2:
        return np.arange(values.shape[1])
    period = np.diff(seen).max()
    return np.concatenate([seen, np.arange(seen[-1] + period, values.shape[1], period)])


def _curves(runs: Any, steps: Any, minimum: float | None, ax: Any) -> tuple[Any, Any, Any]:
    """The steps, a row of values for each run (NaN once it has failed), and which failed."""
    name, failed = "value", None
    if isinstance(runs, Result):
        name = "objective" if "value" in runs.history else "mean of probes"
        steps = runs.history["step"] if steps is None else steps
        failed = np.ravel(runs.diverged_at) >= 0
        runs = _values_of(runs)
    values = np.atleast_2d(np.array(runs, np.float64)) - (minimum or 0)
    if values.ndim != 2:
        raise ValueError(
            f"Expected values of shape (seed, step), but got {values.shape}. Choose one grid "
            "point first, as in jax.tree.map(lambda x: x[i], results)."
        )
    values[~np.isfinite(values)] = np.nan
    steps = np.arange(values.shape[1]) if steps is None else np.atleast_2d(steps).max(axis=0)
    if failed is None:
        kept = _measured(values)
        steps, values = steps[kept], values[:, kept]
        failed = np.isnan(values[:, -1])
    ax.set_xlabel("step")
    ax.set_ylabel(name if minimum is None else f"{name} minus minimum")
    if minimum is not None:
        ax.set_yscale("log")
    return steps, values, failed


def _finish(ax: Any, line: Any, label: Any, steps: Any, values: Any, failed: Any) -> Any:
    for row in values[failed]:
        last = np.flatnonzero(~np.isnan(row))[-1:]
        ax.plot(steps[last], row[last], "x", color=line.get_color(), markersize=7)
    note = f"{failed.sum()}/{len(failed)} diverged" if failed.any() else None
    text = f"{label} ({note})" if label and note else label or note
    if text:
        line.set_label(_literal(text))
        ax.legend()
    return ax


def band(
    runs: Any,
    *,
    ax: Any = None,
    steps: Any = None,
    minimum: float | None = None,
    between: tuple[float, float] = (0.1, 0.9),
    label: str | None = None,
    higher_is_better: bool = False,
    **style: Any,
) -> Any:
    """The median over seeds, in a band between two quantiles. A cross marks each divergence.

    Args:
        runs: A `Result` with a seed axis, or values of shape `(seed, step)`, NaN after divergence.
            Steps at which no run has a value, between validations, are left out.
        ax: The axes to draw on; by default, new ones.
        steps: The horizontal axis, such as `history["evaluations"]`. With a seed axis, the largest
            of each column.
        minimum: Subtract this, and use a logarithmic scale.
        between: The band's quantiles. Diverged runs count as the worst.
        label: For the legend, which also counts the diverged runs.
        higher_is_better: The values are scores, such as accuracies, so the worst are the lowest.
        **style: Passed to `ax.plot`, such as `color`.
    """
    ax = _axes(ax)
    steps, values, failed = _curves(runs, steps, minimum, ax)
    levels = [between[0], 0.5, between[1]]
    low, median, high = quantiles(values, levels, axis=0, higher_is_better=higher_is_better)
    (line,) = ax.plot(steps, median, **style)
    # The band reaches the worst run that is left.
    low = np.maximum(low, np.fmin.reduce(values, axis=0))
    high = np.minimum(high, np.fmax.reduce(values, axis=0))
    ax.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return _finish(ax, line, label, steps, values, failed)


def paths(
    runs: Any,
    *,
    ax: Any = None,
    steps: Any = None,
    minimum: float | None = None,
    label: str | None = None,
    **style: Any,
) -> Any:
    """A thin line for each seed, ending in a cross if it diverged. See `band` for arguments."""
    ax = _axes(ax)
    steps, values, failed = _curves(runs, steps, minimum, ax)
    style = {"linewidth": 0.8, "alpha": max(0.05, min(1.0, 3 / len(values) ** 0.5)), **style}
    (line,) = ax.plot(steps, values[0], **style)
    ax.plot(steps, values[1:].T, **{**style, "color": line.get_color()})
    return _finish(ax, line, label, steps, values, failed)


def heat_map(
    runs: Any,
    grid: Mapping[str, Any],
    *,
    ax: Any = None,
    minimum: float | None = None,
    label: str = "final value",
    higher_is_better: bool = False,
) -> Any:
    """The median final value over seeds, on a grid of two settings.

    A cell says how many of its runs diverged, and is grey if its median run did.

    Args:
        runs: A swept `Result`, or final values of shape `(rows, columns, seed)`, NaN if diverged.
        grid: The grid that `sweep` was given.
        ax: The axes to draw on; by default, new ones.
        minimum: Subtract this, and use a logarithmic scale.
        label: For the colour bar.
        higher_is_better: As in `band`.
    """
    if isinstance(runs, Result):
        runs = np.where(np.asarray(runs.diverged_at) >= 0, np.nan, _values_of(runs)[..., -1])
    final = np.asarray(runs, np.float64) - (minimum or 0)
    if len(grid) != 2 or final.shape[:-1] != tuple(map(len, grid.values())):
        raise ValueError(
            f"A heat map needs a grid of two settings and values of shape (rows, columns, seed), "
            f"but got {list(grid)} and {final.shape}. Index away any other axes."
        )
    ax = _axes(ax)
    median = quantiles(final, 0.5, axis=-1, higher_is_better=higher_is_better)
    median = np.ma.masked_invalid(median)
    logarithmic = minimum is not None and (median.compressed() > 0).any()
    if logarithmic:  # a gap that rounds to zero or below is the best, not a hole
        median = np.ma.maximum(median, median[median > 0].min())
    colours = require("matplotlib", "plot").colormaps["viridis"].with_extremes(bad="lightgrey")
    image = ax.imshow(median, cmap=colours, norm="log" if logarithmic else "linear", aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=_literal(f"median {label}"))
    for axis, (name, ticks) in zip((ax.yaxis, ax.xaxis), grid.items(), strict=True):
        axis.set_ticks(range(len(ticks)), [f"{tick:.3g}" for tick in np.asarray(ticks)])
        axis.set_label_text(_literal(name))
    for (row, column), count in np.ndenumerate((~np.isfinite(final)).sum(axis=-1)):
        if count:
            text = f"{count}/{final.shape[-1]}\ndiverged"
            ax.text(column, row, text, ha="center", va="center", color="crimson", fontsize="small")
    return ax
