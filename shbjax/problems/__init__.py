"""The test problems of both papers."""

from shbjax.problems._block_hilbert import BlockHilbert
from shbjax.problems._heavy_ball import (
    hilbert_logsumexp,
    hilbert_sine,
    matrix_factorization,
    pl_nonconvex,
)
from shbjax.problems._problem import Problem
from shbjax.problems._regression import (
    least_squares,
    logistic_regression,
    phase_retrieval,
    softmax_regression,
    true_parameters,
)

__all__ = [
    "BlockHilbert",
    "Problem",
    "hilbert_logsumexp",
    "hilbert_sine",
    "least_squares",
    "logistic_regression",
    "matrix_factorization",
    "phase_retrieval",
    "pl_nonconvex",
    "softmax_regression",
    "true_parameters",
]
