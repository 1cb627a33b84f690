"""The first paper's step as a careful user would write it without shbjax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.fft
import scipy.linalg

RATE, SNR_DB, MOMENTUM = 0.2, 20.0, 0.9


def step_size(t):
    return 1e-6 / (1 + t / 200)


def radius(t):
    return 1e-4 / (1 + t / 200) ** 0.01


def hankel_spectrum(n):
    length = scipy.fft.next_fast_len(2 * n - 1, real=True)
    return length, np.fft.rfft(1 / np.arange(1, 2 * n), length).astype(np.complex64)


def jax_objective(product, n):
    """J1 as `fun(x, data)`, with the data that it takes."""
    if product == "dense":
        data = jnp.asarray(scipy.linalg.hilbert(n), jnp.float32)

        def matvec(x, matrix):
            return jnp.matmul(x, matrix, precision="highest")
    else:
        length, data = hankel_spectrum(n)

        def matvec(x, spectrum):
            full = jnp.fft.irfft(spectrum * jnp.fft.rfft(x[:, ::-1], length), length)
            return full[:, n - 1 : 2 * n - 1]

    return lambda x, data: jnp.sum(x * matvec(x, data)) + jax.nn.logsumexp(x), jnp.asarray(data)


def jax_run(fun, data, x0, *, spsa, blocks, steps):
    optimizer = optax.chain(optax.scale_by_learning_rate(step_size), optax.trace(MOMENTUM))

    @jax.jit
    def run(x, data, key):
        def step(carry, inputs):
            (x, state), (t, key) = carry, inputs
            first, second = jax.random.split(key)
            if spsa:
                signs, c = jax.random.rademacher(first, x.shape, x.dtype), radius(t)
                up, down = fun(x + c * signs, data), fun(x - c * signs, data)
                value, grad = (up + down) / 2, (up - down) / (2 * c) * signs
            else:
                value, grad = jax.value_and_grad(fun)(x, data)
                scale = jnp.sqrt(jnp.mean(grad**2)) * 10 ** (-SNR_DB / 20)
                grad += scale * jax.random.normal(first, x.shape)
            if blocks:
                grad = jnp.where(jax.random.bernoulli(second, RATE, x.shape), grad / RATE, 0)
            updates, state = optimizer.update(grad, state)
            return (optax.apply_updates(x, updates), state), value

        inputs = jnp.arange(steps), jax.random.split(key, steps)
        return jax.lax.scan(step, (x, optimizer.init(x)), inputs)

    key = jax.random.key(0)
    return lambda: run(x0, data, key)[1]


def torch_run(product, x0, *, spsa, blocks, steps):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    n = x0.shape[1]
    if product == "dense":
        matrix = torch.tensor(scipy.linalg.hilbert(n), dtype=torch.float32, device=device)

        def matvec(x):
            return x @ matrix
    else:
        length, spectrum = hankel_spectrum(n)
        spectrum = torch.tensor(spectrum, device=device)

        def matvec(x):
            full = torch.fft.irfft(spectrum * torch.fft.rfft(x.flip(1), length), length)
            return full[:, n - 1 : 2 * n - 1]

    def fun(x):
        return (x * matvec(x)).sum() + torch.logsumexp(x.view(-1), 0)

    start = torch.tensor(np.array(x0), device=device)

    def run():
        x, velocity, values = start.clone(), torch.zeros_like(start), []
        for t in range(steps):
            if spsa:
                signs, c = torch.randint_like(x, 2).mul_(2).sub_(1), radius(t)
                up, down = fun(x.add(signs, alpha=c)), fun(x.add(signs, alpha=-c))
                value, grad = (up + down) / 2, signs.mul_((up - down) / (2 * c))
            else:
                value = fun(point := x.detach().requires_grad_())
                (grad,) = torch.autograd.grad(value, point)
                scale = grad.norm() / grad.numel() ** 0.5 * 10 ** (-SNR_DB / 20)
                grad.addcmul_(torch.randn_like(grad), scale)
            if blocks:
                grad.mul_(torch.rand_like(grad) < RATE)
            velocity.mul_(MOMENTUM).add_(grad, alpha=-step_size(t) / (RATE if blocks else 1))
            x.add_(velocity)
            values.append(value.detach())
        return torch.stack(values).cpu().numpy()

    return run
