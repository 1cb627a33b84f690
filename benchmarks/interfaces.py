"""Every feature through every interface, beside its plain optax equivalent, on any backend.

python benchmarks/interfaces.py [--sizes 10 1e4 1e6 1e7 tree] [--features ...] [--csv FILE]

A cell is our step time over optax's, then our compile time over optax's. The CSV holds the times
and XLA's peak memory for both.
"""

import argparse
import csv
import subprocess
import sys
import tempfile

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
from timing import interleaved, print_header, print_machine, print_row, ratio, seconds

import shbjax
from shbjax import SPSA, Bernoulli

RATE, RADIUS, SHARE = 1e-9, 1e-2, 0.2
SHAPES = {
    "10": [(10,)],
    "1e4": [(10_000,)],
    "1e6": [(10**6,)],
    "1e7": [(1000, 10_000)],
    "tree": [(64, 64), (64,), (64, 128)] * 100,
}


def fun(params):
    return sum(jnp.sum(x * x) for x in params)


def keyed(transform):
    """A plain optax link that draws from a fresh key each step."""

    def update(updates, key, params=None):
        key, used = jax.random.split(key)
        return transform(updates, params, used), key

    return optax.GradientTransformation(lambda _: jax.random.key(0), update)


def plain_mask(updates, params, key):
    keep = optax.tree.random_like(key, updates, lambda k, s, _: jax.random.bernoulli(k, SHARE, s))
    return jax.tree.map(lambda m, g: jnp.where(m, g / SHARE, 0), keep, updates)


def plain_spsa(sampler):
    def estimate(updates, params, key):
        direction = optax.tree.random_like(key, params, sampler)
        up, down = (fun(optax.tree.add_scale(params, c, direction)) for c in (RADIUS, -RADIUS))
        return optax.tree.scale((up - down) / (2 * RADIUS), direction)

    return keyed(estimate)


def plain_differences(updates, params, key):
    """One random coordinate's central difference."""
    flat, unflatten = jax.flatten_util.ravel_pytree(params)
    index = jax.random.randint(key, (), 0, len(flat))
    up, down = (fun(unflatten(flat.at[index].add(c))) for c in (RADIUS, -RADIUS))
    return unflatten(jnp.zeros_like(flat).at[index].set((up - down) / (2 * RADIUS) * len(flat)))


def pair(ours, plain):
    return optax.chain(ours, shbjax.heavy_ball(RATE)), optax.chain(plain, optax.sgd(RATE, 0.9))


def link(estimator):
    return shbjax.estimate_gradient(estimator, key=0, value_fn=fun)


FEATURES = {
    "heavy_ball": lambda: pair(optax.identity(), optax.identity()),
    "nesterov": lambda: (shbjax.heavy_ball(RATE, nesterov=True), optax.sgd(RATE, 0.9, True)),
    "mask": lambda: pair(shbjax.block_update(Bernoulli(SHARE), key=0), keyed(plain_mask)),
    "noise": lambda: pair(shbjax.gradient_noise(key=0, stddev=0.1), optax.add_noise(0.01, 0, 0)),
    "SPSA": lambda: pair(link(SPSA(RADIUS)), plain_spsa(jax.random.rademacher)),
    "Gaussian": lambda: pair(
        link(SPSA(RADIUS, directions="gaussian")), plain_spsa(jax.random.normal)
    ),
    "differences": lambda: pair(
        link(shbjax.FiniteDifference(RADIUS, blocks=shbjax.SingleCoordinate())),
        keyed(plain_differences),
    ),
    "stationarity": lambda: (
        shbjax.reduce_on_stationarity(RATE),
        optax.chain(optax.sgd(RATE, 0.9), optax.contrib.reduce_on_plateau(accumulation_size=10)),
    ),
}


def peak(jitted, *args):
    found = jitted.lower(*args).compile().memory_analysis()
    sizes = found.argument_size_in_bytes, found.output_size_in_bytes, found.temp_size_in_bytes
    return (sum(sizes) - found.alias_size_in_bytes) / 2**20


def stepping(optimizer, params, steps, jit):
    """A Python loop over `update`. Jitted, it donates the state, as a training loop would."""
    optimizer, value = optax.with_extra_args_support(optimizer), jnp.float32(1)

    def update(state, params, value):
        return optimizer.update(params, state, params, value=value)

    update = jax.jit(update, donate_argnums=0) if jit else update
    held = [jax.tree.map(jnp.copy, optimizer.init(params))]

    def job():
        for _ in range(steps):
            updates, held[0] = update(held[0], params, value)
        return updates

    return job, lambda: peak(update, held[0], params, value) if jit else None


def scan(optimizer, steps):
    """What a user would write in place of `run`. It records the value, and has no guard."""
    optimizer = optax.with_extra_args_support(optimizer)

    def loop(params):
        def step(carry, _):
            value, grad = jax.value_and_grad(fun)(carry[0])
            updates, state = optimizer.update(grad, carry[1], carry[0], value=value)
            return (optax.apply_updates(carry[0], updates), state), value

        (params, _), values = jax.lax.scan(step, (params, optimizer.init(params)), length=steps)
        return params, values

    return loop


def running(optimizer, steps):
    def loop(params):
        result = shbjax.run(fun, optimizer, params, num_steps=steps, key=0, progress=False)
        return result.params, result.values

    return loop


