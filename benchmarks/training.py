"""Training through `run`, beside the loops that a user would write.

python benchmarks/training.py [batches] [loader] [frozen]
"""

import itertools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from footprint import resident_rise, size_of
from timing import interleaved, print_header, print_machine, print_row, ratio

import shbjax

#: Layer widths, batch size, rows, and steps enough for about a second.
MODELS = {
    "20-32-10": ((20, 32, 10), 32, 50_000, 120_000),
    "784-128-10": ((784, 128, 10), 64, 60_000, 5000),
    "784-1024-1024-10": ((784, 1024, 1024, 10), 128, 60_000, 250),
}
OPTIMIZER = optax.sgd(1e-5, 0.9)


def loss(layers, batch):
    x, labels = batch
    for weights in layers[:-1]:
        x = jnp.tanh(x @ weights)
    return optax.softmax_cross_entropy_with_integer_labels(x @ layers[-1], labels).mean()


def problem(widths, rows):
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise(widths)
    layers = [jnp.asarray(rng.standard_normal(s, np.float32) / s[0] ** 0.5) for s in shapes]
    inputs = rng.standard_normal((rows, widths[0]), np.float32)
    return layers, (inputs, rng.integers(widths[-1], size=rows, dtype=np.int32))


def autodiff(params, batch, _):
    return jax.value_and_grad(loss)(params, batch)


def spsa(params, batch, step):
    key = jax.random.fold_in(jax.random.key(0), step)
    signs = optax.tree.random_like(key, params, jax.random.rademacher)
    with jax.default_matmul_precision("highest"):
        up, down = (loss(optax.tree.add_scale(params, c, signs), batch) for c in (0.01, -0.01))
    return up, optax.tree.scale((up - down) / 0.02, signs)


def plain_step(estimate):
    def step(carry, batch):
        params, state, count = carry
        value, grad = estimate(params, batch, count)
        updates, state = OPTIMIZER.update(grad, state, params)
        return (optax.apply_updates(params, updates), state, count + 1), value

    return step


def scanned(step, params, arrays, size, steps):
    """Both sides get their data on the device. The scan's is shuffled before the clock starts."""
    data = shbjax.batches(jax.device_put(arrays), size)
    rows = np.random.default_rng(0).permutation(steps * size) % len(arrays[0])
    shuffled = jax.device_put(tuple(x[rows.reshape(steps, size)] for x in arrays))
    scan = jax.jit(lambda p, xs: jax.lax.scan(step, (p, OPTIMIZER.init(p), 0), xs))
    return lambda: data, lambda: scan(params, shuffled)


def looped(step, params, arrays, size, steps):
    def loader():
        starts = itertools.islice(itertools.cycle(range(0, len(arrays[0]) - size, size)), steps)
        return (tuple(x[i : i + size] for x in arrays) for i in starts)

    def loop(step=jax.jit(step, donate_argnums=0)):  # noqa: B008
        carry, values = (jax.tree.map(jnp.copy, params), OPTIMIZER.init(params), 0), []
        for batch in loader():
            carry, value = step(carry, batch)
            values.append(value)
        return carry, values

    return loader, loop


def compare(title, sides):
    print_header(title, "method", "ours, µs a step", "by hand", "ours / by hand", "first calls, s")
    for (name, (widths, size, rows, steps)), (method, estimate) in itertools.product(
        MODELS.items(), {"autodiff": autodiff, "SPSA": spsa}.items()
    ):
        params, arrays = problem(widths, rows)
        data, plain = sides(plain_step(estimate), params, arrays, size, steps)
        estimator = shbjax.SPSA(0.01) if method == "SPSA" else None

        def ours(params=params, data=data, steps=steps, estimator=estimator):
            options = {"num_steps": steps, "key": 0, "estimator": estimator}
            return shbjax.run(loss, OPTIMIZER, params, data=data(), **options)

        cold, warm = interleaved({"ours": ours, "plain": plain}, 5)
        each = (f"{1e6 * np.median(times) / steps:.3g}" for times in warm.values())
        first = ", ".join(f"{took:.1f}" for took in cold.values())
        print_row(name, method, *each, f"{ratio(warm['ours'], warm['plain']):.2f}", first)


def frozen_case(name):
    """24 layers of 1536 by 1536, with rank-8 adapters or a head as the trainable 1%."""
    rng, adapters = np.random.default_rng(0), "adapters" in name

    def draw(*shape):
        return jnp.asarray(rng.standard_normal(shape, np.float32) / 40)

    own = [(draw(1536, 8), draw(8, 1536)) for _ in range(24)] if adapters else draw(1536, 384)
    params, x = ([draw(1536, 1536) for _ in range(24)], own), draw(32, 1536)

    def fun(params, x):
        for i, layer in enumerate(params[0]):
            x = jnp.tanh(x @ layer + (x @ params[1][i][0] @ params[1][i][1] if adapters else 0))
        return jnp.mean((x if adapters else x @ params[1]) ** 2)

    def train():
        estimator = shbjax.SPSA(0.01) if "SPSA" in name else None
        options = {"trainable": (False, True), "estimator": estimator, "args": (x,)}
        return shbjax.run(fun, shbjax.heavy_ball(1e-4), params, num_steps=3, key=0, **options)

    infer = jax.jit(fun, compiler_options=shbjax.LOW_MEMORY)
    job = (lambda: infer(params, x)) if "inference" in name else train
    jax.block_until_ready(job())  # so that the compiler's own memory is not counted
    print(size_of(params) + resident_rise(job))


def frozen():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**17)  # or freed blocks linger, by chance

    def peak(name):
        return float(subprocess.check_output([sys.executable, __file__, "--case", name]))

    print_header("1% trainable, peak over inference's", "SPSA", "autodiff")
    for part in "head", "adapters":
        base = peak(f"{part} inference")
        print_row(part, *(f"{peak(f'{part} {how}') / base:.3f}" for how in ("SPSA", "autodiff")))


PARTS = {
    "batches": lambda: compare("`batches`, beside a scan", scanned),
    "loader": lambda: compare("a loader, beside a loop", looped),
    "frozen": frozen,
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--case"]:
        frozen_case(sys.argv[2])
    else:
        print_machine()
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
