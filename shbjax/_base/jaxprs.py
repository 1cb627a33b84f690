"""Reading a jaxpr: what identifies it, which callbacks it makes, and the memory it may need."""

import enum
import functools
import hashlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from shbjax._base.host import to_numpy

_PROGRAMS = core.Jaxpr, core.ClosedJaxpr


class Callback(NamedTuple):
    function: Callable[..., Any]
    has_results: bool


class Contents(NamedTuple):
    """A jaxpr at any depth, but for its own closed-over arrays."""

    #: A digest of the operations and their wiring, the same in any process.
    structure: str
    #: The numbers written into it, and the arrays that inner programs close over.
    constants: list[np.ndarray]
    #: A digest of their bits.
    bits: bytes
    #: What only this process can compare, such as shardings.
    opaque: tuple[Any, ...]
    callbacks: list[Callback]
    primitives: set[str]
    #: The axis names of its collectives.
    axes: set[Any]


_READ: weakref.WeakKeyDictionary[Any, Contents] = weakref.WeakKeyDictionary()


_name_of = functools.cache(str)  # NumPy takes microseconds to name a dtype


def _type_of(array: Any) -> tuple[str, Any]:
    return _name_of(getattr(array, "dtype", None)), getattr(array, "shape", None)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | np.dtype | enum.Enum)


def _is_rule(value: Any) -> bool:
    """Beside an inner program, a function only says how to differentiate or batch it."""
    return callable(value) or hasattr(value, "call_wrapped")


def _comparable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing, so the program is compiled again
    return value


def _programs_in(value: Any) -> list[Any]:
    items = value if isinstance(value, tuple) else (value,)
    return [item for item in items if isinstance(item, _PROGRAMS)]


def read(program: Any) -> Contents:
    """The contents of an open or closed jaxpr. Inner ones are read once, since JAX reuses them."""
    jaxpr = getattr(program, "jaxpr", program)
    numbers = {var: n for n, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    words: list[Any] = [_type_of(var.aval) for var in numbers]
    opaque: list[Any] = [var.aval for var in numbers]
    constants, bits, callbacks, primitives, axes = [], hashlib.sha256(), [], set(), set()

    def constant(array: np.ndarray) -> None:
        words.append(_type_of(array))
        constants.append(array)
        bits.update(array.tobytes())

    def operands(atoms: Any) -> None:
        for atom in atoms:
            if isinstance(atom, core.Literal):
                constant(np.array(atom.val, getattr(atom.aval, "dtype", None)))
            else:
                words.append(numbers[atom])

    def inner(program: Any) -> None:
        if (found := _READ.get(program)) is None:
            found = _READ[program] = read(program)
        words.append(found.structure)
        constants.extend(found.constants)
        bits.update(found.bits)
        opaque.append(found.opaque)
        callbacks.extend(found.callbacks)
        primitives.update(found.primitives)
        axes.update(found.axes)

    for array in getattr(program, "consts", ()):
        constant(to_numpy(array))
    for eqn in jaxpr.eqns:
        words.append(name := eqn.primitive.name)
        primitives.add(name)
        opaque += eqn.primitive, _comparable(eqn.ctx)
        operands(eqn.invars)
        nests = {label: found for label, x in eqn.params.items() if (found := _programs_in(x))}
        for label, value in sorted(eqn.params.items()):
            if label == "callback":
                callbacks.append(Callback(value, bool(eqn.outvars)))
            elif label in nests:
                for each in nests[label]:
                    inner(each)
            elif nests and (label == "name" or _is_rule(value)):
                continue
            elif _is_plain(value):
                words += label, _name_of(value) if isinstance(value, np.dtype) else value
            else:
                opaque += label, _comparable(value)
        if name not in ("pvary", "axis_index"):
            used = eqn.params.get("axis_name", eqn.params.get("axes", ()))
            axes.update(x for x in (used if isinstance(used, tuple) else (used,)) if type(x) is str)
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    operands(jaxpr.outvars)
    structure = hashlib.sha256(repr(words).encode()).hexdigest()
    return Contents(structure, constants, bits.digest(), (*opaque,), callbacks, primitives, axes)


def for_keeping(program: Any, stand_in: Callable[[core.JaxprEqn], Any] | None = None) -> Any:
    """A copy that shares no NumPy scalar with the user, who may change it in place.

    Each callback becomes `stand_in(eqn)`, asked in the order of `read`.
    """

    def own(atom: Any) -> Any:
        shared = isinstance(atom, core.Literal) and isinstance(atom.val, np.ndarray)
        return core.Literal(np.array(atom.val), atom.aval) if shared else atom

    def replaced(label: str, value: Any, eqn: core.JaxprEqn) -> Any:
        if label == "callback" and stand_in is not None:
            return stand_in(eqn)
        if isinstance(value, tuple) and _programs_in(value):
            return getattr(value, "_make", tuple)([replaced(label, item, eqn) for item in value])
        if not isinstance(value, _PROGRAMS):
            return value
        # JAX itself keeps a `jit`, and lowers it only once.
        is_kept = eqn.primitive.name == "jit" and not (_READ.get(value) or read(value)).callbacks
        return value if is_kept else for_keeping(value, stand_in)

    def rewritten(jaxpr: Any) -> Any:
        eqns = [
            eqn.replace(
                invars=[*map(own, eqn.invars)],
                params={k: replaced(k, v, eqn) for k, v in sorted(eqn.params.items())},
            )
            for eqn in jaxpr.eqns
        ]
        return jaxpr.replace(eqns=eqns, outvars=[*map(own, jaxpr.outvars)])

    return rewritten(program) if isinstance(program, core.Jaxpr) else program.map_jaxpr(rewritten)
