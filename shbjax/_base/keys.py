"""Keys, and the independent streams that the components take from them."""

import enum
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

KeyLike = jax.Array | np.ndarray | int


class Tag(enum.IntEnum):
    """Who draws. Streams with different tags are independent, so one key can serve all."""

    DIRECTION = 1
    PROBED_BLOCK = 2
    MASK = 3
    GRADIENT_NOISE = 4
    BATCH = 5
    OBJECTIVE_NOISE = 6
    ROUNDING = 7
    DEVICE = 8
    START = 9
    LINK = 10


MAX_INDEX = 2**27
GOLDEN_RATIO = np.uint32(0x9E3779B9)  # its fraction, in 32 bits


def key_words(seed: int) -> np.ndarray:
    """The data of `jax.random.key(seed)`, which keeps a large seed's high bits in any mode."""
    if not -(2**31) <= seed < 2**64:
        raise ValueError(f"An int key must be in [-2**31, 2**64), but is {seed}. Use a small one.")
    return np.array([max(seed, 0) >> 32, seed % 2**32], np.uint32)


def key_data(key: Any) -> Any:
    """A typed key, a legacy key or an int seed as two raw words, which any serialiser stores."""
    if key is None:
        raise TypeError("A key is required: pass key=jax.random.key(seed), or an int seed.")
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return key_words(int(key))
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            if key.shape == ():
                data = jax.random.key_data(key)
                return data if data.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
        elif key.shape == (2,) and key.dtype == np.uint32:
            return jnp.asarray(key)
        elif key.shape == () and jnp.issubdtype(key.dtype, jnp.integer):
            return jax.random.key_data(jax.random.key(key, impl="threefry2x32"))
    found = f"{key.dtype}{list(key.shape)}" if hasattr(key, "dtype") else repr(key)
    raise TypeError(
        f"key must be one JAX key or an int seed, not {found}. "
        "For several keys, use jax.vmap or shbjax.sweep."
    )


class Stream(NamedTuple):
    """A step's randomness, as an estimator or a block rule is given it.

    `step` counts from 0. The fields `data`, `tag` and `number` are not public.
    """

    # A key's raw data, a step, who draws, and an index such as a probe's. They fill the four key
    # words of Threefry-4x32, so no hashing is needed to derive a key.
    data: jax.Array
    step: Any
    tag: Any
    number: Any = 0

    def key(self) -> jax.Array:
        """A JAX key that is new each step, and independent of every other component's.

        Within a step it is always the same, so split it for several draws.
        """
        return _user_key(self)

    def generator(self, part: Any = 0) -> jax.Array:
        # The key of one part of this draw.
        step, tag, number, part = (
            jnp.asarray(word).astype(jnp.uint32)
            for word in (self.step, self.tag, self.number, part)
        )
        first = self.data[0] + part * GOLDEN_RATIO
        words = jnp.stack([first, self.data[1], step, tag * np.uint32(MAX_INDEX) + number])
        return jax.random.wrap_key_data(words, impl="threefry4x32")


def stream(data: jax.Array, tag: Tag, step: Any, number: Any = 0) -> Stream:
    return Stream(data, step, int(tag), number)


@jax.jit
def _user_key(source: Stream) -> jax.Array:
    words = jax.random.bits(source.generator(), (2,), jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def per_device(data: jax.Array, axis_name: str | None) -> jax.Array:
    """Key data that differs along a named axis."""
    if axis_name is None:
        return data
    return jax.random.key_data(stream(data, Tag.DEVICE, lax.axis_index(axis_name)).key())


def first_device(data: jax.Array, axis_name: str | None) -> jax.Array:
    """The first device's key data, on every device of a named axis."""
    if axis_name is None:
        return data
    return lax.psum(jnp.where(lax.axis_index(axis_name) == 0, data, np.uint32(0)), axis_name)
