"""The second paper's experiments on real data: the automatic rate, and its ablation."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import shbjax
from shbjax import problems
from shbjax._experiments import output
from shbjax._experiments.datasets import Split
from shbjax._experiments.output import Row

BATCH, MOMENTUM, L2 = 20, 0.8, 1e-4
MOMENTA = (0.2, 0.4, 0.6, 0.8)
_MOMENTUM_COLOURS = ("#9ecae1", "#4292c6", "#08519c", "#000000")
_Factory = Callable[[Any, Any, int], optax.GradientTransformation]


def _algorithm_2(rate: Any, momentum: Any, epoch: int, **options: Any) -> Any:
    factor = options.pop("factor", 0.5)
    test = shbjax.InnerProductTest(epoch, **options)
    return shbjax.reduce_on_stationarity(rate, momentum, test=test, factor=factor)


SCHEDULES: dict[str, tuple[_Factory, str]] = {
    "Algorithm 2": (_algorithm_2, "#D55E00"),
    "drift test (default)": (lambda a, m, _: shbjax.reduce_on_stationarity(a, m), "#009E73"),
    "rate / n": (
        lambda a, m, _: shbjax.heavy_ball(shbjax.schedules.power_decay(a, 1), m),
        "#0072B2",
    ),
    "constant": (lambda a, m, _: shbjax.heavy_ball(a, m), "#999999"),
}


class Trainer:
    """Logistic or softmax regression on one data set, recorded once an epoch."""

    def __init__(self, data: Split, epochs: int, seeds: int) -> None:
        make = problems.logistic_regression if data.binary else problems.softmax_regression
        self.data, self.epochs, self.seeds = data, epochs, seeds
        self.problem = make(*data.train, l2=L2, batch_size=BATCH)
        self.epoch = max(len(data.train[1]) // BATCH, 1)

    def accuracy(self, params: jax.Array, _: Any) -> jax.Array:
        logits = jnp.asarray(self.data.test[0]) @ params[:-1] + params[-1]
        guesses = logits > 0 if self.data.binary else logits.argmax(axis=-1)
        return jnp.mean(guesses == self.data.test[1])

    def train(
        self, make: _Factory, rates: Sequence[float], momenta: Sequence[float], *names: str
    ) -> dict[str, np.ndarray]:
        """Histories of shape (setting, seed, epoch), over whichever of the two lists is longer."""

        def one(key: jax.Array, rate: jax.Array, momentum: jax.Array) -> dict[str, Any]:
            return shbjax.run(
                self.problem.fun,
                make(rate, momentum, self.epoch),
                self.problem.init(key),
                num_steps=self.epochs * self.epoch + 1,
                key=key,
                sample=self.problem.sample,
                record={"accuracy": self.accuracy, **dict.fromkeys(names)},
                record_every=self.epoch,
            ).history

        grid = {"rate": rates, "momentum": momenta}
        history = shbjax.sweep(one, range(self.seeds), grid=grid, progress=False)
        return {name: x.reshape(-1, *x.shape[2:]) for name, x in history.items()}


def _tidy(fixed: Row, history: dict[str, np.ndarray], setting: int) -> list[Row]:
    names = [name for name in history if name not in ("step", "value")]
    return [
        fixed
        | {"seed": seed, "epoch": epoch}
        | {n: history[n][setting, seed, epoch] for n in names}
        for seed, epoch in np.ndindex(history["step"].shape[1:])
    ]


def _final_median(accuracy: np.ndarray) -> float:
    return float(shbjax.quantiles(accuracy[:, -1], 0.5, axis=0, higher_is_better=True))


def _accuracy_axes(ax: Any, values: np.ndarray, title: str) -> None:
    low, high = np.nanquantile(values[..., 1:], [0.01, 1])
    ax.set(title=title, xlabel="epoch", ylabel="held-out accuracy", ylim=(low - 0.01, high + 0.01))


def against_schedules(trainer: Trainer, rates: Sequence[float], path: Path) -> list[Row]:
    figure, [axes] = output.figure(1, len(rates))
    rows, summary, curves = [], [{"data": trainer.data.name, "rate": rate} for rate in rates], []
    for label, (make, colour) in SCHEDULES.items():
        history = trainer.train(make, rates, [MOMENTUM])
        curves.append(history["accuracy"])
        for i, rate in enumerate(rates):
            accuracy = history["accuracy"][i]
            shbjax.plot.band(accuracy, ax=axes[i], label=label, color=colour, higher_is_better=True)
            rows += _tidy({"schedule": label, "rate": rate}, history, i)
            summary[i][label] = _final_median(accuracy)
    for ax, rate in zip(axes, rates, strict=True):
        _accuracy_axes(ax, np.stack(curves), f"initial rate {rate:g}")
        ax.get_legend().remove()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    output.save(figure, rows, path, trainer.data.name)
    return summary


def _first_epoch(happened: np.ndarray) -> np.ndarray:
    return np.where(happened.any(axis=-1), happened.argmax(axis=-1), np.inf)


def by_momentum(trainer: Trainer, rate: float, path: Path, *, reduce: bool) -> list[Row]:
    """Algorithm 2 from each momentum. Without `reduce`, the ablation at a constant rate."""

    def make(rate: Any, momentum: Any, epoch: int) -> Any:
        options = {} if reduce else {"low_momentum": None, "factor": 1.0}
        return _algorithm_2(rate, momentum, epoch, **options)

    names = "statistic", "momentum", "stationary_at", "num_cuts"
    history = trainer.train(make, [rate], MOMENTA, *names)
    now = history["momentum"]
    lowered = _first_epoch((now > 0) & (now < now[..., :1]))  # zero is a restart from rest
    fired = _first_epoch(history["stationary_at"] >= 0)
    figure, [(left, right)] = output.figure(1, 2, (5.6, 3.6))
    rows, summary = [], []
    for i, (momentum, colour) in enumerate(zip(MOMENTA, _MOMENTUM_COLOURS, strict=True)):
        accuracy, statistic = history["accuracy"][i], history["statistic"][i]
        for ax, values in (left, accuracy[0]), (right, statistic[0]):
            ax.plot(values, color=colour, label=f"momentum {momentum}")
            for marker, epoch in ("v", lowered[i, 0]), ("o", fired[i, 0]):
                if np.isfinite(epoch):
                    ax.plot(epoch, values[int(epoch)], marker, color=colour, markeredgecolor="red")
        rows += _tidy({"initial_momentum": momentum}, history, i)
        summary.append(
            {
                "momentum": momentum,
                "epoch lowered": float(shbjax.quantiles(lowered[i], 0.5, axis=0)),
                "epoch first fired": float(shbjax.quantiles(fired[i], 0.5, axis=0)),
                "cuts": float(np.median(history["num_cuts"][i, :, -1])),
                "accuracy": _final_median(accuracy),
            }
        )
    _accuracy_axes(left, history["accuracy"], "triangle: momentum lowered; dot: first detection")
    right.axhline(0, color="grey", linewidth=0.8)
    right.set(
        xlabel="epoch", ylabel="sum of inner products", title="the statistic", yscale="symlog"
    )
    left.legend(loc="lower right")
    kind = "Algorithm 2" if reduce else "No momentum reduction, constant rate"
    output.save(figure, rows, path, f"{kind}: {trainer.data.name}, rate {rate:g}, first seed")
    return summary
