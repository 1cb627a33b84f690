"""`shbjax reproduce heavy-ball`: Figures 1 to 4 of arXiv 2303.16241, and two that it lacks."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shbjax._drivers.progress import Progress
from shbjax._experiments import output, trials
from shbjax._experiments.trials import Curves, Trial
from shbjax._sweep.summaries import quantiles

SNR_DB = 20.0
_TUNING_SEED = range(1000, 1001)


class Figure(NamedTuple):
    title: str
    rows: dict[str, dict[str, Any]]  # a row's label, and how its trials differ from the base
    tuned: bool = False


_NOISY = {"gradient": "noisy", "snr_db": SNR_DB}
FIGURES = {
    "figure1": Figure(
        f"Figure 1: noisy gradients at {SNR_DB:g} dB",
        {"full updates": _NOISY | {"rate": 1.0}, "20% blocks": _NOISY},
    ),
    "figure2": Figure("Figure 2: SPSA", {"full updates": {"rate": 1.0}, "20% blocks": {}}),
    "figure3": Figure(
        f"Figure 3: noisy gradients at {SNR_DB:g} dB, by block rate",
        {f"{rate:.0%} blocks": _NOISY | {"rate": rate} for rate in (0.1, 0.2, 0.5, 1.0)},
    ),
    "figure4": Figure(
        "Figure 4: SPSA with 20% blocks, by measurement noise",
        {"no noise": {}, "SNR 20 dB": {"snr_db": 20.0}, "SNR 0 dB": {"snr_db": 0.0}},
    ),
    "block_probes": Figure(
        "Not in the paper: SPSA with 20% blocks, perturbing everything or only the block",
        {"perturb all": {}, "perturb the block": {"gradient": "spsa-block"}},
    ),
    "best_step_size": Figure(
        "Not in the paper: each method at its own best step size, with 20% blocks",
        {
            "noisy": _NOISY,
            "SPSA, perturb all": {},
            "SPSA, perturb the block": {"gradient": "spsa-block"},
        },
        tuned=True,
    ),
}


def best_step_size(final_gap: Callable[[float], float], guess: float) -> float:
    """Walks downhill from the guess in factors of sqrt(10), and downward out of divergence."""

    def size(notch: int) -> float:
        return float(f"{10 ** (notch / 2):.2g}")

    notch = round(2 * math.log10(guess))
    while math.isinf(final_gap(size(notch))) and size(notch) > 1e-12:
        notch -= 1
    for way in (1, -1):
        while 1e-12 < size(notch + way) < 1e3 and final_gap(size(notch + way)) < final_gap(
            size(notch)
        ):
            notch += way
    return size(notch)


def _guess(trial: Trial) -> float:
    adaptive = trial.method in ("Adam", "NAdam", "RMSprop")
    if trial.gradient == "noisy":
        return 1e-2
    return 3e-4 if adaptive else {"NAG_S": 1e-7, "SGD": 1e-4}.get(trial.method, 1e-5)


def reproduce(
    base: Trial, problems: Sequence[str], methods: Sequence[str], seeds: int, out: Path
) -> str:
    """Writes each figure as a PNG and a tidy CSV, with summary.csv and settings.json."""
    output.figure()  # fails now if matplotlib is missing
    out.mkdir(parents=True, exist_ok=True)
    output.write_settings(out, _settings(base, problems, methods, seeds))
    measured: dict[tuple[Trial, range], Curves] = {}

    def measure(trial: Trial, chosen: range) -> Curves:
        if (trial, chosen) not in measured:
            measured[trial, chosen] = trials.measure(trial, chosen, saved_in=out / "checkpoints")
        return measured[trial, chosen]

    def tune(trial: Trial) -> Trial:
        def final_gap(size: float) -> float:
            return measure(dataclasses.replace(trial, step_size=size), _TUNING_SEED).final

        size = best_step_size(final_gap, _guess(trial))
        # J2 is chaotic at large steps, where a walk can end on a bad local best.
        if trial.problem == "J2":
            size = min(size, best_step_size(final_gap, trial.step_size), key=final_gap)
        return dataclasses.replace(trial, step_size=size)

    summary: list[output.Row] = []
    total = sum(len(figure.rows) for figure in FIGURES.values()) * len(problems) * len(methods)
    with Progress(total, "trial", show=True) as bar:
        for name, figure in FIGURES.items():
            panels: dict[tuple[str, str], dict[Trial, Curves]] = {}
            for problem in problems:
                for method in methods:
                    for label, changes in figure.rows.items():
                        trial = dataclasses.replace(base, problem=problem, method=method, **changes)
                        trial = tune(trial) if figure.tuned else trial
                        curves = measure(trial, range(seeds))
                        panels.setdefault((label, problem), {})[trial] = curves
                        summary.append(_summary_row(name, label, trial, curves))
                        bar.reach(len(summary))
            _write(name, panels, problems, seeds, out)
            output.write_csv(out / "summary.csv", summary)
    return _tables(summary)


def _summary_row(name: str, label: str, trial: Trial, curves: Curves) -> output.Row:
    return {
        "figure": name,
        "panel": label,
        "problem": trial.problem,
        "method": trial.method,
        "step_size": trial.step_size,
        "start": float(quantiles(curves.gaps[:, 0], 0.5, axis=0)),
        "final": curves.final,
        "diverged": int((curves.diverged_at >= 0).sum()),
    }


def _tables(summary: list[output.Row]) -> str:
    wide: dict[tuple[str, ...], output.Row] = {}
    for row in summary:
        fixed = {name: row[name] for name in ("figure", "panel", "problem", "start")}
        wide.setdefault(tuple(fixed.values())[:3], fixed)[row["method"]] = row["final"]
    return "Median final gap (inf: diverged)\n\n" + output.table(list(wide.values()))


def _write(
    name: str,
    panels: dict[tuple[str, str], dict[Trial, Curves]],
    problems: Sequence[str],
    seeds: int,
    out: Path,
) -> None:
    labels = list(FIGURES[name].rows)
    figure, axes = output.figure(len(labels), len(problems), (max(4.2, 9 / len(problems)), 2.9))
    rows = []
    for (label, problem), results in panels.items():
        ax = axes[labels.index(label), list(problems).index(problem)]
        trials.draw(ax, results)
        failed = [t.method for t, curves in results.items() if (curves.diverged_at >= 0).any()]
        ax.set_title(f"{problem}, {label}" + f"\ndiverged: {', '.join(failed)}" * bool(failed))
        ax.title.set_fontsize("medium")
        handles = ax.get_legend_handles_labels()[0]
        ax.get_legend().remove()
        rows += [{"panel": label} | r for pair in results.items() for r in trials.tidy_rows(*pair)]
    figure.legend(
        handles,
        [trial.method for trial in results],
        loc="outside lower center",
        ncols=len(handles),
        title=f"median of {seeds} seeds; triangle: rises off the scale; cross: diverges",
    )
    output.save(figure, rows, out / name, FIGURES[name].title)


def _settings(
    base: Trial, problems: Sequence[str], methods: Sequence[str], seeds: int
) -> dict[str, Any]:
    return {
        "from the paper": {
            "step_size": base.step_size,
            "radius": base.radius,
            "timescale": trials.TIMESCALE,
            "step_size_power": 1.0,
            "radius_power": trials.RADIUS_POWER,
            "momentum": trials.MOMENTUM,
            "rate": base.rate,
        },
        "ours": {
            "problems": [
                dataclasses.replace(base, problem=p).make_problem().name for p in problems
            ],
            "methods": list(methods),
            "start": "standard normal; J3's factors have variance 1/sqrt(size * rank)",
            "J3": {"rank": 10, "num_samples": 100, "l1": 1e-3},
            "steps": base.steps,
            "seeds": seeds,
            "dtype": base.dtype,
            "snr_db": SNR_DB,
            "snr": "20 log10 of the gradient estimate's norm over the noise's",
            "tuning": f"factors of sqrt(10), on seed {_TUNING_SEED.start}",
        },
    }
