"""One step of `run`, with its guard."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base import xla
from shbjax._base.tracing import lane_count, manual_axes
from shbjax._base.trees import PyTree, flatten, is_narrow, select
from shbjax._drivers.result import Result, Status
from shbjax._estimators import resolution
from shbjax._estimators.protocol import Estimate
from shbjax._run import history, monitor, verdict
from shbjax._run.model import Inputs
from shbjax._run.plan import MAX_COUNT, Plan
from shbjax._run.propose import propose
from shbjax._transforms.rounding import apply_updates

#: How many non-finite steps in a row are skipped. One more ends the run.
MAX_SKIPS = 10


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Kind:
    lanes: bool
    is_random: bool
    calls_back: bool
    block_axis: str | None
    data_axis: str | None
    twins: tuple[int | None, ...]


class Attempt(NamedTuple):
    """All that the user's code gives in a step. None of it has been applied."""

    kind: _Kind
    found: Estimate
    value: jax.Array | None
    updates: PyTree
    opt_state: PyTree
    carried: list[PyTree]  # the estimator's state and the model's
    radius: Any  # of the next step
    stop: Any
    recording: Any  # the evaluations that the row cost

    @property
    def checks_gradient(self) -> bool:
        """Whether a bad batch could show in the gradient alone."""
        return self.kind.is_random and self.found.steepest is None

    def is_usable(self, state: Result) -> jax.Array:
        """Whether the values are finite, and the states have stayed so."""
        usable = jnp.isfinite(self.found.value) & (self.found.evidence != resolution.NOT_A_NUMBER)
        usable &= self.value is None or jnp.isfinite(self.value)
        axes = [axis for axis in (self.kind.block_axis, self.kind.data_axis) if axis]
        return usable & _is_sound(self.carried, [state.estimator_state, state.model_state], axes)

    def next_opt_state(self, state: Result) -> PyTree:
        return jax.tree.map(_like, self.opt_state, state.opt_state)


def attempt_step(
    plan: Plan, lanes: bool, state: Result, inputs: Inputs, step: jax.Array
) -> tuple[Attempt, dict[str, Any], history.Facts]:
    """The step, its row and its facts. Only with `lanes` may it be taken once the run has ended."""
    proposal = propose(plan, state, inputs, step, reuse=not lanes)
    radius = plan.radius(state.params, proposal.opt_state, proposal.estimator_state, step + 1)
    stop = None
    if plan.stop is not None:
        params = apply_updates(state.params, proposal.updates, key=state.key, step=step)
        stop = plan.stop(plan.model.split.whole(params, inputs.frozen), proposal.opt_state)
    row, recording, facts = history.row_of(plan, state, inputs, proposal, step)
    axes = plan.oracle.block_axis, plan.oracle.data_axis
    kind = _Kind(lanes, proposal.is_random, proposal.calls_back, *axes, proposal.twins)
    carried = [
        _carried("The estimator's state", proposal.estimator_state, state.estimator_state),
        _carried("model_state", proposal.model_state, state.model_state),
    ]
    given = proposal.found, proposal.value, proposal.updates, proposal.opt_state, carried
    return Attempt(kind, *given, radius, stop, recording), row, facts


def moved(state: Result, updates: PyTree, step: Any) -> tuple[PyTree, PyTree]:
    """The next parameters, and the updates as they were added."""
    updates = jax.tree.map(lambda x: xla.stored(x) if is_narrow(x) else x, updates)
    return apply_updates(state.params, updates, key=state.key, step=step), updates


def blind_steps(so_far: jax.Array, has_seen: Any, evidence: Any) -> jax.Array:
    """The count of steps with blind probes, which is -1 once any has seen a slope."""
    return jnp.where((so_far < 0) | has_seen, -1, so_far - evidence)


def _carried(name: str, new: Any, old: Any) -> Any:
    """The next state in the dtypes of the first, which must be able to hold it."""

    def cast(path: Any, leaf: Any, like: jax.Array) -> jax.Array:
        if (dtype := jax.typeof(leaf).dtype) == like.dtype:
            return leaf
        inexact = jnp.issubdtype(dtype, jnp.inexact)
        if inexact and (is_narrow(like) or not jnp.issubdtype(like.dtype, jnp.inexact)):
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} starts as {like.dtype}, but a step makes it "
                f"{dtype}. Start it as {dtype}."
            )
        return jnp.asarray(leaf).astype(like.dtype)

    return jax.tree.map_with_path(cast, new, old)


def _is_sound(new: Any, old: Any, axes: list[str]) -> Any:
    """Whether a state has gained no NaN or infinity, on any device."""
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    floats = [(a, b) for a, b in pairs if jnp.issubdtype(b.dtype, jnp.inexact)]
    if not floats:
        return np.True_
    faults = xla.merged_by_shape(
        (jnp.isfinite(b) & ~jnp.isfinite(a) for a, b in floats), jnp.maximum
    )
    fault = jnp.any(jnp.stack([jnp.any(part) for part in faults])).astype(jnp.int32)
    return (jax.lax.pmax(fault, tuple(axes)) if axes else fault) == 0


