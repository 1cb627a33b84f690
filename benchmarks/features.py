"""Each feature beside the same method in plain optax and `jax.random`, with no checks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from optax import tree

import shbjax
from shbjax import SPSA

RATE, RADIUS, SHARE, COUNT, PERIOD = 1e-9, 1e-2, 0.2, 8, 64
#: A float32 sum of 1e7 squares shows no smaller move of one coordinate, and the run would stall.
REACH = 4.0


def fun(params):
    return sum(jnp.sum(x * x) for x in params)


class Feature(NamedTuple):
    """Two functions from a key to an optimizer, and each side's estimator if it has one."""

    ours: Callable
    plain: Callable
    estimator: Any = None
    plain_estimator: Callable | None = None  # (params, key) -> (value, grad)


def keyed(transform, key):
    """A plain link that draws from a fresh key each step."""

    def update(updates, key, params=None):
        key, used = jax.random.split(key)
        return transform(updates, params, used), key

    return optax.GradientTransformation(lambda _: key, update)


def ball(key=None):
    return shbjax.heavy_ball(RATE)


def sgd(key=None):
    return optax.sgd(RATE, 0.9)


def masked(blocks, mask):
    return Feature(
        lambda key: optax.chain(shbjax.block_update(blocks, key=key), ball()),
        lambda key: optax.chain(keyed(lambda g, _, key: mask(g, key), key), sgd()),
    )


def bernoulli(grads, key):
    keep = tree.random_like(key, grads, lambda k, s, _: jax.random.bernoulli(k, SHARE, s))
    return jax.tree.map(lambda m, g: jnp.where(m, g / SHARE, 0), keep, grads)


def coordinates(grads, key):
    flat, unflatten = ravel_pytree(grads)
    chosen = jax.random.randint(key, (COUNT,), 0, len(flat))
    return unflatten(jnp.zeros_like(flat).at[chosen].add(flat[chosen] * (len(flat) / COUNT)))


def window(grads, key):
    flat, unflatten = ravel_pytree(grads)
    chosen = (jax.random.randint(key, (), 0, len(flat)) + jnp.arange(COUNT)) % len(flat)
    return unflatten(jnp.zeros_like(flat).at[chosen].set(flat[chosen] * (len(flat) / COUNT)))


def one_leaf(grads, key):
    chosen = jax.random.randint(key, (), 0, len(grads))
    return [jnp.where(chosen == i, g * len(grads), 0) for i, g in enumerate(grads)]


def spsa(sampler):
    def estimate(params, key):
        direction = tree.random_like(key, params, sampler)
        up, down = (fun(tree.add_scale(params, c, direction)) for c in (RADIUS, -RADIUS))
        return (up + down) / 2, tree.scale((up - down) / (2 * RADIUS), direction)

    return estimate


def four_probes(params, key):
    found = jax.vmap(spsa(jax.random.rademacher), (None, 0))(params, jax.random.split(key, 4))
    return jax.tree.map(lambda rows: rows.mean(0), found)


def difference(params, key):
    flat, unflatten = ravel_pytree(params)
    index = jax.random.randint(key, (), 0, len(flat))
    up, down = (fun(unflatten(flat.at[index].add(c))) for c in (REACH, -REACH))
    slope = (up - down) / (2 * REACH) * len(flat)
    return (up + down) / 2, unflatten(jnp.zeros_like(flat).at[index].set(slope))


def tested(test, observe):
    """`observe(kept, total, grads, params, step, due)` gives its next states and a verdict."""

    def init(params):
        return tree.zeros_like(params), jnp.zeros(()), jnp.int32(0), jnp.ones(())

    def update(grads, state, params):
        kept, total, step, scale = state
        due = step % PERIOD == PERIOD - 1
        kept, total, stationary = observe(kept, total, grads, params, step, due)
        scale = jnp.where(due & stationary, scale / 2, scale)
        return tree.scale(scale, grads), (kept, total, step + 1, scale)

    return Feature(
        lambda key: shbjax.reduce_on_stationarity(RATE, test=test),
        lambda key: optax.chain(optax.GradientTransformation(init, update), sgd()),
    )


def square(x, y=None):
    return tree.norm(x if y is None else tree.sub(x, y), squared=True)


def nothing(*_):
    return jnp.zeros(())


def drift(kept, energy, grads, params, step, due):
    fresh = step % PERIOD == 0
    kept = jax.tree.map(lambda s, g: jnp.where(fresh, g, s + g), kept, grads)
    energy = jnp.where(fresh, 0, energy) + square(grads)
    return kept, energy, jax.lax.cond(due, square, nothing, kept) < 0.5 * energy


def distance(anchor, before, grads, params, step, due):
    anchor = tree.where(step == 0, params, anchor)
    now = jax.lax.cond(due, square, nothing, params, anchor)
    return anchor, jnp.where(due, now, before), now < 1.2 * before


def inner_product(last, total, grads, params, step, due):
    total += tree.vdot(grads, last)
    return grads, total, total < 0


FEATURES = {
    "heavy_ball": Feature(ball, sgd),
    "nesterov": Feature(
        lambda key: shbjax.heavy_ball(RATE, nesterov=True), lambda key: optax.sgd(RATE, 0.9, True)
    ),
    "Bernoulli": masked(shbjax.Bernoulli(SHARE), bernoulli),
    "MultiCoordinate": masked(shbjax.MultiCoordinate(COUNT), coordinates),
    "ContiguousBlock": masked(shbjax.ContiguousBlock(COUNT), window),
    "RandomLeaves": masked(shbjax.RandomLeaves(), one_leaf),
    "noise": Feature(
        lambda key: optax.chain(shbjax.gradient_noise(key=key, stddev=0.1), ball()),
        lambda key: optax.chain(optax.add_noise(0.01, 0, key), sgd()),
    ),
    "SPSA": Feature(ball, sgd, SPSA(RADIUS), spsa(jax.random.rademacher)),
    "SPSA, Gaussian": Feature(
        ball, sgd, SPSA(RADIUS, directions="gaussian"), spsa(jax.random.normal)
    ),
    "SPSA, 4 probes": Feature(ball, sgd, SPSA(RADIUS, num_probes=4), four_probes),
    "FiniteDifference": Feature(
        ball, sgd, shbjax.FiniteDifference(REACH, blocks=shbjax.SingleCoordinate()), difference
    ),
    "DriftTest": tested(shbjax.DriftTest(), drift),
    "DistanceTest": tested(shbjax.DistanceTest(), distance),
    "InnerProductTest": tested(shbjax.InnerProductTest(PERIOD), inner_product),
}
