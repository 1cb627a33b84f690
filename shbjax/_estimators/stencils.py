"""Finite-difference stencils for a directional derivative."""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

from shbjax._base.checks import check_choice, check_count


class Stencil(NamedTuple):
    """The slope is `sum(w * (f(x + o * c) - f(x))) / c` over offsets o and weights w.

    A central stencil's weights sum to zero, so it needs no `f(x)`.
    """

    offsets: tuple[int, ...]
    weights: tuple[float, ...]
    uses_centre: bool
    order: int


@functools.lru_cache(maxsize=None, typed=True)
def make_stencil(kind: str, order: int | None) -> Stencil:
    """The stencil whose bias is O(c**order), by differentiating the Lagrange interpolant."""
    check_choice("stencil", kind, ("central", "forward"))
    forward = kind == "forward"
    if order is None:
        order = 1 if forward else 2
    check_count("order", order)
    if forward:
        nodes = list(range(order + 1))
    elif order % 2:
        raise ValueError(
            f"A central stencil's order is even, but order is {order}. "
            f"Use order={order + 1}, or stencil='forward'."
        )
    else:
        nodes = [sign * odd for odd in range(1, order, 2) for sign in (1, -1)]

    def slope_of_basis(node: int) -> float:
        others = [other for other in nodes if other != node]
        numerator = sum(math.prod(-o for o in others if o != skipped) for skipped in others)
        return float(Fraction(numerator, math.prod(node - other for other in others)))

    offsets = tuple(node for node in nodes if node)
    return Stencil(offsets, tuple(map(slope_of_basis, offsets)), forward, order)
