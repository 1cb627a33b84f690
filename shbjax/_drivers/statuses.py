"""How `sweep` learns that a run failed, even if its function returns only the parameters."""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from shbjax._drivers.result import Result, Status

#: In place of a status: the run went without the guard, and must be repeated with it.
REPEAT = 99


@dataclasses.dataclass
class _Listener:
    trace: Any
    repeats: bool
    seen: list[Any]


_LISTENER: contextvars.ContextVar[_Listener | None] = contextvars.ContextVar("sweep", default=None)


def _listener() -> _Listener | None:
    """That of the sweep that is being traced, unless a further transformation lies in between."""
    found = _LISTENER.get()
    return found if found is not None and found.trace == get_opaque_trace_state() else None


def report(status: jax.Array) -> None:
    if (listener := _listener()) is not None:
        listener.seen.append(status)


def can_repeat() -> bool:
    """Whether someone will hear `repeat_if`."""
    return (listener := _listener()) is not None and listener.repeats


def repeat_if(flag: jax.Array) -> None:
    report(jnp.where(flag, REPEAT, Status.HEALTHY))


def with_status(call: Callable[[], Any], repeats: bool) -> tuple[Any, jax.Array]:
    """`call()`, and the highest status of the runs that it makes or returns.

    Only if the caller `repeats` can that be `REPEAT`.
    """
    seen: list[Any] = [Status.HEALTHY]
    token = _LISTENER.set(_Listener(get_opaque_trace_state(), repeats, seen))
    try:
        output = call()
    finally:
        _LISTENER.reset(token)
    nodes = jax.tree.leaves(output, is_leaf=lambda node: isinstance(node, Result))
    seen += [node.status for node in nodes if isinstance(node, Result) and node.status is not None]
    return output, jnp.max(jnp.stack([jnp.max(jnp.asarray(x, jnp.int32)) for x in seen]))
