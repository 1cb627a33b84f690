"""Recognising a Python function again, in another process."""

import dis
import functools
import hashlib
import numbers
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from shbjax._base.host import to_numpy

_DEEPEST = 8
_STORES = {"STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR"}


class Description(NamedTuple):
    name: str
    #: A digest of its bytecode, led by the version of Python that can compare it.
    code: str
    #: A digest of the data and the functions that it uses. It may change for harmless reasons.
    surroundings: str

    def is_another(self, stored: "Description") -> bool:
        comparable = self.code.split()[0] == stored.code.split()[0]
        return self.name != stored.name or (comparable and self.code != stored.code)


def _unwrapped(thing: Any) -> Any:
    """The function that does the work."""
    for attribute in "callback_func", "__func__":  # of JAX's callbacks, and of methods
        if hasattr(type(thing), attribute) or attribute in getattr(thing, "__dict__", ()):
            return _unwrapped(getattr(thing, attribute))
    if isinstance(thing, functools.partial):
        return _unwrapped(thing.func)
    call = type(thing).__call__ if callable(thing) else None
    return call if isinstance(call, types.FunctionType) else thing


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _instructions(function: Any) -> Iterator[dis.Instruction]:
    for code in _nested(function.__code__) if isinstance(function, types.FunctionType) else ():
        yield from dis.get_instructions(code)


def _code(function: Any) -> str:
    """Its instructions, which leave out comments, the docstring and line numbers."""

    def text(value: Any) -> str:
        if isinstance(value, frozenset):
            return str(sorted(map(repr, value)))
        return "code" if isinstance(value, types.CodeType) else repr(value)

    return " ".join(f"{step.opname} {text(step.argval)}" for step in _instructions(function))


def _surroundings(thing: Any, depth: int, seen: set[int]) -> Iterator[bytes]:
    """Lists, and names that the code itself assigns, are left out: they are logs and counters."""
    if isinstance(thing, numbers.Number | str | bytes | np.generic | None):
        yield repr(thing).encode()
    elif isinstance(thing, np.ndarray | jax.Array):
        yield b"" if thing.dtype == object else to_numpy(thing).tobytes()
    elif depth and id(thing) not in seen and not isinstance(thing, type | types.ModuleType):
        seen.add(id(thing))
        yield _code(thing).encode() if isinstance(thing, types.FunctionType) else b""
        for part in _parts(thing):
            yield from _surroundings(part, depth - 1, seen)


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, tuple):
        return list(thing)
    if isinstance(thing, dict):
        return [value for value in thing.values() if not isinstance(value, int)]
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if hasattr(type(thing), "callback_func") or "callback_func" in getattr(thing, "__dict__", ()):
        return [thing.callback_func]
    steps = list(_instructions(function := _unwrapped(thing)))
    assigned = {step.argval for step in steps if step.opname in _STORES}
    if not isinstance(thing, types.FunctionType):
        held = getattr(getattr(thing, "__self__", thing), "__dict__", {})
        if isinstance(getattr(thing, "__self__", None), types.ModuleType):  # a builtin
            return [thing.__name__]
        return [function, *(value for name, value in held.items() if name not in assigned)]
    names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    # Another module's function is known by its code alone, or this would read whole libraries.
    used = {
        name: _code(value) if _is_foreign(value, thing) else value
        for name in names
        if (value := thing.__globals__.get(name)) is not None
    }
    for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
        used[name] = cell.cell_contents if cell != types.CellType() else None
    defaults = *(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()
    return [*defaults, *(value for name, value in used.items() if name not in assigned)]


def _is_foreign(value: Any, user: types.FunctionType) -> bool:
    return isinstance(value, types.FunctionType) and value.__module__ != user.__module__


def describe(thing: Any, *args: Any) -> Description:
    function, surroundings = _unwrapped(thing), hashlib.sha256()
    name = getattr(function, "__qualname__", getattr(function, "__name__", type(function).__name__))
    for piece in _surroundings((thing, *args), _DEEPEST, set()):
        surroundings.update(piece)
    code = hashlib.sha256(_code(function).encode()).hexdigest()
    return Description(name, f"{sys.implementation.cache_tag} {code}", surroundings.hexdigest())
