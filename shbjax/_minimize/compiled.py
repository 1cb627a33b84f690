"""The whole search in one compiled loop, for objectives that JAX can trace."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base.host import as_it_is_now
from shbjax._base.repeatable import checked_trace
from shbjax._base.tracing import is_traced, plain_arithmetic
from shbjax._drivers.programs import jitted
from shbjax._estimators import objective
from shbjax._minimize import outcome, search
from shbjax._minimize.job import Job, Schedule, noise_keys
from shbjax._minimize.space import Layout
from shbjax._minimize.state import Search

# Each call traces the objective anew. JAX remembers these, which take far longer.
_begin, _absorb = jax.jit(search.begin, static_argnums=(5, 6)), jax.jit(search.absorb)


def _search(
    fun: Callable[..., Any],
    batched: bool,
    noise_key: str | None,
    layout: Layout,
    schedule: Schedule,
    inputs: tuple[Any, ...],
    args: tuple[Any, ...],
) -> dict[str, Any]:
    x0, limits, data, epsilon, given = inputs
    layout = layout._replace(dtypes=tuple(map(jax.dtypes.canonicalize_dtype, layout.dtypes)))
    x0, epsilon = jnp.asarray(x0, float), max(layout.epsilon, float(jnp.finfo(float).eps))
    setup, state = _begin(x0, jnp.asarray(limits), data, epsilon, given, *schedule[1:])

    def evaluate(rows: jax.Array, turn: Any, lines: int | None) -> jax.Array:
        extra = {}
        if noise_key is not None:
            extra["key"] = noise_keys(data, turn, len(rows), lines, noise_key == "shared")
        points = layout.unflatten(rows)
        with jax.default_matmul_precision("highest"):
            if not batched:
                one = functools.partial(objective.call, fun, False)
                return jax.vmap(lambda x, extra: one(x, *args, **extra)[0])(points, extra)
            values = jnp.asarray(fun(points, *args, **extra))
        if values.shape != (len(rows),):
            raise ValueError(
                f"A batched objective must return {len(rows)} values, not {values.shape}."
            )
        return values

    def one_round(turn: jax.Array, carry: tuple[Search, Any]) -> tuple[Search, Any]:
        values = evaluate(search.propose(setup, carry[0]), turn, schedule.lines)
        return _absorb(setup, carry[0], values), carry[1] + jnp.sum(~jnp.isfinite(values))

    state, skipped = jax.lax.fori_loop(0, schedule.rounds, one_round, (state, jnp.zeros((), int)))
    average, best = search.place(setup, jnp.stack([state.average, state.best]))
    repeated = jnp.tile(average, (schedule.final_size, 1))
    finals = evaluate(repeated, schedule.rounds, None).astype(x0.dtype)
    candidates = average, best, jnp.clip(x0, limits[0], limits[1])
    gauge = state.gauge
    fields = outcome.judge(
        jnp, state.dials, gauge.noise, gauge.second_diff, candidates, finals, schedule.lines
    )
    return fields | {
        "x": layout.unflatten(fields["x"]),
        "nfev": jnp.asarray(schedule.budget),
        "num_skipped": skipped + jnp.sum(~jnp.isfinite(finals)),
    }


def minimize_compiled(
    fun: Callable[..., Any], job: Job, args: tuple[Any, ...], batched: bool, noise_key: str | None
) -> outcome.MinimizeResult:
    whole = functools.partial(_search, fun, batched, noise_key, job.layout, job.schedule)
    if is_traced():
        with plain_arithmetic():
            return outcome.MinimizeResult(whole(job.inputs, args))
    wide = jax.config.jax_enable_x64 or np.dtype(float) in job.layout.dtypes
    with jax.enable_x64(wide), plain_arithmetic():
        args = jax.tree.map(as_it_is_now, args)
        trace = checked_trace("The objective", fun, whole, job.inputs, args)
        fields = jax.device_get(jitted(trace)(job.inputs, args))
    x = fields.pop("x")
    result = outcome.MinimizeResult(jax.tree.map(lambda x: np.asarray(x).item(), fields), x=x)
    result["message"] = result.message
    return result
