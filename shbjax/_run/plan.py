"""The settings of a run."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import optax

from shbjax._base.trees import PyTree
from shbjax._estimators.value_and_grad import Oracle
from shbjax._transforms.estimate_gradient import EstimateGradientState, find_link

Reader = Callable[[PyTree, PyTree], Any]
MAX_COUNT = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything about a run that is compiled in. See `run` for the fields."""

    oracle: Oracle
    optimizer: optax.GradientTransformation
    sample: Callable[[jax.Array], Any] | None
    record: tuple[tuple[str, Reader | None], ...]
    record_every: int
    stop: Reader | None

    @property
    def update(self) -> Callable[..., Any]:
        """With the extra arguments that it takes. Its type does not tell: see `MultiSteps`."""
        parameters = inspect.signature(self.optimizer.update).parameters
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return self.optimizer.update
        named = list(parameters)[3:]
        return lambda *args, **extra: self.optimizer.update(
            *args, **{name: value for name, value in extra.items() if name in named}
        )

    def link(self, opt_state: PyTree) -> EstimateGradientState | None:
        link = find_link(opt_state)
        if link is not None and (self.oracle.estimator or self.oracle.noise_key):
            raise ValueError(
                "The optimizer starts with estimate_gradient, so run takes no estimator or "
                "noise_key. Give them to one of the two."
            )
        return link

    def is_estimated(self, opt_state: PyTree) -> bool:
        return self.oracle.estimator is not None or self.link(opt_state) is not None

    def radius(self, opt_state: PyTree, step: Any) -> Any:
        link = self.link(opt_state)
        return self.oracle.radius(step) if link is None else link.probe_radius
