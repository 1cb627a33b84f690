"""Every feature through every interface, beside its plain optax equivalent, on any backend.

python benchmarks/interfaces.py [--sizes 10 1e4 1e6 1e7 tree] [--features ...] [--csv FILE]

A cell is our step time over optax's, then the same for compile time and for peak memory.
"""

import argparse
import csv
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import entry_points
import jax
import jax.numpy as jnp
import numpy as np
import optax
from features import FEATURES, fun, keyed
from footprint import analysed_bytes, resident_rise, size_of
from timing import compiling, print_header, print_machine, print_row, ratio, seconds

import shbjax

SHAPES = {
    "10": [(10,)],
    "1e4": [(10_000,)],
    "1e6": [(10**6,)],
    "1e7": [(1000, 10_000)],
    "tree": [(64, 64), (64,), (64, 128)] * 100,
}
ON_CPU = jax.default_backend() == "cpu"
#: The coordinates times the steps of the trial that sizes a run, and the longest run.
TRIAL_WORK, MOST_STEPS = 3e8 if ON_CPU else 1e10, 10**6


class Side(NamedTuple):
    job: Callable
    steps: int
    held: int = 0  # the bytes that exist before the job starts
    program: tuple | None = None  # the jitted job and its arguments, for XLA's analysis


def stepping(optimizer, params, steps, jit):
    """A Python loop over `update`. Jitted, it donates the state, as a training loop would."""
    update = jax.jit(optimizer.update, donate_argnums=1) if jit else optimizer.update
    held = [jax.tree.map(jnp.copy, optimizer.init(params))]

    def job():
        for _ in range(steps):
            updates, held[0] = update(params, held[0], params)
        return updates

    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), held[0])
    return Side(
        job, steps, size_of((params, held)), (update, params, like, params) if jit else None
    )


def updates(feature, params, size, jit):
    key = jax.random.key(0)
    ours, plain = feature.ours(key), feature.plain(key)
    if feature.estimator is not None:
        ours = optax.chain(shbjax.estimate_gradient(feature.estimator, key=key, value_fn=fun), ours)
        plain = optax.chain(keyed(lambda _, p, k: feature.plain_estimator(p, k)[1], key), plain)
    work = size / (1 if ON_CPU else 100) + 5e4 * len(params) ** (0.5 if jit else 1)
    steps = int(np.clip((2e7 if jit else 2e6) / work, 2, 200))
    return [stepping(optimizer, params, steps, jit) for optimizer in (ours, plain)]


def run(feature, optimizer, params, key, steps):
    options = {"estimator": feature.estimator, "progress": False}
    result = shbjax.run(fun, optimizer, params, num_steps=steps, key=key, **options)
    return result.params, result.values


