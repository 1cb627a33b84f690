"""The one place that chooses between a CPU's form of some code and an accelerator's.

A CPU pays for each pass over an array, and hardly for a loop or a branch. An accelerator pays for
each kernel that it launches, and at a branch it waits for the host (benchmarks/gpu_counts.py).
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from shbjax._base.tracing import manual_axes, varying_as

#: Up to so many coordinates, a pass costs less than a loop or a branch (sweeps.py).
_SMALL_ON_CPU, _SMALL_ELSEWHERE = 2**10, 2**22
#: JAX keeps a separate trace of a jitted function for each value of this.
_TARGET = jax.make_user_context(None)


def target() -> str | None:
    """The platform of the program that is being traced, if that is known yet."""
    return _TARGET.value


def platform_of(device: Any) -> str:
    return target() or device.platform


def tracing_for(platform: str | None) -> contextlib.AbstractContextManager[Any]:
    """For our own programs, whose devices are known. It spares tracing the other form."""
    return _TARGET(platform)


def by_platform[T](cpu: Callable[[], T], accelerator: Callable[[], T]) -> T:
    """The result of the form for the platform that the program is compiled for."""
    if (known := target()) is not None:
        return cpu() if known == "cpu" else accelerator()
    if not manual_axes():
        return lax.platform_dependent(cpu=cpu, default=accelerator)
    # Under shard_map, the two results must differ between the same devices.
    first, second = jax.eval_shape(lambda: (cpu(), accelerator()))
    return lax.platform_dependent(
        cpu=lambda: varying_as(cpu(), second), default=lambda: varying_as(accelerator(), first)
    )


def _size(tree: Any) -> int:
    return sum(math.prod(jnp.shape(leaf)) for leaf in jax.tree.leaves(tree))


def is_tiny(tree: Any) -> bool:
    """Whether `by_size` takes the tree for small on every platform."""
    return _size(tree) <= _SMALL_ON_CPU


def least_lanes(tree: Any) -> int:
    """The fewest copies of the tree that together are not tiny."""
    return _SMALL_ON_CPU // max(_size(tree), 1) + 1


def by_size[T](tree: Any, small: Callable[[], T], large: Callable[[], T]) -> T:
    """`small()` where a pass over the tree costs less than a loop or a branch, else `large()`."""
    if is_tiny(tree):
        return small()
    return by_platform(large, small) if _size(tree) <= _SMALL_ELSEWHERE else large()


def accelerator_form(eqn: core.JaxprEqn) -> Any:
    """If the equation is a `by_platform`, the program that an accelerator runs. Otherwise None."""
    platforms = eqn.params.get("branches_platforms")
    return eqn.params["branches"][-1] if platforms == (("cpu",), None) else None


def draw[T](make: Callable[..., T], **options: Any) -> Callable[..., T]:
    """`jax.jit`, for a function whose result an accelerator may make for many steps at once."""

    def drawn_ahead(*args: Any) -> T:
        return make(*args)

    return jax.jit(drawn_ahead, **options)


def is_draw(eqn: core.JaxprEqn) -> bool:
    return eqn.params.get("name") == "drawn_ahead"