def _like(new: Any, old: jax.Array) -> jax.Array:
    """Some optax states change their float type in the first step, which a loop forbids."""
    floats = all(jnp.issubdtype(jnp.result_type(x), jnp.floating) for x in (new, old))
    return jnp.asarray(new, old.dtype) if floats else new


# It calls none of the user's code, so JAX may remember it, and a new call of `run` traces little.
@jax.jit
def guarded(attempt: Attempt, state: Result, step: Any) -> Result:
    """Advances a healthy run if the step is sound, and leaves the parameters of any other."""
    kind, found, _, updates, _, carried, radius, stop, recording = attempt
    opt_state, seen = attempt.next_opt_state(state), state.monitor
    alive = state.status == Status.HEALTHY if kind.lanes else np.True_

    def stored(flags: Any) -> Any:
        return xla.stored(flags) if kind.lanes else flags

    def anywhere(fault: jax.Array) -> jax.Array:
        return fault if kind.block_axis is None else jax.lax.pmax(fault, kind.block_axis)

    # A bad batch is known before the update, so that taking that back needs no second state.
    usable = attempt.is_usable(state)
    bad_gradient: Any = np.False_
    if attempt.checks_gradient:
        bad_gradient = anywhere(resolution.fault(found.grad)) != resolution.NONE
        # One that lasts is handed on in the end, since the optimizer may be made to mend it.
        usable &= ~bad_gradient | (seen.streak == MAX_SKIPS) | (seen.mends > 0)
    alive, usable = stored((alive, usable))
    if (skips := kind.is_random or stop is not None) or kind.lanes:
        # A lone run takes no step after its end, so there XLA drops this choice.
        lone = not manual_axes() and lane_count(alive) == 1
        opt_state = select(alive & usable if skips else alive | lone, opt_state, state.opt_state)
        # XLA would otherwise compute a velocity anew for the guard and for the parameters.
        (moves, structure), kept = flatten(updates), jax.tree.leaves(opt_state)
        pairs = zip(moves, kind.twins, strict=True)
        updates = structure.unflatten(x if i is None else kept[i] for x, i in pairs)
    params, updates = moved(state, updates, step)

    # An estimate has one slope for all coordinates, which is cheaper to read.
    slopes = found.grad
    if found.steepest is not None:
        slopes = jax.tree.map(lambda _: found.steepest, updates)
    marks = monitor.pulls(seen, slopes, updates, found.value, radius)
    fault = anywhere(resolution.fault(xla.separate_sum(state.params, updates), radius, marks))
    status = jnp.where(usable, verdict.status_of(fault), np.int32(Status.NON_FINITE))
    if kind.calls_back:  # the NaN may stand for an exception, after which the run is to go on
        opt_state = select(status == Status.NON_FINITE, state.opt_state, opt_state)
    taken = accepted = stored(alive & (status == Status.HEALTHY))
    spent = jnp.minimum(found.evaluations + recording, MAX_COUNT - state.num_evaluations)
    spent = jnp.where(alive, spent, 0).astype(jnp.int32)

    if kind.is_random:
        skipped = alive & ~usable & (seen.streak < MAX_SKIPS)
        streak = seen.streak + skipped.astype(jnp.int32), seen.streak_evaluations + spent
        streak = select(alive & (status != Status.NON_FINITE), (np.int32(0),) * 2, streak)
        mends = seen.mends | (accepted & bad_gradient).astype(jnp.int32)
        seen = seen._replace(streak=streak[0], streak_evaluations=streak[1], mends=mends)
        status, taken = jnp.where(skipped, np.int32(Status.HEALTHY), status), accepted | skipped
        state = state._replace(num_skipped=state.num_skipped + skipped.astype(jnp.int32))
    if stop is not None:
        status = jnp.where(accepted & stop, np.int32(Status.STOPPED), status)
    counted = alive & usable
    carried = select(accepted, carried, [state.estimator_state, state.model_state])
    seen = seen._replace(
        pull=jnp.where(accepted, jnp.maximum(seen.pull, fault), seen.pull),
        values=monitor.with_value(seen.values, found.value, step, counted),
    )
    if radius is not None:
        seen = seen._replace(
            radius=jnp.where(counted, radius, seen.radius).astype(seen.radius.dtype)
        )
    blind = blind_steps(state.blind_steps, found.evidence > 0, found.evidence)
    return state._replace(
        params=select(accepted, params, state.params),
        opt_state=opt_state,
        estimator_state=carried[0],
        model_state=carried[1],
        step=state.step + taken.astype(jnp.int32),
        num_evaluations=state.num_evaluations + spent,
        status=jnp.where(alive, status, state.status),
        blind_steps=jnp.where(counted, blind, state.blind_steps),
        monitor=seen,
    )
