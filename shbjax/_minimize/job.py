"""A checked request to minimize, which the Python loop and the compiled one share."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base import keys
from shbjax._base.checks import check_count
from shbjax._base.trees import PyTree
from shbjax._minimize import space
from shbjax._minimize.calibrate import Gains
from shbjax._minimize.gauge import EXTRA_POINTS, offsets
from shbjax._minimize.search import lines_for

_FINAL_POINTS, _LEAST_ROUNDS, _MOST_ROUNDS = 4, 4, 2**24


class Schedule(NamedTuple):
    """How the budget is spent: on rounds, and what is left on the value of the answer."""

    budget: int
    lines: int
    bounded: bool

    @property
    def round_size(self) -> int:
        return 2 * self.lines + EXTRA_POINTS

    @property
    def rounds(self) -> int:
        return (self.budget - min(max(self.budget // 150, _FINAL_POINTS), 100)) // self.round_size

    @property
    def final_size(self) -> int:
        return self.budget - self.rounds * self.round_size


class Job(NamedTuple):
    layout: space.Layout
    schedule: Schedule
    inputs: tuple[Any, ...]  # the array arguments of search.begin


def make_job(x0: PyTree, budget: Any, key: Any, bounds: Any, scales: Any, gains: Any) -> Job:
    if isinstance(budget, float) and budget.is_integer():  # as in budget=1e4
        budget = int(budget)
    check_count("budget", budget)
    flat, layout = space.to_vector(x0)
    limits = space.read_limits(bounds, scales, layout)
    schedule = Schedule(
        int(budget), lines_for(layout.size, budget), bool(np.isfinite(limits[:2]).any())
    )
    if schedule.rounds < _LEAST_ROUNDS:
        least = _LEAST_ROUNDS * schedule.round_size + _FINAL_POINTS
        raise ValueError(
            f"A budget of {budget} is too small to calibrate the radius and take a step. "
            f"For this x0 it must be at least {least}, and a few hundred is where it gets useful."
        )
    if schedule.rounds > _MOST_ROUNDS:
        raise ValueError(
            f"The budget is limited to {_MOST_ROUNDS * schedule.round_size} for this x0. "
            "Use a smaller one, and start again from the result."
        )
    given = np.full(3, np.nan)
    if gains is not None:
        if not (isinstance(gains, Gains) and all(0 < x < np.inf for x in gains[:4:3])):
            raise ValueError("gains must be the gains of a finished result, or those of calibrate.")
        second_diff = gains.curvature * gains.radius**2 / 2
        given = np.array([gains.radius * math.sqrt(layout.size), second_diff, gains.noise], float)
    return Job(layout, schedule, (flat, limits, keys.key_data(key), layout.epsilon, given))


@jax.jit(static_argnums=(2, 3, 4))
def noise_keys(
    data: jax.Array, turn: Any, count: int, lines: int | None, shared: bool
) -> jax.Array:
    """A key for each point. When shared, the two sides of a direction have the same one.

    `lines` is None for the final points. Centres always differ, since they measure the noise.
    """
    numbers = np.arange(count)
    if shared and lines is not None:
        numbers[2:] = 2 + offsets(lines)[0][2:]
    source = keys.stream(data, keys.Tag.OBJECTIVE_NOISE, turn)
    return jax.vmap(lambda n: source._replace(number=n).key())(jnp.asarray(numbers))
