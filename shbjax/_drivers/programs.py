"""Compiled programs, reused whenever a new trace is the same as an earlier one."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from shbjax._base import jaxprs
from shbjax._base.cache import RecentlyUsed
from shbjax._base.staging import Trace
from shbjax._base.trees import blank
from shbjax._drivers import placement

#: A program that still asks for values this long after a callback raised is ended by force.
_WINDING_DOWN_SECONDS = 1.0


class _Relay:
    """Stands between a program and its Python callbacks, so that they can be exchanged.

    When one raises, the relay keeps the exception and answers NaN without calling any again. The
    program then ends by itself with its work intact, where an error would discard its outputs.
    """

    def __init__(self) -> None:
        self.callbacks: Sequence[jaxprs.Callback] = ()
        self.error: BaseException | None = None
        self._count, self._deadline = 0, 0.0

    def stand_in(self, eqn: Any) -> Callable[..., Any]:
        index, kinds = self._count, [var.aval for var in eqn.outvars]
        self._count += 1

        def call(*args: Any, **kwargs: Any) -> Any:
            if self.error is None:
                try:
                    return self.callbacks[index].function(*args, **kwargs)
                except BaseException as error:
                    self.error, self._deadline = error, time.monotonic() + _WINDING_DOWN_SECONDS
            if time.monotonic() > self._deadline:
                raise self.error
            return [np.full(kind.shape, blank(kind.dtype)) for kind in kinds]

        return call


_COMPILED: RecentlyUsed[tuple[Callable[..., Any], _Relay, dict[str, Any]]] = RecentlyUsed(64)


class Program:
    """A trace, compiled into what `build` makes of it.

    `build(f)` gets the trace as `f(consts, *args)`, and returns a function of `(consts, ...)`. It
    must depend on nothing but the trace and the `settings`, which also tell it from other builds.
    """

    def __init__(
        self,
        trace: Trace,
        build: Callable[[Callable[..., Any]], Callable[..., Any]],
        *settings: Hashable,
    ) -> None:
        self.consts, self._callbacks = trace.consts, trace.contents.callbacks

        def make() -> tuple[Callable[..., Any], _Relay, dict[str, Any]]:
            relay = _Relay()
            return build(trace.detached(relay.stand_in)), relay, {}

        if jax.config.jax_disable_jit:
            found = build(lambda _, *args: trace(*args)), _Relay(), dict[str, Any]()
        else:
            thread = threading.get_ident() if self._callbacks else None  # each needs its own relay
            found = _COMPILED.get((trace.key, settings, thread), make)
        #: `notes` is for what a caller learns about the program, such as its speed.
        self._function, self._relay, self.notes = found

    def attempt(self, *args: Any) -> tuple[Any, BaseException | None]:
        """The outputs, if there are any, and what a callback raised."""
        if not self._callbacks:
            return self._function(self.consts, *args), None
        relay = self._relay
        relay.callbacks = self._callbacks
        try:
            outputs = jax.block_until_ready(self._function(self.consts, *args))
            jax.effects_barrier()
            return outputs, relay.error
        except Exception as error:
            return None, relay.error or error
        finally:
            relay.callbacks, relay.error = (), None

    def __call__(self, *args: Any) -> Any:
        outputs, error = self.attempt(*args)
        if error is not None:
            raise error
        return outputs


def jitted(trace: Trace, home: Any = None) -> Program:
    """The trace compiled as it is, for arguments on the devices of `home`."""
    program = Program(trace, jax.jit, "jit")
    program.consts = placement.beside(program.consts, home)
    return program
