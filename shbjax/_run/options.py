"""Reading and checking the arguments of `run`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base.checks import check_count, representable
from shbjax._base.host import as_it_is_now
from shbjax._base.tracing import concrete, is_traced
from shbjax._base.trees import PyTree
from shbjax._data.batches import Batches
from shbjax._data.feed import check_iterable
from shbjax._drivers.result import Result
from shbjax._run.budget import Length
from shbjax._run.plan import MAX_COUNT, Reader

Record = str | Sequence[str] | Mapping[str, Reader | None]


def on_device(name: str, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(as_it_is_now(representable(name, x))), tree)


def is_fed(data: Any, sample: Any) -> bool:
    """Whether the batches come from Python."""
    if data is not None and sample is not None:
        raise ValueError("data and sample both give the batch. Pass one of them.")
    if data is None or isinstance(data, Batches):
        return False
    check_iterable(data)
    if is_traced():
        raise ValueError(
            "A Python iterable cannot feed a run under jit, vmap, pmap or sweep. Pass "
            "data=shbjax.batches(arrays, batch_size), or call run directly."
        )
    return True


def first_step(result: Result) -> Any:
    if np.ndim(result.step):
        raise ValueError("This Result holds a batch of runs. Continue it under jax.vmap.")
    known = concrete(result.step)
    return result.step if known is None else int(known)


def length(num_steps: Any, budget: Any, is_fed: bool, record_final: bool, start: Any) -> Length:
    given = (num_steps is not None) + (budget is not None)
    if given == 2 or not (given or is_fed):
        raise TypeError("run needs one of num_steps and budget, to know when to end.")
    if budget is not None:
        check_count("budget", budget, least=int(record_final))
        if budget > MAX_COUNT:
            raise ValueError(f"budget is limited to {MAX_COUNT}. Continue the result for more.")
        return Length(None, int(budget) - record_final)
    if num_steps is not None:
        check_count("num_steps", num_steps, least=0)
        if (start if isinstance(start, int) else 0) + num_steps > MAX_COUNT:
            raise ValueError(f"A run is limited to {MAX_COUNT} steps. Start anew from its params.")
    return Length(num_steps, None)


def period(name: str, steps: Any) -> int:
    check_count(name, steps)
    return min(steps, MAX_COUNT)


def validation_period(validate: Any, every: Any, record_every: int) -> int:
    if validate is None and every is None:
        return 1
    if not callable(validate) or every is None:
        raise TypeError("Pass a function as validate, together with validate_every in steps.")
    if period("validate_every", every) % record_every:
        raise ValueError(f"validate_every must be a multiple of record_every ({record_every}).")
    return min(every, MAX_COUNT)


def readers(record: Record) -> tuple[tuple[str, Reader | None], ...]:
    if not isinstance(record, Mapping):
        record = dict.fromkeys([record] if isinstance(record, str) else record)
    for name, reader in record.items():
        if not isinstance(name, str) or not (reader is None or callable(reader)):
            raise TypeError(
                "record takes names, or a dict from names to functions of (params, opt_state)."
            )
        if name in ("step", "final") or (reader and name in ("value", "probe_mean")):
            raise ValueError(f"run itself records {name!r}. Choose another name.")
    return tuple(record.items())
