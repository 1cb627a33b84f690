"""The state of `instability`, under the names by which users have stored and pickled it."""

from typing import NamedTuple

import jax


class SurgeState(NamedTuple):
    recent_energy: jax.Array
    usual_energy: jax.Array
    tolerance: jax.Array
    ceiling: jax.Array  # on the rate's multiplier
    ceiling_until: jax.Array
