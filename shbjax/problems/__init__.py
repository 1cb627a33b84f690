"""The test problems of both papers."""

from shbjax.problems._block_hilbert import BlockHilbert
from shbjax.problems._heavy_ball import hilbert_logsumexp, hilbert_sine, matrix_factorization
from shbjax.problems._problem import Problem

__all__ = [
    "BlockHilbert",
    "Problem",
    "hilbert_logsumexp",
    "hilbert_sine",
    "matrix_factorization",
]