def cell(interface, feature, params, size):
    """Our job and the plain one, each with a way to get its memory; and the steps in a job."""
    ours, plain = FEATURES[feature]()
    if interface.endswith("update"):
        jit = interface == "jitted update"
        steps = int(
            np.clip((2e7 if jit else 4e6) / (size + 5e4 * len(params) ** (1 - jit / 2)), 2, 200)
        )
        return stepping(ours, params, steps, jit), stepping(plain, params, steps, jit), steps
    steps = int(np.clip(5e7 / (size + 2e3 * len(params)), 8, 20_000))
    if interface == "run":
        loop, baseline = running(ours, steps), jax.jit(scan(plain, steps))
        mine = lambda: loop(params), lambda: peak(jax.jit(loop), params)
        return mine, (lambda: baseline(params), lambda: peak(baseline, params)), steps

    seeds = 64 if size <= 10**4 else 2
    steps, keys = max(steps // seeds, 8), jax.random.split(jax.random.key(0), seeds)

    def seeded(make):  # the optimizer is made from each seed's key, and the start depends on it
        def one(key):
            optimizer = make._replace(init=lambda p: reseed(make.init(p), key))
            start = [jnp.full(x.shape, 1 + jax.random.uniform(key)) for x in params]
            return (running if make is ours else scan)(optimizer, steps)(start)[1]

        return one

    mine, baseline = seeded(ours), jax.jit(jax.vmap(seeded(plain)))
    swept = lambda: shbjax.sweep(mine, keys, progress=False), lambda: None
    return swept, (lambda: baseline(keys), lambda: None), steps * seeds


def reseed(state, key):
    def replace(leaf):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return key
        return jax.random.key_data(key) if leaf.dtype == jnp.uint32 else leaf

    return jax.tree.map(replace, state)


def measure(interface, feature, label):
    params = [jnp.ones(shape) for shape in SHAPES[label]]
    jax.clear_caches()  # so that neither side is timed on what an earlier cell compiled
    ours, plain, steps = cell(interface, feature, params, sum(x.size for x in params))
    cold, warm = interleaved({"ours": ours[0], "optax": plain[0]}, 3)
    row = {"interface": interface, "feature": feature, "size": label}
    for name, (_, memory) in {"ours": ours, "optax": plain}.items():
        row[f"{name}_step_us"] = round(1e6 * np.median(warm[name]) / steps, 3)
        row[f"{name}_compile_s"] = round(max(cold[name] - np.median(warm[name]), 1e-3), 3)
        row[f"{name}_peak_mib"] = memory() if label != "tree" or interface != "run" else None
    return row | {"step_ratio": round(ratio(warm["ours"], warm["optax"]), 2)}


def minimize_and_command_line():
    from qiskit_algorithms.optimizers import SPSA as Qiskit

    print_header("`minimize`, d", "own us an evaluation", "over Qiskit's SPSA", "first call, s")
    for size in 1, 2, 10, 50, 200, 10**4, 10**6:
        x0, budget = np.ones(size), 2000 if size <= 10**4 else 100

        def free(x):
            return x[0] * x[0] + x[-1]

        jobs = {
            "ours": lambda x0=x0, n=budget: shbjax.minimize(free, x0, budget=n, key=0).x,
            "Qiskit": lambda x0=x0, n=budget: Qiskit((n - 51) // 2).minimize(free, x0).x,
        }
        if size > 1000:  # Qiskit allocates a d by d matrix
            del jobs["Qiskit"]
        cold, warm = interleaved(jobs, 5 if size <= 1000 else 1)
        versus = f"{ratio(warm['ours'], warm['Qiskit']):.2f}" if "Qiskit" in jobs else ""
        own = 1e6 * np.median(warm["ours"]) / budget
        print_row(size, f"{own:,.0f}", versus, f"{cold['ours']:.1f}")

    print_header("`shbjax compare --methods SHB`, d", "steps", "whole command, s")
    for blocks, size, steps in (
        (1, 10, 1500),
        (1, 10**4, 1500),
        (100, 10**4, 1500),
        (1000, 10**4, 150),
    ):
        with tempfile.TemporaryDirectory() as out:
            options = (
                f"--methods SHB --num-blocks {blocks} --block-size {size} --steps {steps} --out"
            )
            command = [sys.executable, "-m", "shbjax", "compare", *options.split(), out]
            took = seconds(
                lambda c=command: subprocess.run(c, check=True, capture_output=True) and 0
            )
        print_row(f"{blocks * size:,}", steps, f"{took:.1f}")


def main():
    interfaces = ["jitted update", "eager update", "run", "sweep"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--features", nargs="*", default=list(FEATURES), choices=list(FEATURES))
    parser.add_argument("--interfaces", nargs="*", default=[*interfaces, "others"])
    parser.add_argument("--csv")
    options = parser.parse_args()
    print_machine()
    rows = []
    for interface in (name for name in interfaces if name in options.interfaces):
        print_header(interface, *options.sizes)
        for feature in options.features:
            found = [measure(interface, feature, label) for label in options.sizes]
            compiles = [row["ours_compile_s"] / row["optax_compile_s"] for row in found]
            print_row(
                feature,
                *(f"{r['step_ratio']:.2f} / {c:.1f}" for r, c in zip(found, compiles, strict=True)),
            )
            rows += found
    if options.csv and rows:
        with open(options.csv, "w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    if "others" in options.interfaces:
        minimize_and_command_line()


if __name__ == "__main__":
    main()
