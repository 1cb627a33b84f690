"""Each optimizer at its defaults, as `solve(fun, start, budget, seed) -> x`.

Only the iteration count is set, so that every call fits in the budget.
"""

import numpy as np


def shbjax(fun, start, budget, seed):
    from shbjax import minimize

    return minimize(fun, start, budget=budget, key=seed, progress=False).x


def pennylane(fun, start, budget, seed):
    import pennylane as qml

    np.random.seed(seed)  # noqa: NPY002
    spsa, point = qml.SPSAOptimizer(budget // 2), qml.numpy.array(start, requires_grad=True)
    for _ in range(budget // 2):
        point = spsa.step(fun, point)
    return point.numpy()


def qiskit(fun, start, budget, seed):
    from qiskit_algorithms import optimizers, utils

    utils.algorithm_globals.random_seed = seed
    reserved = 51  # for its calibration and its final value
    return optimizers.SPSA(maxiter=(budget - reserved) // 2).minimize(fun, start).x


def noisyopt(fun, start, budget, seed):
    from noisyopt import minimizeSPSA

    np.random.seed(seed)  # noqa: NPY002
    return minimizeSPSA(fun, start, niter=(budget - 1) // 2, paired=False).x


def nevergrad(fun, start, budget, seed):
    import nevergrad as ng

    array = ng.p.Array(init=start)
    array.random_state = np.random.RandomState(seed)
    spsa = ng.optimizers.SPSA(array, budget)
    for _ in range(budget):
        spsa.tell(point := spsa.ask(), float(fun(point.value)))
    return spsa.recommend().value


def pycma(fun, start, budget, seed):
    import cma

    # It has no default step size, and in one dimension it needs a second, ignored coordinate.
    padded = np.resize(start, max(len(start), 2))
    strategy = cma.CMAEvolutionStrategy(padded, 0.5, {"seed": seed + 1, "verbose": -9})
    for _ in range(budget // strategy.popsize):
        population = strategy.ask()
        strategy.tell(population, [float(fun(x[: len(start)])) for x in population])
    return strategy.result.xfavorite[: len(start)]


PEERS = {solve.__name__: solve for solve in (pennylane, qiskit, noisyopt, nevergrad, pycma)}
