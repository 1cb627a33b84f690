"""Helpers that several test files share."""

import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree


def bowl(params):
    """A quadratic with its minimum of 0 where every coordinate is 1."""
    return sum(jnp.sum((leaf.astype(float) - 1) ** 2) for leaf in jax.tree.leaves(params))


def flat(tree):
    return ravel_pytree(tree)[0]


def outputs(link, grads, count):
    """A link's next `count` outputs for a fixed input, each as one vector."""

    def step(state, _):
        updates, state = link.update(grads, state, grads)
        return state, flat(updates)

    return np.asarray(jax.lax.scan(step, link.init(grads), length=count)[1], np.float64)


def estimates(g, params, count, key=0):
    """`count` steps' gradient estimates at one point, each as one vector."""
    draw = jax.jit(jax.vmap(lambda step: flat(g(params, key=key, step=step)[1])))
    return np.asarray(draw(jnp.arange(count)), np.float64)


def assert_mean(samples, expected, sigmas=4.5):
    """The sample mean is within a few standard errors of the expected one."""
    error = samples.std(axis=0) / np.sqrt(len(samples))
    np.testing.assert_array_less(abs(samples.mean(axis=0) - expected), sigmas * error + 1e-6)


class Counter:
    """Wraps an objective, and counts the calls that really run."""

    def __init__(self, fun):
        self.fun, self._calls = fun, []

    def __call__(self, *args, **kwargs):
        jax.debug.callback(lambda _: self._calls.append(1), flat(args[0]))
        return self.fun(*args, **kwargs)

    @property
    def calls(self):
        jax.effects_barrier()
        return len(self._calls)


def start_python(code, *args, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes | options)


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out
