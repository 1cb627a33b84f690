"""The second paper's synthetic experiments: what the statistic measures, and when tests fire."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import shbjax
from shbjax import problems
from shbjax._experiments import output
from shbjax._experiments.output import Row

RATE, EPOCH, MOMENTA = 0.01, 50, (0.2, 0.8)
CALIBRATION_EPOCHS, DETECTION_EPOCHS = 20, 40
PROBLEMS = {
    "least squares": problems.least_squares,
    "phase retrieval": problems.phase_retrieval,
    "noisy phase retrieval": lambda: problems.phase_retrieval(noise=1.0),
}
TESTS: dict[str, Any] = {
    "inner product": shbjax.InnerProductTest(EPOCH),
    "inner product, no momentum reduction": shbjax.InnerProductTest(EPOCH, low_momentum=None),
    "distance": shbjax.DistanceTest(),
    "drift (default)": shbjax.DriftTest(),
}


def _paths(
    problem: problems.Problem,
    optimizer: Callable[[Any], optax.GradientTransformation],
    momenta: Any,
    seeds: range,
    epochs: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Iterates of shape (momentum, seed, step, coordinate), and when the test first fired."""

    def one(key: jax.Array, momentum: jax.Array) -> tuple[Any, Any]:
        options: dict[str, Any] = {"sample": problem.sample, "record": "params", "key": key}
        result = shbjax.run(
            problem.fun,
            optimizer(momentum),
            problem.init(key),
            num_steps=epochs * EPOCH + 1,
            **options,
        )
        return result.history["params"], optax.tree.get(result.opt_state, "stationary_at", -1)

    paths, fired_at = shbjax.sweep(one, seeds, grid={"momentum": momenta}, progress=False)
    return paths.astype(np.float64), fired_at


def _constant(momentum: Any) -> optax.GradientTransformation:
    return shbjax.heavy_ball(RATE, momentum)


def _gradients(paths: np.ndarray, momentum: float) -> tuple[np.ndarray, np.ndarray]:
    """Each step's gradient and momentum term, recovered from the iterates."""
    moves = np.diff(paths, axis=-2, prepend=paths[..., :1, :])
    coasting = momentum * moves[..., :-1, :]
    return (coasting - moves[..., 1:, :]) / RATE, coasting


def _successive(vectors: np.ndarray) -> np.ndarray:
    return (vectors[..., 1:, :] * vectors[..., :-1, :]).sum(axis=-1)


def _errors(problem: problems.Problem, paths: np.ndarray) -> np.ndarray:
    signs = (1, -1) if problem.name == "Phase retrieval" else (1,)
    return np.min([((paths - s * problem.solution) ** 2).sum(axis=-1) for s in signs], axis=0)


def stationary_mean(rate: float, momentum: Any, curvature: float, variance: float) -> Any:
    """`E[g[n] * g[n-1]]` for heavy ball on one coordinate of a quadratic with additive noise."""
    x = rate * curvature
    return x * variance * ((1 + momentum - x) / ((1 - momentum) * (2 * (1 + momentum) - x)) - 1)


