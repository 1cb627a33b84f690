"""What every test problem provides."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from shbjax._base import keys
from shbjax._base.keys import KeyLike


@dataclasses.dataclass(frozen=True, repr=False)
class Problem:
    """An objective with a way to start it.

    Attributes:
        name: A description for tables and plots.
        fun: `fun(params)` is the whole objective. Where there is data, `fun(params, batch)` is
            the loss on a minibatch.
        init: `init(key, dtype=float)` draws a start, independent of other uses of that key.
        solve: Computes `minimum` and `solution`, when one is first read.
        sample: `sample(key)` draws a minibatch with replacement, or None if there is no data.
    """

    name: str
    fun: Callable[..., jax.Array]
    init: Callable[..., Any]
    solve: Callable[[], tuple[float | None, Any]]
    sample: Callable[[jax.Array], Any] | None = None

    @functools.cached_property
    def _solved(self) -> tuple[float | None, Any]:
        return self.solve()

    @property
    def minimum(self) -> float | None:
        """The least value of `fun(params)`, found in float64, or None if it is unknown."""
        return self._solved[0]

    @property
    def solution(self) -> Any:
        """A minimizer for problems with data, and otherwise None."""
        return self._solved[1]

    def __repr__(self) -> str:
        return f"Problem({self.name})"


def start_key(key: KeyLike) -> jax.Array:
    return keys.stream(keys.key_data(key), keys.Tag.START, 0).key()


def check_shape(array: Any, shape: tuple[int, ...], name: str) -> None:
    found = getattr(array, "shape", None)
    if found != shape:
        given = f"a {type(array).__name__}" if found is None else f"shape {found}"
        raise ValueError(
            f"{name} takes an array of shape {shape}, but got {given}. "
            "Reshape it, and use jax.vmap for a batch."
        )
