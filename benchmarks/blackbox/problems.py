"""Two sets of black-box problems, in NumPy.

`minimize` was tuned on STANDARD. HELD_OUT was written before `minimize` and not used in tuning.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special


class Problem(NamedTuple):
    start: np.ndarray
    exact: Callable  # x -> the noise-free value
    observe: Callable  # (x, rng) -> one measurement
    minimum: float = 0.0

    def gap(self, x):
        """0 is solved, and 1 is no progress."""
        gap = (self.exact(np.asarray(x, float)) - self.minimum) / (
            self.exact(self.start) - self.minimum
        )
        return float(gap) if np.isfinite(gap) else np.inf


def additive(start, exact, deviation, minimum=0.0, tail=None):
    def observe(x, rng):
        return exact(x) + deviation * (rng.standard_t(tail) if tail else rng.standard_normal())

    return Problem(np.asarray(start, float), exact, observe, minimum)


def multiplicative(start, exact, share):
    return Problem(start, exact, lambda x, rng: exact(x) * np.exp(share * rng.standard_normal()))


def ellipsoid(dim, condition, seed):
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.standard_normal((dim, dim)))[0]
    centre, curvatures = rng.standard_normal(dim), np.geomspace(1 / condition, 1, dim)
    return lambda x: ((x - centre) @ axes) ** 2 @ curvatures / 2


def quadratic(dim, condition, height=1.0, width=1.0):
    bowl = ellipsoid(dim, condition, seed=dim)
    return additive(np.zeros(dim), lambda x: height * bowl(x / width), 0.01 * height)


def skewed_quartic(x):
    y = np.cumsum(x[::-1]) / len(x)
    return np.sum(y**2 + 0.1 * y**3 + 0.01 * y**4)


def minibatch_logistic():
    rng = np.random.default_rng(7)
    rows = rng.standard_normal((500, 20))
    chance = scipy.special.expit(0.7 * rows @ rng.standard_normal(20))
    rows[rng.random(500) >= chance] *= -1

    def loss(x, batch=rows):
        return np.mean(np.logaddexp(0, -batch @ x)) + 0.005 * x @ x

    best = scipy.optimize.minimize(loss, np.zeros(20), tol=1e-12).fun
    return Problem(np.zeros(20), loss, lambda x, r: loss(x, rows[r.integers(500, size=64)]), best)


def measured(start, outcomes, shots, minimum):
    """A circuit. `outcomes(x)` gives (probabilities, eigenvalues) for each measured basis."""

    def observe(x, rng):
        return sum(rng.multinomial(shots, p / p.sum()) @ e for p, e in outcomes(x)) / shots

    return Problem(start, lambda x: sum(p @ e for p, e in outcomes(x)), observe, minimum)


def register(qubits):
    """Each basis state's spins, and a Hadamard gate on every qubit."""
    spins = 1 - 2 * (np.arange(2**qubits)[:, None] >> np.arange(qubits) & 1)
    return spins, functools.reduce(np.kron, [np.array([[1, 1], [1, -1]]) / 2**0.5] * qubits)


def ising_vqe(qubits=4, layers=4, shots=100, seed=3):
    """Layers of RY gates between CNOT ladders, for an open transverse-field Ising chain."""
    spins, hadamard = register(qubits)
    bonds, fields = -np.sum(spins[:, :-1] * spins[:, 1:], axis=1), -spins.sum(axis=1)
    after_ladder = (np.cumprod(spins, axis=1) < 0) @ 2 ** np.arange(qubits)
    eigenbasis = 1j ** (spins < 0).sum(axis=1)[:, None] * hadamard  # of Y on every qubit
    inverse = eigenbasis.conj().T

    def outcomes(x):
        state = np.eye(1, 2**qubits)[0]
        for layer, angles in enumerate(x.reshape(layers, qubits)):
            if layer:
                state[after_ladder] = state.copy()
            state = (eigenbasis @ (np.exp(-0.5j * (spins @ angles)) * (inverse @ state))).real
        return (state**2, bonds), ((hadamard @ state) ** 2, fields)

    ground = np.linalg.eigvalsh(np.diag(bonds) + hadamard @ np.diag(fields) @ hadamard)[0]
    start = np.random.default_rng(seed).uniform(-np.pi, np.pi, layers * qubits)
    return measured(start, outcomes, shots, ground)


