"""Optimization with noisy gradients, or with function values alone, on JAX and optax."""

from shbjax import problems, schedules
from shbjax._drivers.checkpoint import CheckpointError
from shbjax._drivers.host import Interrupted
from shbjax._drivers.result import Result, Status
from shbjax._drivers.run import run
from shbjax._estimators.blocks import (
    Bernoulli,
    ContiguousBlock,
    MultiCoordinate,
    RandomLeaves,
    SingleCoordinate,
)
from shbjax._estimators.finite_difference import FiniteDifference
from shbjax._estimators.objective import microbatched
from shbjax._estimators.spsa import SPSA
from shbjax._estimators.value_and_grad import value_and_grad
from shbjax._transforms.estimate_gradient import estimate_gradient
from shbjax._transforms.heavy_ball import heavy_ball
from shbjax._transforms.randomized import block_update, gradient_noise
from shbjax._transforms.rounding import apply_updates

__all__ = [
    "SPSA",
    "Bernoulli",
    "CheckpointError",
    "ContiguousBlock",
    "FiniteDifference",
    "Interrupted",
    "MultiCoordinate",
    "RandomLeaves",
    "Result",
    "SingleCoordinate",
    "Status",
    "apply_updates",
    "block_update",
    "estimate_gradient",
    "gradient_noise",
    "heavy_ball",
    "microbatched",
    "problems",
    "run",
    "schedules",
    "value_and_grad",
]
