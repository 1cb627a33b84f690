"""Tracing a function as it is now, with the arrays that it closes over kept apart."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from shbjax._base import jaxprs
from shbjax._base.cache import RecentlyUsed
from shbjax._base.platforms import target
from shbjax._base.trees import PyTree, flatten

_SHARED: RecentlyUsed[Callable[..., PyTree]] = RecentlyUsed(64)


class Trace:
    """What `fun(*args)` does now. JAX's own caches would remember what it did the first time.

    Attributes:
        jaxpr: Takes `consts`, then the leaves of the arguments.
        consts: The arrays that `fun` closes over.
        output: The shapes of its result.
        platform: The one whose forms it holds, or None if it holds all.
    """

    def __init__(self, fun: Callable[..., PyTree], *args: PyTree) -> None:
        with jax.disable_jit(False):
            closed, self.output = jax.make_jaxpr(lambda *xs: fun(*xs), return_shape=True)(*args)
        # While JAX's own float32 copy of a NumPy array lives, it hides changes to the original.
        self.consts = [x.base if _wraps_an_array(x) else x for x in closed.consts]
        self.fun, self.platform, inner = fun, target(), closed.jaxpr
        self.jaxpr = core.Jaxpr(
            [],
            [*inner.constvars, *inner.invars],
            inner.outvars,
            inner.eqns,
            inner.effects,
            inner.debug_info.with_unknown_names(),
        )
        self._trees = flatten(args)[1], flatten(self.output)[1]

    def __call__(self, *args: PyTree) -> PyTree:
        if jax.config.jax_disable_jit:  # so that a debugger sees numbers
            return self.fun(*args)
        return _evaluate(self.jaxpr, self._trees[1], self.consts, *args)

    def as_one_call(self, *args: PyTree) -> PyTree:
        """The same, through a `jit` that equal traces share, so that JAX reads it only once.

        The result must not be differentiated, since the rules for that may be an earlier trace's.
        """
        if jax.config.jax_disable_jit or self.contents.callbacks:
            return self(*args)
        return _SHARED.get(self.key, lambda: jax.jit(self.detached()))(self.consts, *args)

    def detached(
        self, stand_in: Callable[[core.JaxprEqn], Any] | None = None
    ) -> Callable[..., PyTree]:
        """`f(consts, *args)`, which keeps neither `fun` nor its arrays alive."""
        return functools.partial(
            _evaluate, jaxprs.for_keeping(self.jaxpr, stand_in), self._trees[1]
        )

    @functools.cached_property
    def contents(self) -> jaxprs.Contents:
        return jaxprs.read(self.jaxpr)

    @property
    def key(self) -> Hashable:
        """Equal for traces that differ only in `consts` and in their callbacks."""
        return self.contents.structure, self.contents.bits, self.contents.opaque, self._trees

    @property
    def calls_out(self) -> bool:
        """Whether running it twice may differ from running it once."""
        return bool(
            self.jaxpr.effects or self.contents.callbacks or "ffi_call" in self.contents.primitives
        )

    def reads(self, leaf: int) -> bool:
        """Whether anything uses this leaf of the arguments."""
        var = self.jaxpr.invars[len(self.consts) + leaf]
        uses = [*(eqn.invars for eqn in self.jaxpr.eqns), self.jaxpr.outvars]
        return any(atom is var for atoms in uses for atom in atoms)


def _wraps_an_array(const: Any) -> bool:
    if not isinstance(const, np.ndarray) or type(const.base) is not np.ndarray:
        return False
    return const.base.__array_interface__ == const.__array_interface__


def _evaluate(jaxpr: core.Jaxpr, output: Any, consts: Sequence[Any], *args: PyTree) -> PyTree:
    return output.unflatten(jax.core.eval_jaxpr(jaxpr, [], *consts, *jax.tree.leaves(args)))
