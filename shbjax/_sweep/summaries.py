"""Labels and quantiles for what `sweep` returns."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from shbjax._base.extras import require
from shbjax._base.host import to_numpy
from shbjax._base.trees import PyTree
from shbjax._drivers.result import Result
from shbjax._sweep.inputs import grid_axes

#: The seeds behind each array that `sweep` has returned, by its id, for as long as it lives.
_SEEDS: dict[int, np.ndarray] = {}


def remember_seeds(results: PyTree, seeds: np.ndarray | None) -> None:
    if seeds is None:
        return
    seeds = seeds.copy()
    for leaf in jax.tree.leaves(results):
        _SEEDS[id(leaf)] = seeds
        weakref.finalize(leaf, _SEEDS.pop, id(leaf), None)


def quantiles(
    values: Any,
    q: float | Sequence[float] = (0.1, 0.5, 0.9),
    *,
    axis: int,
    higher_is_better: bool = False,
) -> Any:
    """Quantiles over the seed axis, in which a failed (NaN) run counts as infinitely bad.

    Dropping such runs would flatter the survivors. Otherwise this is `numpy.quantile`. The values
    are losses, unless `higher_is_better` says that they are scores, such as accuracies.

    >>> shbjax.quantiles([1.0, 2.0, float("nan")], [0.25, 0.5, 0.9], axis=0).tolist()
    [1.5, 2.0, inf]
    >>> shbjax.quantiles([1.0, 2.0, float("nan")], 0.5, axis=0, higher_is_better=True).tolist()
    1.0
    """
    values = np.asarray(values, np.float64)
    values = np.where(np.isnan(values), -np.inf if higher_is_better else np.inf, values)
    low, high = (np.quantile(values, q, axis=axis, method=side) for side in ("lower", "higher"))
    with np.errstate(invalid="ignore"):
        between = np.quantile(values, q, axis=axis)
    worse, better = (low, high) if higher_is_better else (high, low)
    edge = np.where(np.isinf(better) & np.isfinite(worse), better, worse)
    return np.where(np.isfinite(low) & np.isfinite(high) & (low != high), between, edge)


def labelled(results: PyTree, grid: Mapping[str, Any] | None = None, *, seeds: Any = None) -> Any:
    """A sweep's results as an `xarray.Dataset`, with the grid's names and `"seed"` as dimensions.

    The seeds are labelled with the ints that `sweep` was given. For arrays that you computed from
    its results, pass them as `seeds`. Otherwise, and for keys, that dimension has no labels.

    A `Result` gives its history, along `"step"`, and `diverged_at`, `num_evaluations`,
    `num_skipped` and `status`. Any other pytree gives a variable for each leaf. Use
    `.to_dataframe()` for a tidy table. Needs the `labels` extra.

    >>> grid = {"a": [1, 2]}
    >>> results = shbjax.sweep(lambda key, a: {"twice": 2 * a}, range(3), grid=grid)
    >>> shbjax.labelled(results, grid).twice.sel(a=2).values.tolist()
    [4, 4, 4]
    """
    xarray = require("xarray", "labels")
    axes = grid_axes(grid)
    dims, sizes = (*axes, "seed"), tuple(map(len, axes.values()))
    coords = {name: v if v.ndim == 1 else np.arange(len(v)) for name, v in axes.items()}
    variables = {}

    def add(tree: PyTree, leading: tuple[str, ...]) -> None:
        for path, leaf in jax.tree.leaves_with_path(tree):
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "value"
            name += "_recorded" * (name in dims)  # such as a swept rate that is also recorded
            array = to_numpy(leaf)
            if array.shape[: len(sizes)] != sizes or array.ndim < len(leading):
                raise ValueError(
                    f"{name} has shape {array.shape}, which does not start with {leading} for a "
                    f"grid of shape {sizes}. Pass the grid that sweep was given."
                )
            rest = (f"{name}_axis{i}" for i in range(array.ndim - len(leading)))
            variables[name] = (*leading, *rest), array

    if isinstance(results, Result):
        if np.ndim(results.status) != len(dims):
            raise ValueError(f"The results' axes are not {dims}. Pass the grid sweep was given.")
        history = dict(results.history)
        coords["step"] = np.asarray(history.pop("step"))[(0,) * len(dims)]
        add(history, (*dims, "step"))
        add(
            {
                n: getattr(results, n)
                for n in ("diverged_at", "num_evaluations", "num_skipped", "status")
            },
            dims,
        )
    else:
        add(results, dims)
    dataset = xarray.Dataset(variables, coords)
    if seeds is None:
        seeds = next((_SEEDS[id(x)] for x in jax.tree.leaves(results) if id(x) in _SEEDS), None)
    elif len(seeds := np.asarray(seeds)) != dataset.sizes["seed"]:
        raise ValueError(
            f"The results have {dataset.sizes['seed']} seeds, but seeds has {len(seeds)}. "
            "Pass the seeds that sweep was given."
        )
    return dataset if seeds is None else dataset.assign_coords(seed=seeds)
