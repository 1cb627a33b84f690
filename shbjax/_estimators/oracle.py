"""The one implementation of gradient estimation, for `value_and_grad`, the link and `run`."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shbjax._base import keys
from shbjax._base.checks import check_floats
from shbjax._base.keys import Tag
from shbjax._base.staging import Trace
from shbjax._base.tracing import is_traced, manual_axes
from shbjax._base.trees import PyTree, has_shapes_of, widen
from shbjax._estimators import objective, resolution
from shbjax._estimators.protocol import Estimate, Estimator, Query, check_estimator


@dataclasses.dataclass(frozen=True)
class Oracle:
    """An objective, with the way to get its gradient. See `value_and_grad` for the fields."""

    fun: Callable[..., Any]
    estimator: Estimator | None
    has_aux: bool = False
    noise_key: str | None = None
    data_axis: str | None = None
    block_axis: str | None = None

    def __post_init__(self) -> None:
        check_estimator(self.estimator)
        objective.check(self.fun, self.noise_key)

    def init(self, params: PyTree) -> Any:
        return None if self.estimator is None else self.estimator.init(params)

    def with_batch(
        self, sample: Any, args: tuple[Any, ...], data: Any, step: Any
    ) -> tuple[Any, ...]:
        """The objective's arguments, led by the step's batch if there is a `sample`."""
        if sample is None:
            return args
        key = keys.stream(keys.per_device(data, self.data_axis), Tag.BATCH, step).key()
        if is_traced():
            objective.check_sample(sample, key)
        return sample(key), *args

    def evaluate(
        self, params: PyTree, args: tuple[Any, ...], data: jax.Array, step: Any, number: Any = 0
    ) -> tuple[jax.Array, Any]:
        """The step's evaluation with this number, as `(value, aux)`."""
        kwargs = {}
        if self.noise_key is not None:
            number = number if self.noise_key == "independent" else 0
            local = keys.per_device(data, self.data_axis)
            kwargs["key"] = keys.stream(local, Tag.OBJECTIVE_NOISE, step, number).key()
        precision = getattr(self.estimator, "precision", "highest" if self.estimator else None)
        with jax.default_matmul_precision(precision) if precision else contextlib.nullcontext():
            value, aux = objective.call(self.fun, self.has_aux, params, *args, **kwargs)
        return (value if self.data_axis is None else lax.pmean(value, self.data_axis)), aux

    def query(self, params: PyTree, args: tuple[Any, ...], data: jax.Array, step: Any) -> Query:
        local = keys.per_device(keys.first_device(data, self.data_axis), self.block_axis)
        return Query(
            params,
            keys.stream(local, Tag.DIRECTION, step),
            lambda point, number: self.evaluate(point, args, data, step, number),
            self.block_axis,
        )

    def estimate(
        self, params: PyTree, args: tuple[Any, ...], data: jax.Array, step: Any, state: Any
    ) -> tuple[Estimate, Any]:
        """The estimate and the next state, with no check that the radius moves the parameters."""
        if self.estimator is None:
            return self._autodiff(params, args, data, step), None
        name = type(self.estimator).__name__
        check_floats(params, name)
        query = self.query(jax.tree.map(jnp.asarray, params), args, data, step)
        if manual_axes() and self.data_axis is None and self.block_axis is None:
            _refuse_unnamed_axes(Trace(query.value, query.params, 0))
        return _checked(name, self.estimator.estimate(state, query), params, state)

    def checked_estimate(
        self, params: PyTree, args: tuple[Any, ...], data: jax.Array, step: Any, state: Any
    ) -> tuple[Estimate, Any]:
        """`estimate`. An unresolved radius raises, or under tracing makes the gradient NaN."""
        if (radius := resolution.radius_of(self.estimator, state, step, params)) is None:
            return self.estimate(params, args, data, step, state)
        if not is_traced():
            check_floats(params, type(self.estimator).__name__)
            resolution.check_radius(params, radius)
            return self.estimate(params, args, data, step, state)
        found, state = self.estimate(params, args, data, step, state)
        healthy = resolution.fault(params, radius) == resolution.NONE
        # The NaN is made from the parameters, so that the gradient follows their sharding.
        grad = jax.tree.map(lambda g, x: jnp.where(healthy, g, x * jnp.nan), found.grad, params)
        return found._replace(grad=grad), state

    def _autodiff(
        self, params: PyTree, args: tuple[Any, ...], data: jax.Array, step: Any
    ) -> Estimate:
        check_floats(params, "Autodiff")
        (value, aux), grad = jax.value_and_grad(self.evaluate, has_aux=True)(
            params, args, data, step
        )
        if self.data_axis is not None:
            grad = lax.pmean(grad, self.data_axis)
        if (axis := self.block_axis) is not None:
            # Under pmap, every device's copy of a psum contributes to the gradient.
            copies = jax.grad(lambda x: lax.psum(x, axis))(lax.axis_index(axis).astype(float))
            grad = jax.tree.map(lambda g: g / copies.astype(g.dtype), grad)
        return Estimate(widen(value), grad, 1, aux)


def _checked(name: str, answer: Any, params: PyTree, state: Any) -> tuple[Estimate, Any]:
    if type(answer) is not tuple or len(answer) != 2 or not isinstance(answer[0], Estimate):
        raise TypeError(f"{name}.estimate must return the pair (shbjax.Estimate(...), state).")
    found, after = answer
    if not has_shapes_of((found.value, found.grad), (0.0, params)):
        raise TypeError(
            f"{name}.estimate must give a scalar value, and a grad with the structure and shapes "
            "of query.params. The order is Estimate(value, grad, evaluations)."
        )
    if not has_shapes_of(after, state):
        raise TypeError(f"{name}.estimate must return a state with the shapes that init gives.")
    return found._replace(value=widen(found.value)), after


def _refuse_unnamed_axes(evaluation: Trace) -> None:
    """Devices that share a value must probe one direction, or each its own. Only users know."""
    for axis in evaluation.contents.axes & set(manual_axes()):
        raise ValueError(
            f"The objective combines the devices of axis {axis!r}, so their probes must be "
            f"coordinated. Pass block_axis={axis!r} if each holds a part of the parameters, or "
            f"data_axis={axis!r} if each holds a part of the data."
        )
