"""1,024 seeds of SPSA at d = 20, beside `jit(vmap(scan))` and loops over other libraries' SPSA."""

import resource

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import interleaved, print_header, print_machine, print_row, ratio

import shbjax

SEEDS, STEPS, RATE, RADIUS = 1024, 10_000, 1e-3, 1e-2
CURVATURE, START = np.linspace(0.1, 1, 20, dtype=np.float32), np.ones(20, np.float32)


def fun(x):
    return (CURVATURE * x * x).sum()


def ours(key):
    options = {"num_steps": STEPS, "key": key, "estimator": shbjax.SPSA(RADIUS)}
    return shbjax.run(fun, shbjax.heavy_ball(RATE), START, **options)


def plain(key):
    optimizer = optax.sgd(RATE, 0.9)

    def step(carry, key):
        x, state = carry
        signs = jax.random.rademacher(key, x.shape, x.dtype)
        up, down = fun(x + RADIUS * signs), fun(x - RADIUS * signs)
        updates, state = optimizer.update((up - down) / (2 * RADIUS) * signs, state)
        return (x + updates, state), (up + down) / 2

    start = jnp.asarray(START)
    return jax.lax.scan(step, (start, optimizer.init(start)), jax.random.split(key, STEPS))


def qiskit():
    from qiskit_algorithms.optimizers import SPSA

    return SPSA(STEPS, learning_rate=RATE, perturbation=RADIUS).minimize(fun, START).x


def pennylane():
    import pennylane as qml

    spsa, x = qml.SPSAOptimizer(STEPS), qml.numpy.array(START)
    for _ in range(STEPS):
        x = spsa.step(fun, x)


def large_sweep():
    problem = shbjax.problems.hilbert_logsumexp()

    def one(key):
        optimizer = optax.chain(
            shbjax.block_update(shbjax.Bernoulli(0.2), key=key), shbjax.heavy_ball(1e-6)
        )
        return shbjax.run(
            problem.fun,
            optimizer,
            problem.init(key),
            num_steps=10,
            key=key,
            estimator=shbjax.SPSA(1e-4),
        )

    shbjax.sweep(one, range(64))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"64 seeds at d = 1e6, keeping every Result: the process peaked at {peak:.2f} GiB")


def main():
    print_machine()
    large_sweep()
    keys = jax.random.split(jax.random.key(0), SEEDS)
    mapped, baseline = jax.jit(jax.vmap(ours)), jax.jit(jax.vmap(plain))
    jobs = {
        "sweep": lambda: shbjax.sweep(ours, keys),
        "jit(vmap(run))": lambda: mapped(keys),
        "jit(vmap(scan)) with optax": lambda: baseline(keys),
        "Qiskit, one seed": qiskit,
        "PennyLane, one seed": pennylane,
    }
    cold, warm = interleaved(jobs, 5)
    each = {name: t / STEPS / (1 if "one seed" in name else SEEDS) for name, t in warm.items()}
    print_header("route", "ns a seed and step", "time over sweep's", "first call, s")
    for name, times in each.items():
        print_row(
            name,
            f"{1e9 * np.median(times):,.0f}",
            f"{ratio(times, each['sweep']):,.1f}x",
            f"{cold[name]:.1f}",
        )


if __name__ == "__main__":
    main()
