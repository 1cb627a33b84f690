"""Jobs whose files each release has written to data/. To add a release: python released.py FOLDER

Never change a job here: the files that are already stored belong to it.
"""

import sys
import warnings
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax

import shbjax

START = {"w": np.zeros(5, np.float32), "half": np.zeros(2, jnp.bfloat16)}
OPTIMIZERS = {
    "heavy_ball": lambda: optax.chain(
        shbjax.gradient_noise(key=1, stddev=0.1),
        shbjax.block_update(shbjax.Bernoulli(0.5), key=1),
        shbjax.heavy_ball(0.01),
    ),
    "drift": lambda: shbjax.reduce_on_stationarity(1e-3),
    "inner_product": lambda: shbjax.reduce_on_stationarity(0.01, test=shbjax.InnerProductTest(50)),
    "link": lambda: optax.chain(
        shbjax.estimate_gradient(shbjax.SPSA(0.1), key=2), shbjax.heavy_ball(0.005)
    ),
}


def bowl(params, target=1.0):
    return sum(jnp.sum((x.astype(jnp.float32) - target) ** 2) for x in jax.tree.leaves(params))


def trained(name, steps=32, params=START, target=1.0, **options):
    key = None if isinstance(params, shbjax.Result) else 0
    optimizer = OPTIMIZERS[name]()
    return shbjax.run(
        lambda x: bowl(x, target), optimizer, params, num_steps=steps, key=key, **options
    )


def noisy(steps=30, target=1.0, **options):
    def fun(x, batch):
        return bowl(x, target) + 0.1 * batch

    options = {"sample": jax.random.normal, "estimator": shbjax.SPSA(0.1), "key": 0} | options
    return shbjax.run(fun, shbjax.heavy_ball(0.01, 0.5), jnp.zeros(5), num_steps=steps, **options)


def exact(steps=30, target=1.0, rate=0.01, **options):
    optimizer, start = shbjax.heavy_ball(rate), jnp.zeros(5)
    return shbjax.run(
        lambda x: bowl(x, target), optimizer, start, num_steps=steps, key=0, **options
    )


def blown_up(**options):
    return exact(100, rate=1.95, **options)


def swept(target=1.0, rates=(0.003, 0.01), **options):
    def one(key, rate):
        start, spsa = jax.random.normal(key, (5,)), shbjax.SPSA(0.1)
        optimizer = shbjax.heavy_ball(rate, 0.5)
        options = {"num_steps": 20, "key": key, "estimator": spsa}
        return shbjax.run(lambda x: bowl(x, target), optimizer, start, **options)

    return shbjax.sweep(one, range(3), grid={"rate": rates}, **options)


def searched(target=1.0, **options):
    return shbjax.minimize(
        lambda x: np.sum((x - target) ** 2), np.zeros(3), budget=100, key=0, **options
    )


def eight_bits(**options):
    def one(key):
        return jax.random.normal(key, (2,)).astype(jnp.float8_e5m2)

    return shbjax.sweep(one, range(3), **options)


JOBS = {job.__name__: job for job in (noisy, exact, blown_up, swept, searched, eight_bits)}


def write(folder):
    import orbax.checkpoint as ocp

    warnings.simplefilter("ignore")
    folder.mkdir()
    for name, job in JOBS.items():
        job(checkpoint=folder / f"{name}.npz")
    states = {}
    for name in OPTIMIZERS:
        result = trained(name, checkpoint=folder / f"{name}.npz")
        states[name] = result.opt_state
    (folder / "states.msgpack").write_bytes(flax.serialization.to_bytes(states))
    (folder / "result.msgpack").write_bytes(flax.serialization.to_bytes(trained("heavy_ball")))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True)
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder.resolve() / "states", jax.device_get(states))
    (folder / "states" / "commit_success.txt").write_text("")  # it would hold this machine's path


if __name__ == "__main__":
    write(Path(sys.argv[1]))
