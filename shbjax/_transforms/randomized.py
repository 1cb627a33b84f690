"""Links that draw random numbers: block masks and gradient noise."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from shbjax._base import draws, keys
from shbjax._base.checks import SNR, STDDEV, ScalarOrSchedule, check_floats
from shbjax._base.keys import KeyLike, Stream, Tag
from shbjax._base.trees import PyTree, flatten, inner, shapes_of, total_size, widen
from shbjax._estimators.blocks import Blocks, check_blocks, drawn, weighted


class BlockUpdateState(NamedTuple):
    """The state of `block_update`: its count of steps, and its key's raw data."""

    mask_count: jax.Array
    mask_key: jax.Array


class GradientNoiseState(NamedTuple):
    """The state of `gradient_noise`: its count of steps, and its key's raw data."""

    noise_count: jax.Array
    noise_key: jax.Array


_KEYED = BlockUpdateState, GradientNoiseState


def with_distinct_keys(opt_state: PyTree) -> PyTree:
    """The state, in which a link that has the key of an earlier one of its kind has a new one."""
    earlier: list[Any] = []

    def separated(node: Any) -> Any:
        if not isinstance(node, _KEYED):
            return node
        count, data = node
        if rivals := [other[1] for other in earlier if type(other) is type(node)]:
            own = keys.stream(data, Tag.LINK, len(earlier)).key()
            shared = jnp.any(jnp.all(jnp.stack(rivals) == data[None], axis=1))
            node = type(node)(count, jnp.where(shared, jax.random.key_data(own), data))
        earlier.append(node)
        return node

    return jax.tree.map(separated, opt_state, is_leaf=lambda node: isinstance(node, _KEYED))


def _keyed_link(
    name: str,
    state_type: Callable[[jax.Array, jax.Array], Any],
    key: KeyLike,
    tag: Tag,
    transform: Callable[[PyTree, Stream, str | None], list[jax.Array]],
) -> optax.GradientTransformationExtraArgs:
    data = keys.key_data(key)

    def init(params: PyTree) -> Any:
        # A copy, or donating the state would delete the user's key.
        return state_type(jnp.zeros((), jnp.int32), jnp.copy(data))

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        block_axis: str | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, Any]:
        check_floats(updates, name)
        count, stored = state
        source = keys.stream(keys.per_device(stored, block_axis), tag, count)
        updates = flatten(updates)[1].unflatten(transform(updates, source, block_axis))
        return updates, state_type(count + 1, stored)

    return optax.GradientTransformationExtraArgs(init, update)


def block_update(blocks: Blocks, *, key: KeyLike) -> optax.GradientTransformationExtraArgs:
    """Keeps a random block of the gradient, rescaled to stay unbiased, and zeroes the rest.

    Put it before the optimizer. Coordinates outside the block get no gradient step, but still
    coast on their momentum.

    Args:
        blocks: `SingleCoordinate`, `MultiCoordinate`, `Bernoulli`, `ContiguousBlock`,
            `RandomLeaves`, or your own `Blocks`.
        key: A JAX key or an int. It may be the key of `run` or of another kind of link. Two
            `block_update`s need two keys, except under `run`, which separates equal ones.

    >>> link = shbjax.block_update(shbjax.SingleCoordinate(), key=0)
    >>> masked, state = link.update(jnp.ones(4), link.init(jnp.ones(4)))
    >>> sorted(masked.tolist())
    [0.0, 0.0, 0.0, 4.0]
    """
    check_blocks(blocks)

    def transform(grads: PyTree, source: Stream, axis: str | None) -> list[jax.Array]:
        return weighted(jax.tree.leaves(grads), drawn(blocks, source, grads))

    return _keyed_link("block_update", BlockUpdateState, key, Tag.MASK, transform)


@jax.jit(static_argnums=4)
def _add_noise(
    leaves: list[jax.Array], source: Stream, stddev: Any, snr_db: Any, axis: str | None
) -> list[jax.Array]:
    shapes = shapes_of(leaves)
    if stddev is None:
        size = total_size(shapes) * (1 if axis is None else jax.lax.axis_size(axis))
        rms = jnp.sqrt(inner(leaves, leaves, axis)) / math.sqrt(max(size, 1))
        stddev = rms * jnp.asarray(10 ** (-snr_db / 20), rms.dtype)
    noisy = []
    for leaf, normal in zip(leaves, draws.normals(source, shapes)(leaves), strict=True):
        wide = widen(leaf)
        noise = jnp.asarray(stddev, wide.dtype) * normal.astype(wide.dtype)
        noisy.append((wide + noise).astype(leaf.dtype))
    return noisy


def gradient_noise(
    *,
    key: KeyLike,
    snr_db: ScalarOrSchedule | None = None,
    stddev: ScalarOrSchedule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adds independent Gaussian noise to every coordinate of the gradient.

    Give one of the two levels, as a number or a schedule.

    Args:
        key: A JAX key or an int. It may be the key of `run` or of another kind of link. Two
            `gradient_noise`s need two keys, except under `run`, which separates equal ones.
        snr_db: `20 * log10` of the current gradient's norm over the noise's root-mean-square norm.
        stddev: The standard deviation on each coordinate. After SPSA, `sigma / (sqrt(2) * c)`
            gives the per-coordinate measurement noise of the paper's Eq. 89.

    >>> link = shbjax.gradient_noise(key=0, snr_db=20)
    >>> noisy, state = link.update(jnp.ones(100_000), link.init(jnp.ones(100_000)))
    >>> round(float(noisy.std()), 2)
    0.1
    """
    if (snr_db is None) == (stddev is None):
        raise ValueError("gradient_noise needs exactly one of snr_db and stddev.")
    setting, level = (SNR, snr_db) if stddev is None else (STDDEV, stddev)
    setting.check(level)

    def transform(grads: PyTree, source: Stream, axis: str | None) -> list[jax.Array]:
        leaves, now = jax.tree.leaves(grads), setting.at(level, source.step)
        return _add_noise(leaves, source, *((None, now) if stddev is None else (now, None)), axis)

    return _keyed_link("gradient_noise", GradientNoiseState, key, Tag.GRADIENT_NOISE, transform)
