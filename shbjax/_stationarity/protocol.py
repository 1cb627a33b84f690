"""What a stationarity test sees, and what it answers."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp

from shbjax._base.tracing import any_lane, only_when
from shbjax._base.trees import PyTree, inner, wide_dtype
from shbjax._base.xla import is_small

T = TypeVar("T")


class Observation(NamedTuple):
    """One step, before its update is applied."""

    grad: PyTree  # zero if it was not finite
    energy: jax.Array  # its squared norm
    usable: jax.Array  # whether it was finite
    params: PyTree
    last_move: PyTree  # the previous step's displacement, if the test asked for it
    axis_name: str | None
    momentum: Any = 0.0

    def inner(self, left: PyTree, right: PyTree) -> jax.Array:
        return inner(left, right, self.axis_name).astype(self.energy.dtype)

    def measure_if(self, due: jax.Array, measure: Callable[[], T]) -> T:
        """Scalars that cost a pass over the parameters, skipped when they are not due."""
        return measure() if is_small(self.grad) else only_when(any_lane(due), measure)


class Verdict(NamedTuple):
    statistic: jax.Array
    stationary: jax.Array
    #: The most momentum that the next step may have. Zero restarts it from rest.
    momentum_limit: Any = 1.0
    #: The gradients keep pointing one way, so a larger rate would help.
    drifting: Any = False
    #: Their mean squared norm while they did.
    energy: Any = None
    #: The last step's `drifting` was mistaken, so its raise should be taken back.
    retracted: Any = False


@runtime_checkable
class Test(Protocol):
    def init(self, params: PyTree) -> Any: ...

    def observe(self, state: Any, seen: Observation) -> tuple[Any, Verdict]: ...


def scalar(params: PyTree, value: Any = 0.0) -> jax.Array:
    return jnp.full((), value, wide_dtype(*jax.tree.leaves(params)))


def no_limit(like: PyTree) -> jax.Array:
    """The largest float. A state that held infinity would trip `jax_debug_infs`."""
    return scalar(like, jnp.finfo(wide_dtype(*jax.tree.leaves(like))).max)


def count(value: int = 0) -> jax.Array:
    return jnp.full((), value, jnp.int32)
