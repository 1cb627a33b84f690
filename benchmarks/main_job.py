"""A whole float32 step on J1 through `run`, beside hand-written JAX and PyTorch.

python benchmarks/main_job.py [--rounds N] [--shapes 100x10000 ...]
"""

import argparse
import importlib.util

import baselines
import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import compiling, interleaved, print_header, print_machine, print_row, ratio, rounds_of

import shbjax

CASES = {
    "SPSA": {"spsa": True, "blocks": False},
    "SPSA, 20% blocks": {"spsa": True, "blocks": True},
    "noisy gradients, 20% blocks": {"spsa": False, "blocks": True},
}
ON_CPU = jax.default_backend() == "cpu"
#: Runs of up to about a second: ours, a scan on our objective, and loops with their own.
STEPS, GIVEN_STEPS, PEER_STEPS = (1000, 200, 30) if ON_CPU else (2**15, 2**13, 2**10)


def ours(problem, x0, *, spsa, blocks, steps, whole=False):
    links = [] if spsa else [shbjax.gradient_noise(key=0, snr_db=baselines.SNR_DB)]
    if blocks:
        links.append(shbjax.block_update(shbjax.Bernoulli(baselines.RATE), key=0))
    optimizer = optax.chain(*links, shbjax.heavy_ball(baselines.step_size, baselines.MOMENTUM))
    options = {"estimator": shbjax.SPSA(baselines.radius) if spsa else None, "progress": False}

    def job():
        result = shbjax.run(problem.fun, optimizer, x0, num_steps=steps, key=0, **options)
        return result if whole else result.values

    return job


def compare(shape, rounds, dense, cases):
    problem = shbjax.problems.hilbert_logsumexp(*shape)
    x0 = problem.init(0)
    for label in cases:
        case, steps = CASES[label], {"ours": STEPS, "given": GIVEN_STEPS}
        jobs = {
            "ours": ours(problem, x0, **case, steps=STEPS),
            "given": baselines.jax_run(
                lambda x, _: problem.fun(x), None, x0, **case, steps=GIVEN_STEPS
            ),
        }
        for product, count in {"FFT": PEER_STEPS, **({"dense": 1} if dense else {})}.items():
            fun, data = baselines.jax_objective(product, shape[1])
            jobs[f"JAX {product}"] = baselines.jax_run(fun, data, x0, **case, steps=count)
            if importlib.util.find_spec("torch"):
                jobs[f"PyTorch {product}"] = baselines.torch_run(product, x0, **case, steps=count)
            steps |= {f"JAX {product}": count, f"PyTorch {product}": count}
        compile_time = compiling(jobs["ours"])
        for name, job in jobs.items():  # all must be solving the same problem
            np.testing.assert_allclose(job()[0], problem.fun(x0), rtol=1e-3, err_msg=name)
        per_step = {name: t / steps[name] for name, t in rounds_of(jobs, rounds).items()}
        mine, given = per_step.pop("ours"), per_step.pop("given")
        best = min(per_step.values(), key=np.median)
        print_row(
            "{}x{}".format(*shape),
            label,
            f"{1e3 * np.median(mine):.3g}",
            ", ".join(f"{name} {1e3 * np.median(t):.3g}" for name, t in per_step.items()),
            f"{ratio(best, mine):.1f}x",
            f"{ratio(given, mine):.1f}x",
            f"{compile_time:.1f}",
        )


def floor(rounds):
    """The work that no black-box SPSA step on J1 avoids, each piece timed alone."""
    problem = shbjax.problems.hilbert_logsumexp()
    x0, matrix = problem.init(0), shbjax.problems.BlockHilbert(100, 10_000)

    def repeated(piece):
        def body(_, carry):
            x = 0.999 * carry[0]
            return x, carry[1] + piece(x)

        loop = jax.jit(lambda x: jax.lax.fori_loop(0, STEPS, body, (x, 0.0)))
        return lambda: loop(x0)

    jobs = {
        "pass": repeated(lambda x: 0.0),
        "matmul": repeated(matrix.quadratic_form),
        "exp": repeated(lambda x: jnp.sum(jnp.exp(x))),
        "ours": ours(problem, x0, **CASES["SPSA"], steps=STEPS),
    }
    t = interleaved(jobs, rounds)[1]
    # Writing two probes, the velocity and the parameters moves 10 arrays; a pass moves 2.
    memory_and_matmul = 5 * t["pass"] + 2 * (t["matmul"] - t["pass"])
    with_exp = memory_and_matmul + 2 * (t["exp"] - t["pass"])
    print_header("floor of an SPSA step at 100x10000", "ms", "our step / floor")
    for name, least in {"memory and matmuls": memory_and_matmul, "and 2e6 exp": with_exp}.items():
        print_row(name, f"{1e3 * np.median(least) / STEPS:.2f}", f"{ratio(t['ours'], least):.2f}")


def scaling(rounds):
    print_header("step", "d = 1e7 (1000x10000), ms", "over d = 1e6")
    problems = {n: shbjax.problems.hilbert_logsumexp(n, 10_000) for n in (100, 1000)}
    for label, case in CASES.items():
        jobs = {n: ours(p, p.init(0), **case, steps=100 * STEPS // n) for n, p in problems.items()}
        t = interleaved(jobs, max(rounds // 2, 1))[1]
        large = 10 * t[1000]
        print_row(label, f"{1e3 * np.median(large) / STEPS:.1f}", f"{ratio(large, t[100]):.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--shapes", nargs="*", help="only these shapes, and only against the FFT")
    parser.add_argument("--cases", nargs="*", default=list(CASES), choices=list(CASES))
    options = parser.parse_args()
    print_machine()
    print_header(
        "shape", "step", "ours, ms", "baselines, ms", "over the fastest",
        "over JAX given our objective", "compile, s",
    )  # fmt: skip
    for shape in options.shapes or ["100x10000", "101x9901", "1000x1000", "8x125000"]:
        shape = tuple(map(int, shape.split("x")))
        compare(shape, options.rounds, not options.shapes and shape[1] <= 10_000, options.cases)
    if not options.shapes:
        floor(options.rounds)
        scaling(options.rounds)


if __name__ == "__main__":
    main()
