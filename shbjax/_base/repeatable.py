"""Refusing a function that draws outside JAX, whose first draw would be compiled in."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from shbjax._base.host import to_numpy
from shbjax._base.staging import Trace
from shbjax._base.trees import PyTree

#: Arrays from two traces are compared at up to this many evenly spread elements.
_COMPARED_ELEMENTS = 2**14
#: For each function that has passed, the structure of its trace.
_PASSED: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def _glimpse(array: Any) -> Any:
    if isinstance(array, np.ndarray):  # copied, since a loader may refill one buffer
        return array.flat[:: array.size // _COMPARED_ELEMENTS + 1].tobytes()
    return None if isinstance(array, jax.core.Tracer) else array


def _same(a: Any, b: Any) -> bool:
    if a is b or not (isinstance(a, jax.Array) and isinstance(b, jax.Array)):
        return a is b or (isinstance(a, bytes) and a == b)
    return _glimpse(to_numpy(a)) == _glimpse(to_numpy(b))


def _look(trace: Trace) -> list[Any]:
    return [trace.contents.structure.encode(), trace.contents.bits, *map(_glimpse, trace.consts)]


def repeatable_trace(
    owner: Any, refusal: str, repeats: Callable[[Trace], int], fun: Any, *args: PyTree
) -> Trace:
    """Traces `fun`, which calls the user's `owner`. Raises unless `repeats` more traces agree."""
    trace = Trace(fun, *args)
    with contextlib.suppress(TypeError):  # the owner cannot be remembered
        if _PASSED.get(owner) == trace.contents.structure:
            return trace
    first = _look(trace)
    for _ in range(repeats(trace)):
        del trace  # or JAX would reuse its copy of a NumPy array that has been refilled
        try:
            trace = Trace(fun, *args)
        except StopIteration:
            raise ValueError(refusal) from None
        if not all(map(_same, first, _look(trace))):
            raise ValueError(refusal)
    with contextlib.suppress(TypeError):
        _PASSED[owner] = trace.contents.structure
    return trace
