"""The cost of a call of `run`, of `minimize` and of the command line, from small to large.

python benchmarks/entry_points.py [calls]
"""

import functools
import importlib.util
import subprocess
import sys
import tempfile

import features
import jax
import jax.numpy as jnp
import numpy as np
from timing import interleaved, print_header, print_machine, print_row, ratio, seconds

import shbjax


def free(x):
    return x[0] * x[0] + x[-1]


def qiskit(x0, budget):
    from qiskit_algorithms.optimizers import SPSA

    return SPSA((budget - 51) // 2).minimize(free, x0).x


def minimize():
    print_header("`minimize`, d", "own us an evaluation", "over Qiskit's SPSA", "first call, s")
    starts = {size: np.ones(size) for size in (1, 2, 10, 50, 200, 10**4, 10**6, 10**7)}
    starts["300 leaves"] = {f"{i:03}": np.ones(4117) for i in range(300)}
    for label, x0 in starts.items():
        small = label in (1, 2, 10, 50, 200, 10**4)
        budget, fun = (
            2000 if small else 60,
            free if label != "300 leaves" else lambda x: free(x["000"]),
        )
        jobs = {"ours": lambda f=fun, x=x0, n=budget: shbjax.minimize(f, x, budget=n, key=0).x}
        # Qiskit allocates a d by d matrix.
        if small and label < 1000 and importlib.util.find_spec("qiskit_algorithms"):
            jobs["Qiskit"] = lambda x=x0, n=budget: qiskit(x, n)
        cold, warm = interleaved(jobs, 5 if small else 1)
        versus = f"{ratio(warm['ours'], warm['Qiskit']):.2f}" if "Qiskit" in jobs else ""
        own = 1e6 * np.median(warm["ours"]) / budget
        print_row(label, f"{own:,.0f}", versus, f"{cold['ours']:.1f}")


def command_line():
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


def calls():
    """A call of one step, whose program is already compiled."""
    problem, optimizer = shbjax.problems.hilbert_logsumexp(), shbjax.heavy_ball(1e-6)
    cases = {
        "d = 10, autodiff": (features.fun, [jnp.ones(10)], None),
        "J1 at d = 1e6, SPSA": (problem.fun, problem.init(0), shbjax.SPSA(0.01)),
        "300 leaves, autodiff": (features.fun, [jnp.ones(4117)] * 300, None),
    }
    print_header("one step of `run`, ms", "direct", "under `jit`", "in a `sweep`")
    for label, (fun, start, estimator) in cases.items():

        def step(key, start=start, fun=fun, estimator=estimator):
            options = {"num_steps": 1, "key": key, "estimator": estimator}
            return shbjax.run(fun, optimizer, start, **options).values

        jobs = {
            "direct": functools.partial(step, 0),
            "jit": functools.partial(jax.jit(step), 0, start),
            "sweep": functools.partial(shbjax.sweep, step, [0]),
        }
        print_row(label, *(f"{1e3 * np.median(t):.3g}" for t in interleaved(jobs, 15)[1].values()))


def main():
    minimize()
    command_line()


if __name__ == "__main__":
    print_machine()
    calls() if sys.argv[1:] == ["calls"] else main()
