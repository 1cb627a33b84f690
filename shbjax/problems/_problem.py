"""What every test problem provides."""

import dataclasses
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
        minimum: The least value of `fun(params)`, or None if it is unknown.
        sample: `sample(key)` draws a minibatch, or None if there is no data.
        solution: A minimizer, or None if none is stored.
    """

    name: str
    fun: Callable[..., jax.Array]
    init: Callable[..., Any]
    minimum: float | None
    sample: Callable[[jax.Array], Any] | None = None
    solution: Any = None

    def __repr__(self) -> str:
        return f"Problem({self.name}, minimum={self.minimum})"


def start_key(key: KeyLike) -> jax.Array:
    return keys.user_key(keys.stream(keys.key_data(key), keys.Tag.START, 0))


def check_shape(array: Any, shape: tuple[int, ...], name: str) -> None:
    found = getattr(array, "shape", None)
    if found != shape:
        given = f"a {type(array).__name__}" if found is None else f"shape {found}"
        raise ValueError(
            f"{name} takes an array of shape {shape}, but got {given}. "
            "Reshape it, and use jax.vmap for a batch."
        )