def ring_qaoa(qubits=6, depth=2, shots=100):
    spins, hadamard = register(qubits)
    cuts, mixer = (spins != np.roll(spins, 1, axis=1)).sum(axis=1), spins.sum(axis=1)
    hadamard = hadamard.astype(complex)

    def outcomes(x):
        state = hadamard[0]
        for gamma, beta in zip(x[::2], x[1::2], strict=True):
            state = hadamard @ (
                np.exp(-1j * beta * mixer) * (hadamard @ (np.exp(-1j * gamma * cuts) * state))
            )
        return [(abs(state) ** 2, -cuts)]

    return measured(np.full(2 * depth, 0.1), outcomes, shots, -qubits * (1 - 1 / (2 * depth + 2)))


#: The copies of quad10 count once, with it, in geometric means.
RESCALED = ("quad10", "quad10_f*1e-3", "quad10_f*1e3", "quad10_x*1e-2")
STANDARD = {
    "quad10": quadratic(10, 100),
    "quad10_f*1e-3": quadratic(10, 100, height=1e-3),
    "quad10_f*1e3": quadratic(10, 100, height=1e3),
    "quad10_x*1e-2": quadratic(10, 100, width=1e-2),
    "quad50_cond1e4": quadratic(50, 1e4),
    "quad200": quadratic(200, 100),
    "rosenbrock2": additive([-1.2, 1], scipy.optimize.rosen, 0.1),
    "rosenbrock10": additive([-1.2, 1] * 5, scipy.optimize.rosen, 0.1),
    "skewquartic10": additive(np.ones(10), skewed_quartic, 0.01),
    "logistic20": minibatch_logistic(),
    "vqe16": ising_vqe(),
    "qaoa4": ring_qaoa(),
}


def _pendulums(x):
    return np.sum(1 - np.cos(x)) + np.sum(1 - np.cos(np.diff(x))) / 2


def _beale(x):
    return np.sum((np.array([1.5, 2.25, 2.625]) - x[0] * (1 - x[1] ** np.arange(1, 4))) ** 2)


def _bananas(x):
    return np.sum(20 * (x[1::2] - np.sin(x[::2])) ** 2 + (x[::2] - 2) ** 2 / 4)


def _powell(x):
    a, b, c, d = x.reshape(4, -1)
    return np.sum((a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4)


_ROWS = np.random.default_rng(11).standard_normal((24, 8))
_OFFSET, _UNITS = ellipsoid(8, 20, seed=21), ellipsoid(6, 10, seed=22)
_SPECTRUM = 1 / np.arange(1, 1001)
HELD_OUT = {
    "periodic12": additive(np.linspace(-2, 2, 12), _pendulums, 0.3),
    "circuit9_20shots": ising_vqe(qubits=3, layers=3, shots=20, seed=8),
    "abs8": additive(np.zeros(8), lambda x: np.mean(abs(_ROWS @ (x - 1))), 0.05),
    "max5_exact": additive(np.linspace(1, 3, 5), lambda x: np.max(abs(x)), 0),
    "beale2": additive([1, 1], _beale, 0.05),
    "bananas6": additive([-1, 0] * 3, _bananas, 0.1),
    "powell8_exact": additive(np.repeat([3, -1, 0, 1], 2), _powell, 0),
    "heavy_tails15": additive(np.zeros(15), ellipsoid(15, 30, seed=23), 0.05, tail=1.5),
    "multiplicative20": multiplicative(np.zeros(20), ellipsoid(20, 50, seed=24), 0.1),
    "offset8": additive(np.full(8, 1e3), lambda x: 1e6 + _OFFSET(x - 1e3), 0.02, 1e6),
    "large_units6": additive(np.zeros(6), lambda x: _UNITS(x / 500), 0.02),
    "line1": additive([3], lambda x: np.exp(x[0]) - x[0] - 1, 0.2),
    "logcosh100": additive(
        np.linspace(-2, 2, 100), lambda x: np.sum(np.logaddexp(x, -x) - np.log(2)), 0.1
    ),
    "spectrum1000": additive(np.ones(1000) * _SPECTRUM**0.25, lambda x: x**2 @ _SPECTRUM, 0.01),
}
