"""From the state in which a loop ended to the run's status. docs/verdicts.md states the rules."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._drivers.result import Result, Status
from shbjax._estimators import resolution
from shbjax._run import monitor
from shbjax._run.growth import growth

#: Fewer blind or motionless steps than this can be chance, or the start of a warm-up.
LEAST_STEPS = 5
#: Skips at the very end fail a run if, at its earlier rate of skips, they are this unlikely.
_CHANCE = 0.01
#: Parameters that outgrew the radius from under this share of its reach did so in one jump.
_JUMP = 0.25


def status_of(fault: jax.Array) -> jax.Array:
    """The status of a run whose next parameters have this `resolution.fault`."""
    failure = jnp.where(fault == resolution.UNRESOLVED, Status.RADIUS_LOST, Status.NON_FINITE)
    return jnp.where(fault < resolution.UNRESOLVED, Status.HEALTHY, failure).astype(jnp.int32)


def before_streak(state: Result) -> Result:
    """The state before the steps that were skipped last, which changed nothing else."""
    seen = state.monitor
    return state._replace(
        step=state.step - seen.streak,
        num_skipped=state.num_skipped - seen.streak,
        monitor=seen._replace(streak=0 * seen.streak),
    )


def reopened(state: Result) -> Result:
    """Undoes `judged`. Only what ended the loop is final: more steps may change the rest."""
    return state._replace(status=state.monitor.ending)


def judged(xp: Any, state: Result, now: monitor.Survey, has_radius: bool) -> Result:
    """The state with its verdict. It reads no large array, so `xp` may be NumPy or jax.numpy."""
    ending, rewound, size = state.status, before_streak(state), now.size
    good, streak, seen = rewound.step, state.monitor.streak, state.monitor
    values = growth(xp, seen, good, size, rewound.num_skipped)
    pull = xp.where(now.hash != seen.start_hash, np.int32(monitor.IDLE), seen.pull)
    rate = (rewound.num_skipped + 1).astype(float) / (good + 1).astype(float)
    unlucky = rate ** xp.maximum(streak - 1, 0).astype(float) < _CHANCE
    lasting = (streak > 0) & (unlucky | (good == rewound.num_skipped))
    lost, thrown = ending == Status.RADIUS_LOST, np.False_
    if has_radius:
        jumped = size < _JUMP * resolution.reach(state.params, seen.radius)
        thrown = lost & (jumped | (values.has_risen & (size > 2 * seen.start_size)))

    rules = [  # the first that holds decides
        (xp.isnan(seen.radius).any() & (ending == Status.NON_FINITE), Status.RADIUS_LOST, good),
        (ending == Status.NON_FINITE, Status.NON_FINITE, good),
        (values.unbounded, Status.UNBOUNDED, good),
        (thrown, Status.DIVERGED, good),
        (lost, Status.RADIUS_LOST, good),
        (lasting, Status.NON_FINITE, good),
        (values.blown_up_at >= 0, Status.DIVERGED, values.blown_up_at),
        ((ending == Status.HEALTHY) & (state.blind_steps >= LEAST_STEPS), Status.PROBES_EQUAL, 0),
        ((pull == monitor.PULLED) & (good >= LEAST_STEPS), Status.STALLED, 0),
    ]
    status, failed_at = ending, xp.int32(-1)
    for holds, verdict, step in reversed(rules):
        status = xp.where(holds, np.int32(verdict), status)
        failed_at = xp.where(holds, step, failed_at).astype(np.int32)
    over = ending == Status.NON_FINITE
    seen = seen._replace(ending=ending, pull=pull, streak=xp.where(over, 0, streak))
    return state._replace(
        status=status,
        diverged_at=failed_at,
        step=xp.where(over, good, state.step),
        num_skipped=xp.where(over, rewound.num_skipped, state.num_skipped),
        monitor=seen._replace(blew_up=(values.blown_up_at >= 0) | values.unbounded),
    )
