"""What an estimator is asked, and what it answers."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from shbjax._base.keys import MAX_INDEX, Stream
from shbjax._base.trees import PyTree


class Estimate(NamedTuple):
    """An estimator's answer.

    Attributes:
        value: The mean of the step's values; or with `gives_objective`, the value at the params.
        grad: The estimate, a tree like the params.
        evaluations: How often the step called the objective.
        aux: What `Query.value_and_aux` returned beside `value`. If it is None, metrics and model
            state cost one more evaluation.
        evidence: 1 if the values differed by more than their rounding, -1 if rounding could have
            hidden a slope, and 0 if neither. A run that never has 1 can be `PROBES_EQUAL`.
        steepest: The largest slope measured. Giving it promises that `grad` is as finite as the
            values, which spares the guard a pass.
    """

    value: jax.Array
    grad: Any
    evaluations: Any
    aux: Any = None
    evidence: Any = 1
    steepest: Any = None


class Query:
    """One step's question to an estimator: the gradient at `params`, on this step's batch.

    Attributes:
        params: Where to estimate. Frozen leaves are None.
        stream: The step's `Stream`.
        block_axis: The `pmap` axis over which the parameters are split, if any.
    """

    def __init__(
        self,
        params: PyTree,
        stream: Stream,
        evaluate: Callable[[PyTree, Any], tuple[jax.Array, Any]],
        block_axis: str | None = None,
    ) -> None:
        self.params, self.stream, self.block_axis = params, stream, block_axis
        self._evaluate, self._unused_numbers = evaluate, itertools.count(MAX_INDEX - 1, -1)

    def value_and_aux(self, point: PyTree, number: Any = None) -> tuple[jax.Array, Any]:
        """The objective at a point, and its other outputs. JAX can differentiate it.

        Under `noise_key="independent"`, each call has its own noise. A call inside `vmap` or a
        compiled loop stands for many, so give each of those its own `number`, from 1.
        """
        return self._evaluate(point, next(self._unused_numbers) if number is None else number)

    def value(self, point: PyTree, number: Any = None) -> jax.Array:
        """The first part of `value_and_aux`."""
        return self.value_and_aux(point, number)[0]


@runtime_checkable
class Estimator(Protocol):
    """A way to estimate gradients, for `run`, `value_and_grad` and `estimate_gradient`.

    Any object with `init` and `estimate` is one. Both must be pure. These members are optional:

    Attributes:
        gives_objective: True if `Estimate.value` is the objective at the params.
        radius_at: `radius_at(state, step, params)` is how far that step probes, as a number or a
            prefix tree. The guard then checks that the dtype can resolve it.
        most_evaluations: `most_evaluations(query)` bounds a step's cost from its stream and the
            params' shapes. `budget=` needs it unless `Estimate.evaluations` is a Python int.
        precision: The matmul precision of evaluations. It is `"highest"` if missing.
    """

    def init(self, params: PyTree) -> Any:
        """The first state: a pytree of arrays, or None."""

    def estimate(self, state: Any, query: Query) -> tuple[Estimate, Any]:
        """The step's `Estimate`, and the next state, with the shapes of the first."""


def check_estimator(estimator: Any) -> None:
    if estimator is not None and (
        isinstance(estimator, type) or not isinstance(estimator, Estimator)
    ):
        raise TypeError(
            f"estimator must be an instance of SPSA, FiniteDifference or another class with init "
            f"and estimate, not {estimator!r}. For example, pass shbjax.SPSA(0.01)."
        )


def gives_objective(estimator: Estimator | None) -> bool:
    """Whether the value beside the gradient is the objective at the point, or a mean of probes."""
    return estimator is None or bool(getattr(estimator, "gives_objective", False))


class Averaged(NamedTuple):
    """Marks a leaf of the aux that is wanted as a mean over probes."""

    leaf: jax.Array


def is_averaged(node: Any) -> bool:
    return isinstance(node, Averaged)


def pooled(aux: PyTree) -> PyTree:
    """One aux for several stacked ones: the first, or the mean where that is asked for."""

    def pool(rows: Any) -> Any:
        return Averaged(jnp.mean(rows.leaf, axis=0)) if is_averaged(rows) else rows[0]

    return jax.tree.map(pool, aux, is_leaf=is_averaged)
