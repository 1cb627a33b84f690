"""The one implementation of gradient estimation. `estimate_gradient` and `run` call it."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shbjax._base import keys
from shbjax._base.checks import RADIUS, check_floats
from shbjax._base.keys import KeyLike, Tag
from shbjax._base.staging import Trace
from shbjax._base.tracing import is_traced, manual_axes
from shbjax._base.trees import PyTree, flatten, shapes_of, widen
from shbjax._estimators import objective, resolution
from shbjax._estimators.finite_difference import FiniteDifference
from shbjax._estimators.probing import Estimate, Leaves, Prober
from shbjax._estimators.spsa import SPSA
from shbjax._estimators.stencils import make_stencil

Estimator = SPSA | FiniteDifference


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
        if self.block_axis is not None and isinstance(self.estimator, FiniteDifference):
            raise ValueError(
                "FiniteDifference cannot take block_axis: every device would move a coordinate at "
                "once. Use SPSA, or shard the parameters with jax.device_put."
            )

    def radius(self, step: Any) -> Any:
        return None if self.estimator is None else RADIUS.at(self.estimator.radius, step)

    def with_batch(
        self, sample: Any, args: tuple[Any, ...], data: Any, step: Any
    ) -> tuple[Any, ...]:
        """The objective's arguments, led by the step's batch if there is a `sample`."""
        if sample is None:
            return args
        key = keys.user_key(keys.stream(keys.per_device(data, self.data_axis), Tag.BATCH, step))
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
            kwargs["key"] = keys.user_key(keys.stream(local, Tag.OBJECTIVE_NOISE, step, number))
        precision = self.estimator and self.estimator.precision
        with jax.default_matmul_precision(precision) if precision else contextlib.nullcontext():
            value, aux = objective.call(self.fun, self.has_aux, params, *args, **kwargs)
        return (value if self.data_axis is None else lax.pmean(value, self.data_axis)), aux

    def estimate(
        self, params: PyTree, args: tuple[Any, ...], data: jax.Array, step: Any
    ) -> Estimate:
        """The estimate, with no check that the radius moves the parameters."""
        if self.estimator is None:
            return self._autodiff(params, args, data, step)
        check_floats(params, type(self.estimator).__name__)
        leaves, structure = flatten(params)
        leaves = [jnp.asarray(leaf) for leaf in leaves]

        def evaluate(point: Leaves, number: Any) -> tuple[jax.Array, Any]:
            return self.evaluate(structure.unflatten(point), args, data, step, number)

        if manual_axes() and self.data_axis is None and self.block_axis is None:
            _refuse_unnamed_axes(Trace(evaluate, leaves, 0))
        stencil = make_stencil(self.estimator.stencil, self.estimator.order)
        centre, aux = evaluate(leaves, 0) if stencil.uses_centre else (None, None)
        local = keys.per_device(keys.first_device(data, self.data_axis), self.block_axis)
        block, source = None, keys.stream(local, Tag.PROBED_BLOCK, step)
        if self.estimator.blocks is not None:
            block = self.estimator.blocks.draw(source, shapes_of(leaves))
        prober = Prober(evaluate, leaves, stencil, self.radius(step), centre)
        found = self.estimator.estimate(prober, keys.stream(local, Tag.DIRECTION, step), block)
        if centre is not None:
            found = found._replace(value=widen(centre), aux=aux, evaluations=found.evaluations + 1)
        return found._replace(grad=structure.unflatten(found.grad))

    def checked_estimate(
        self, params: PyTree, args: tuple[Any, ...], data: jax.Array, step: Any
    ) -> Estimate:
        """The estimate. An unresolved radius raises, or under tracing makes the gradient NaN."""
        if self.estimator is None:
            return self.estimate(params, args, data, step)
        if not is_traced():
            check_floats(params, type(self.estimator).__name__)
            resolution.check_radius(params, self.radius(step))
            return self.estimate(params, args, data, step)
        found = self.estimate(params, args, data, step)
        healthy = resolution.fault(params, self.radius(step)) == resolution.NONE
        # The NaN is made from the parameters, so that the gradient follows their sharding.
        grad = jax.tree.map(lambda g, x: jnp.where(healthy, g, x * jnp.nan), found.grad, params)
        return found._replace(grad=grad)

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
        return Estimate(widen(value), aux, grad, 1, 1)


def _refuse_unnamed_axes(evaluation: Trace) -> None:
    """Devices that share a value must probe one direction, or each its own. Only users know."""
    for axis in evaluation.contents.axes & set(manual_axes()):
        raise ValueError(
            f"The objective combines the devices of axis {axis!r}, so their probes must be "
            f"coordinated. Pass block_axis={axis!r} if each holds a part of the parameters, or "
            f"data_axis={axis!r} if each holds a part of the data."
        )


def check_estimator(estimator: Any) -> None:
    if estimator is not None and not isinstance(estimator, SPSA | FiniteDifference):
        raise TypeError(
            f"estimator must be an instance of SPSA or FiniteDifference, not {estimator!r}. "
            "For example, pass shbjax.SPSA(0.01)."
        )


def gives_objective(estimator: Estimator | None) -> bool:
    """Whether the value beside the gradient is the objective at the point, or a mean of probes."""
    return estimator is None or estimator.stencil == "forward"


def value_and_grad(
    fun: Callable[..., Any],
    estimator: Estimator | None,
    *,
    has_aux: bool = False,
    noise_key: str | None = None,
    data_axis: str | None = None,
    block_axis: str | None = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `jax.value_and_grad`, from function values alone.

    Args:
        fun: The objective `fun(params, *args)`. All of a step's probes get the same `args`.
        estimator: `SPSA`, `FiniteDifference`, or None for autodiff.
        has_aux: `fun` returns `(value, aux)`. The aux is that of the step's first evaluation.
        noise_key: Call `fun(params, *args, key=...)` with a key that is new each step, and
            `"shared"` by the step's probes (dropout) or `"independent"` for each (measurements).
        data_axis: The `pmap` axis over which the data is split. Values are averaged over it, and
            all devices probe the first device's direction, so only scalars are exchanged.
        block_axis: The `pmap` axis over which the parameters are split; `fun` returns the total
            on every device. Each device probes its own direction, and autodiff's surplus factor
            is removed.

    Returns:
        `g(params, *args, key, step=0) -> (value, grad)`. Pass a new key or a new step each time;
        the step also drives schedules. The value is the mean of the probes for a central stencil,
        and the objective at `params` otherwise. If the radius is too small to move the parameters,
        `g` raises, or under `jit` returns a NaN gradient.

    >>> g = shbjax.value_and_grad(lambda x: jnp.sum(x**2), shbjax.SPSA(0.01, num_probes=8))
    >>> value, grad = jax.jit(g)(jnp.ones(3), key=jax.random.key(0), step=7)
    >>> grad.shape
    (3,)
    """
    oracle = Oracle(fun, estimator, has_aux, noise_key, data_axis, block_axis)

    def estimate(
        params: PyTree, *args: Any, key: KeyLike | None = None, step: Any = 0
    ) -> tuple[Any, PyTree]:
        found = oracle.checked_estimate(params, args, keys.key_data(key), step)
        return ((found.value, found.aux) if has_aux else found.value), found.grad

    return estimate
