"""The figure of Theorem 6 on sample paths."""

from pathlib import Path

import numpy as np

from shbjax import plot, quantiles, theory
from shbjax._experiments import output


def write(num_paths: int, num_steps: int, out: Path) -> str:
    """Writes theorem6.png and theorem6.csv, and returns a summary."""
    steps, gaps, guarantee, fit = theory.sample_paths(
        key=0, num_paths=num_paths, num_steps=num_steps
    )
    steps, gaps, rate = steps[1:], gaps[:, 1:], guarantee.rate or 0.0
    # Almost sure convergence at a rate means that this tends to zero on every path.
    scaled = np.maximum.accumulate((gaps * steps**rate)[:, ::-1], axis=1)[:, ::-1]
    figure, [(left, right)] = output.figure(1, 2, (5.4, 3.8))
    plot.paths(gaps[:3], ax=left, steps=steps, color="#999999", alpha=0.3, label="three paths")
    label = f"median and 10% to 90%: fitted rate {fit.rate:.2f}"
    plot.band(gaps, ax=left, steps=steps, color="#D55E00", label=label, zorder=3)
    guide = gaps[:, 0].max() * (steps / steps[0]) ** -rate
    left.plot(steps, guide, "k--", label=f"guaranteed rate {rate:.2g}")
    label = f"median and range of all {num_paths} paths"
    half = len(steps) // 2  # near the end, "later" covers too few steps to mean much
    plot.band(
        scaled[:, :half], ax=right, steps=steps[:half], between=(0, 1), color="#D55E00", label=label
    )
    left.set(xscale="log", yscale="log", ylabel="gap", ylim=(np.quantile(gaps, 0.002), None))
    right.set(xscale="log", yscale="log", ylabel=f"largest later gap times t^{rate:.2g}")
    left.legend(loc="lower left")
    columns = quantiles(gaps, [0.1, 0.5, 0.9, 1], axis=0)
    names = "step", "gap_10", "gap_median", "gap_90", "gap_worst"
    rows = [dict(zip(names, row, strict=True)) for row in zip(steps, *columns, strict=True)]
    title = "Theorem 6: biased gradients of growing variance, and random step sizes"
    output.save(figure, rows, out / "theorem6", title)
    return (
        f"Theorem 6 on {num_paths} paths: guaranteed rate {rate:.2g}, observed {fit.rate:.2f} "
        f"({fit.low:.2f} to {fit.high:.2f}); worst final gap {gaps[:, -1].max():.2g}"
    )
