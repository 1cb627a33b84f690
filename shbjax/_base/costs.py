"""What a jaxpr may cost in memory and in time, to choose a form before anything is compiled."""

import math
from collections.abc import Iterable
from typing import Any

import jax
from jax import lax
from jax.extend import core

from shbjax._base.platforms import accelerator_form, is_draw

#: Rough figures for a recent GPU. XLA fuses about ten equations into a kernel, so each bears a
#: tenth of a launch and of the traffic that it would have alone.
_SECONDS_AN_EQUATION, _BYTES_A_SECOND, _FLOPS_A_SECOND = 1.5e-7, 3e13, 3e13
#: Hashing a word takes about as long as moving it this many times.
_HASH_PASSES = 100
PRODUCTS = {"dot_general", "conv_general_dilated"}
#: Their shapes do not tell how long they take.
_UNKNOWN = {"while", "pallas_call", "ffi_call"} | {
    each.name for each in vars(lax.linalg).values() if isinstance(each, core.Primitive)
}


def size_in_bytes(like: Any) -> int:
    dtype = getattr(like, "dtype", None)  # tokens have none
    return 0 if dtype is None else math.prod(like.shape) * dtype.itemsize


def bytes_in(tree: Any) -> int:
    return sum(map(size_in_bytes, jax.tree.leaves(tree)))


def has_layers(tree: Any) -> bool:
    """Whether each leaf is under half of the whole."""
    return 2 * max(map(size_in_bytes, jax.tree.leaves(tree)), default=0) < bytes_in(tree)


def bytes_of(atoms: Iterable[Any]) -> int:
    return sum(size_in_bytes(atom.aval) for atom in atoms)


def type_of(atom: Any) -> Any:
    """A variable's or a literal's shape and dtype, which JAX's annotations leave out."""
    return atom.aval


def _inner(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    form = accelerator_form(eqn)
    return list(core.jaxprs_in_params(eqn.params)) if form is None else [form.jaxpr]


def peak_bytes(jaxpr: core.Jaxpr, shared: int = 0) -> int:
    """The most memory that is live at once if nothing is fused, which XLA seldom exceeds.

    It leaves out closed-over arrays, and the first `shared` inputs.
    """
    last_use = {}
    for position, atoms in enumerate([*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]):
        last_use.update({atom: position for atom in atoms if isinstance(atom, core.Var)})
    uncounted = {*jaxpr.constvars, *jaxpr.invars[:shared]}
    peak = live = bytes_of(jaxpr.invars[shared:])
    for position, eqn in enumerate(jaxpr.eqns):
        live += bytes_of(eqn.outvars)
        peak = max(peak, live + max(map(peak_bytes, _inner(eqn)), default=0))
        touched = {atom for atom in (*eqn.invars, *eqn.outvars) if isinstance(atom, core.Var)}
        live -= bytes_of(v for v in touched - uncounted if last_use.get(v, position) == position)
    return peak


def longest_sum_in_a_loop(jaxpr: core.Jaxpr, inside: bool = False) -> int:
    """The most floats that one equation adds up, among those that a loop repeats."""
    longest = 0
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if inside and name == "reduce_sum" and type_of(eqn.invars[0]).dtype.kind not in "iu":
            longest = max(longest, type_of(eqn.invars[0]).size)
        for inner in _inner(eqn):
            longest = max(
                longest, longest_sum_in_a_loop(inner, inside or name in ("while", "scan"))
            )
    return longest


def _flops(eqn: core.JaxprEqn) -> int:
    if eqn.primitive.name == "dot_general":
        axes, shape = eqn.params["dimension_numbers"][0][0], type_of(eqn.invars[0]).shape
    elif eqn.primitive.name == "conv_general_dilated":
        axes, shape = eqn.params["dimension_numbers"].rhs_spec[1:], type_of(eqn.invars[1]).shape
    else:
        return 0
    return 2 * type_of(eqn.outvars[0]).size * math.prod(shape[axis] for axis in axes)


def accelerator_seconds(jaxpr: core.Jaxpr, most: float) -> float:
    """About how long a GPU takes, to within a few times. Beyond `most`, it is infinite."""
    total = 0.0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _UNKNOWN:
            return math.inf
        if is_draw(eqn):  # a few hashes, perhaps in a loop
            total += _SECONDS_AN_EQUATION + _HASH_PASSES * bytes_of(eqn.outvars) / _BYTES_A_SECOND
        elif inner := _inner(eqn):
            passes = max(eqn.params["length"], 1) if eqn.primitive.name == "scan" else 1
            total += passes * max(accelerator_seconds(each, most) for each in inner)
        else:
            moved = 2 * bytes_of(eqn.outvars) / _BYTES_A_SECOND
            total += _SECONDS_AN_EQUATION + moved + _flops(eqn) / _FLOPS_A_SECOND
        if total > most:
            return math.inf
    return total