def sign_against_momentum(runs: int, out: Path) -> list[Row]:
    momenta = [0.0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
    paths = _paths(problems.least_squares(), _constant, momenta, range(runs), 60)[0]
    rows = []
    for momentum, path in zip(momenta, paths, strict=True):
        grads, coasting = (x[:, 20 * EPOCH :] for x in _gradients(path, momentum))
        row: Row = {"momentum": momentum}
        for name, vectors in {"statistic": grads, "rejected": grads + coasting}.items():
            means = _successive(vectors).mean(axis=-1)
            row |= {name: means.mean(), f"{name}_error": means.std(ddof=1) / np.sqrt(runs)}
        rows.append(row | {"formula": 20 * stationary_mean(RATE, momentum, 1.0, 1 / 20)})
    figure, [[ax]] = output.figure(size=(6.5, 4))
    labels = {"statistic": "gradients (Eq. 4)", "rejected": "with momentum terms (Eq. 5)"}
    for name, label in labels.items():
        mean, error = ([row[key] for row in rows] for key in (name, f"{name}_error"))
        ax.errorbar(momenta, mean, 2 * np.array(error), marker="o", capsize=3, label=label)
    ax.plot(momenta, [row["formula"] for row in rows], "k:", label="formula for Eq. 4")
    ax.axhline(0, color="grey", linewidth=0.8)
    ax.set(xlabel="momentum", ylabel="mean inner product of successive steps")
    ax.legend()
    output.save(figure, rows, out / "sign", "The statistic at stationarity, on least squares")
    return rows


def distributions(runs: int, out: Path) -> list[Row]:
    """Histograms of the inner products in each phase, and the norm against the cosine."""
    problem = problems.least_squares()
    paths = _paths(problem, _constant, MOMENTA, range(runs), CALIBRATION_EPOCHS)[0]
    figure, axes = output.figure(len(MOMENTA), 3)
    rows = []
    for momentum, path, (*histograms, cloud) in zip(MOMENTA, paths, axes, strict=True):
        grads, errors = _gradients(path, momentum)[0], _errors(problem, path)
        products, squares = _successive(grads), (grads**2).sum(axis=-1)
        settled = np.logical_or.accumulate(errors <= np.median(errors[:, -1]), axis=-1)[:, 2:]
        phases = {"transient": ~settled, "stationary": settled}
        for ax, (phase, chosen) in zip(histograms, phases.items(), strict=True):
            values = products[chosen]
            skew = np.mean((values - values.mean()) ** 3) / values.std() ** 3
            moments = {"mean": values.mean(), "deviation": values.std(), "skewness": skew}
            rows.append({"momentum": momentum, "phase": phase} | moments)
            ax.hist(values, 80, log=True, color="#0072B2")
            title = f"momentum {momentum}, {phase}\nmean {values.mean():.2g}, skewness {skew:.2g}"
            ax.set(title=title, xlabel="inner product of successive gradients", ylabel="steps")
        cosines = products / np.sqrt(squares[:, 1:] * squares[:, :-1])
        points = cosines[settled][:5000], squares[:, 1:][settled][:5000]
        cloud.plot(*points, ".", markersize=2, alpha=0.4, color="#0072B2")
        cloud.set(xlabel="cosine of successive gradients", ylabel="squared gradient norm")
        cloud.set_title(f"momentum {momentum}, stationary")
    output.save(figure, rows, out / "distributions", "Inner products on least squares")
    return rows


def lateness(path: np.ndarray, step: int, eta: float) -> float:
    """The paper's K: the share of the run since it first came within eta of where it ended."""
    near = ((path[: step + 1] - path[step]) ** 2).sum(axis=-1) <= eta
    return float(1 - near.argmax() / step)


def _good(errors: np.ndarray) -> np.ndarray:
    """The paper's filter for runs that reach a good minimum, here by epoch 10."""
    return errors[:, CALIBRATION_EPOCHS * EPOCH // 2] < 0.25


def error_rates(runs: int, out: Path) -> list[Row]:
    """Early, late and good detections. Eta and kappa come first, from other seeds."""
    rows, end = [], CALIBRATION_EPOCHS * EPOCH
    for name, make in PROBLEMS.items():
        problem, thresholds = make(), []
        seeds = range(10_000, 10_000 + runs)
        for path in _paths(problem, _constant, MOMENTA, seeds, CALIBRATION_EPOCHS)[0]:
            path = path[_good(_errors(problem, path))]
            eta = _errors(problem, path)[:, end // 2 :].max()
            thresholds.append((eta, min(lateness(one, end, eta) for one in path)))
        for label, test in TESTS.items():

            def optimizer(momentum: Any, test: Any = test) -> optax.GradientTransformation:
                fixed = {"min_learning_rate": RATE, "max_learning_rate": RATE}
                return shbjax.reduce_on_stationarity(RATE, momentum, test=test, **fixed)

            found = _paths(problem, optimizer, MOMENTA, range(runs), DETECTION_EPOCHS)
            for momentum, (eta, kappa), path, fired in zip(
                MOMENTA, thresholds, *found, strict=True
            ):
                errors = _errors(problem, path)
                verdicts = [
                    _verdict(path[i], errors[i], min(fired[i], len(path[i]) - 1), eta, kappa)
                    for i in np.flatnonzero(_good(errors))
                ]
                shares = {
                    f"{kind} %": round(100 * verdicts.count(kind) / max(len(verdicts), 1))
                    for kind in ("early", "late", "good")
                }
                setting = {"problem": name, "momentum": momentum, "test": label}
                rows.append(setting | shares | {"runs": len(verdicts), "eta": eta, "kappa": kappa})
    output.write_csv(out / "error_rates.csv", rows)
    return rows


def _verdict(path: np.ndarray, errors: np.ndarray, step: int, eta: float, kappa: float) -> str:
    if step < 0:
        return "late"
    if errors[step] > eta:
        return "early"
    return "late" if lateness(path, step, eta) > kappa else "good"
