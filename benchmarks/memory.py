"""A training step's memory beyond inference, in copies of the parameters, on a 24-layer network.

Each case runs in a process of its own, which reports XLA's analysis and its own peak (on Linux).
"""

import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from timing import print_header, print_machine, print_row

import shbjax

LAYERS, WIDTH, BATCH = 24, 1536, 32


def loss(layers, x):
    for layer in layers:
        x = jnp.tanh(x @ layer)
    return jnp.mean(x.astype(jnp.float32) ** 2)


def plain_spsa(params, x, key, step):
    signs = optax.tree.random_like(jax.random.fold_in(key, step), params, jax.random.rademacher)
    up, down = (loss(optax.tree.add_scale(params, c, signs), x) for c in (0.01, -0.01))
    return up, optax.tree.scale((up - down) / 0.02, signs)


def spsa(**options):
    return shbjax.value_and_grad(loss, shbjax.SPSA(0.01, **options))


CASES = {
    "inference": None,
    "SPSA": (spsa(), shbjax.heavy_ball(1e-3, 0)),
    "SPSA, momentum": (spsa(), shbjax.heavy_ball(1e-3)),
    "SPSA, 8 probes": (spsa(num_probes=8), shbjax.heavy_ball(1e-3, 0)),
    "SPSA, LOW_MEMORY": (spsa(), shbjax.heavy_ball(1e-3, 0)),
    "SPSA, momentum, LOW_MEMORY": (spsa(), shbjax.heavy_ball(1e-3)),
    "`run`": (None, shbjax.heavy_ball(1e-3, 0)),
    "`run`, momentum": (None, shbjax.heavy_ball(1e-3)),
    "plain SPSA, momentum": (plain_spsa, optax.sgd(1e-3, 0.9)),
    "Adam with backpropagation": (shbjax.value_and_grad(loss, None), optax.adam(1e-3)),
    "bfloat16 inference": None,
    "bfloat16 SPSA, random rounding": (spsa(), shbjax.heavy_ball(1e-3, 0, master_copy=False)),
    "bfloat16 SPSA, random rounding, LOW_MEMORY": (
        spsa(),
        shbjax.heavy_ball(1e-3, 0, master_copy=False),
    ),
    "bfloat16 SPSA, momentum, master copy": (spsa(), shbjax.heavy_ball(1e-3)),
}


def measure(name):
    dtype = jnp.bfloat16 if "bfloat16" in name else jnp.float32
    params = [jnp.full((WIDTH, WIDTH), 1e-3 * (i % 3 - 1), dtype) for i in range(LAYERS)]
    x, key = jnp.ones((BATCH, WIDTH), dtype), jax.random.key(0)
    estimate, optimizer = CASES[name] or (None, optax.identity())

    def run(params, **options):
        settings = {"num_steps": 3, "key": key, "args": (x,), "estimator": shbjax.SPSA(0.01)}
        return shbjax.run(loss, optimizer, params, **settings, **options)

    def step(params, state):
        if estimate is None:
            return (run(params) if "run" in name else (params, loss(params, x))), state
        updates, state = optimizer.update(estimate(params, x, key=key, step=1)[1], state, params)
        if "rounding" in name:
            return shbjax.apply_updates(params, updates, key=key), state
        return optax.apply_updates(params, updates), state

    state = None if estimate is None else optimizer.init(params)
    options = shbjax.LOW_MEMORY if "LOW_MEMORY" in name or "run" in name else None
    compiled = (
        jax.jit(step, donate_argnums=(0, 1), compiler_options=options)
        .lower(params, state)
        .compile()
    )
    found, copy = compiled.memory_analysis(), sum(leaf.nbytes for leaf in params)
    sizes = found.argument_size_in_bytes, found.output_size_in_bytes, found.temp_size_in_bytes
    jax.block_until_ready(run(params, donate=True) if "run" in name else compiled(params, state))
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    print((sum(sizes) - found.alias_size_in_bytes) / copy, peak / copy)


def main():
    print_machine()
    print_header("step", "XLA's analysis", "the process's peak")
    for name in CASES:
        output = subprocess.run([sys.executable, __file__, name], capture_output=True, check=True)
        found = [float(word) for word in output.stdout.split()]
        if "inference" in name:
            base = found
        else:
            print_row(name, *(f"{a - b:.2f}" for a, b in zip(found, base, strict=True)))


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