def scan(feature, optimizer, params, key, steps):
    """What a user would write in place of `run`. It records the value, and has no guard."""
    estimate = feature.plain_estimator or (lambda params, _: jax.value_and_grad(fun)(params))

    def step(carry, key):
        value, grad = estimate(carry[0], key)
        updates, state = optimizer.update(grad, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    keys = jax.random.split(key, steps) if feature.plain_estimator else None
    (params, _), values = jax.lax.scan(step, (params, optimizer.init(params)), keys, length=steps)
    return params, values


def loop_steps(plain, size, *args):
    """About a second's worth of `plain(steps, *args)`, as a short trial shows."""
    steps = int(np.clip(TRIAL_WORK / size, 8, 2**12))
    trial = jax.jit(functools.partial(plain, steps))
    seconds(lambda: trial(*args))
    return int(np.clip(steps / seconds(lambda: trial(*args)), 8, MOST_STEPS))


def runs(feature, params, size, jit=False):
    key = jax.random.key(0)

    def by_hand(steps, params, key):
        return scan(feature, feature.plain(key), params, key, steps)

    steps, optimizer = loop_steps(by_hand, size, params, key), feature.ours(key)

    def direct(params):
        return run(feature, optimizer, params, key, steps)

    jitted, plain = jax.jit(direct), jax.jit(functools.partial(by_hand, steps))
    ours = jitted if jit else direct
    return [
        Side(lambda: ours(params), steps, size_of(params), (jitted, params) if jit else None),
        Side(
            lambda: plain(params, key),
            steps,
            size_of(params),
            (plain, params, key) if jit else None,
        ),
    ]


def sweeps(feature, params, size):
    keys = jax.random.split(jax.random.key(0), 64 if size <= 10**4 else 2)

    def seeded(loop, make, steps, key):
        level = 1 + jax.random.uniform(key)
        start = [jnp.full(x.shape, level) for x in params]
        return loop(feature, make(key), start, key, steps)[1]

    def by_hand(steps, keys):
        return jax.vmap(functools.partial(seeded, scan, feature.plain, steps))(keys)

    steps = min(loop_steps(by_hand, size * len(keys), keys), MOST_STEPS // len(keys))
    ours = functools.partial(seeded, run, feature.ours, steps)
    plain, total = jax.jit(functools.partial(by_hand, steps)), steps * len(keys)
    return [
        Side(lambda: shbjax.sweep(ours, keys, progress=False), total),
        Side(lambda: plain(keys), total),
    ]


INTERFACES = {
    "jitted update": lambda *cell: updates(*cell, jit=True),
    "eager update": lambda *cell: updates(*cell, jit=False),
    "run": runs,
    "jitted run": functools.partial(runs, jit=True),
    "sweep": sweeps,
}


def peak_bytes(side, size, least):
    """XLA's analysis, or on a CPU the process's peak, which only large arrays make precise."""
    if ON_CPU and size >= least:
        return side.held + resident_rise(side.job)
    return side.program and analysed_bytes(side.program[0].lower(*side.program[1:]).compile())


def stepping_time(job):
    """Times a warm call: the seconds of its steps, and those that it spent tracing."""
    began = time.perf_counter()
    tracing = compiling(job)
    return time.perf_counter() - began - tracing, tracing


def measure(interface, feature, label, rounds):
    params = [jnp.ones(shape) for shape in SHAPES[label]]
    size = sum(x.size for x in params)
    sides = dict(
        zip(("ours", "optax"), INTERFACES[interface](FEATURES[feature], params, size), strict=True)
    )
    row = {"interface": interface, "feature": feature, "size": label}
    for name, side in reversed(sides.items()):
        jax.clear_caches()  # so that neither side is timed on what the other compiled
        row[f"{name}_compile_s"] = round(compiling(side.job), 3)
    timed = [{name: stepping_time(x.job) for name, x in sides.items()} for _ in range(rounds)]
    warm = {name: np.array([times[name][0] for times in timed]) for name in sides}
    row["ours_tracing_ms"] = round(1e3 * np.median([times["ours"][1] for times in timed]), 1)
    for name, side in sides.items():
        row[f"{name}_step_us"] = float(f"{1e6 * np.median(warm[name]) / side.steps:.4g}")
        peak = peak_bytes(side, size, 10**6 if interface == "eager update" else 10**7)
        row[f"{name}_peak_mib"] = peak and float(f"{peak / 2**20:.4g}")
    return row | {"step_ratio": round(ratio(warm["ours"], warm["optax"]), 2)}


def describe(row):
    others = [name for name in ("compile_s", "peak_mib") if row[f"optax_{name}"]]
    ratios = (f"{row[f'ours_{name}'] / row[f'optax_{name}']:.1f}" for name in others)
    return " / ".join([f"{row['step_ratio']:.2f}", *ratios])


def write(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in {"sizes": SHAPES, "features": FEATURES}.items():
        parser.add_argument(f"--{name}", nargs="*", default=list(choices), choices=list(choices))
    parser.add_argument("--interfaces", nargs="*", choices=list(INTERFACES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--csv")
    options = parser.parse_args()
    print_machine()
    rows = []
    for interface in options.interfaces or INTERFACES:
        print_header(interface, *options.sizes)
        for feature in options.features:
            found = [measure(interface, feature, size, options.rounds) for size in options.sizes]
            print_row(feature, *map(describe, found))
            rows += found
            if options.csv:
                write(options.csv, rows)
    if not options.interfaces:
        entry_points.main()


if __name__ == "__main__":
    main()
