"""How `sweep` learns that a run failed, even if its function returns only the parameters."""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from shbjax._drivers.result import Result, Status

_LISTENER: contextvars.ContextVar[Any] = contextvars.ContextVar("listener", default=None)


def report(status: jax.Array) -> None:
    """Tells the sweep that is being traced, unless a further transformation lies in between."""
    if (listener := _LISTENER.get()) is not None and listener[0] == get_opaque_trace_state():
        listener[1].append(status)


def with_status(call: Callable[[], Any]) -> tuple[Any, jax.Array]:
    """`call()`, and the highest status of the runs that it makes or returns."""
    seen: list[Any] = [Status.HEALTHY]
    token = _LISTENER.set((get_opaque_trace_state(), seen))
    try:
        output = call()
    finally:
        _LISTENER.reset(token)
    nodes = jax.tree.leaves(output, is_leaf=lambda node: isinstance(node, Result))
    seen += [node.status for node in nodes if isinstance(node, Result) and node.status is not None]
    return output, jnp.max(jnp.stack([jnp.max(jnp.asarray(x, jnp.int32)) for x in seen]))
