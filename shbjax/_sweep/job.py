"""The runs of a `sweep`, batch by batch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shbjax._base import host
from shbjax._base.costs import peak_bytes
from shbjax._base.platforms import platform_of, tracing_for
from shbjax._base.repeatable import checked_trace
from shbjax._base.staging import Trace
from shbjax._base.trees import PyTree, blank, flatten
from shbjax._base.xla import options_for_lanes
from shbjax._drivers import statuses
from shbjax._drivers.programs import Program
from shbjax._drivers.result import Result, Status
from shbjax._sweep.inputs import batch_size_for, read_devices

#: Runs that need the guard are repeated in batches of this share of the usual size.
_REPEATED_SHARE = 1 / 4


def _traced(
    fn: Callable[..., PyTree], keys: Any, axes: dict[str, np.ndarray], platform: str, repeats: bool
) -> Trace:
    with tracing_for(platform):
        return checked_trace(
            "The function",
            fn,
            lambda key, point: statuses.with_status(lambda: fn(key, **point), repeats),
            jax.ShapeDtypeStruct(keys.shape[1:], keys.dtype),
            {name: jax.typeof(np.zeros(v.shape[1:], v.dtype)) for name, v in axes.items()},
        )


def _over(mesh: Mesh, trace: Trace, one: Callable[..., PyTree]) -> Callable[..., list[jax.Array]]:
    def share(consts: Any, *inputs: Any) -> list[jax.Array]:
        if len(inputs[0]) == 1:
            outputs = one(consts, *jax.tree.map(lambda x: x[0], inputs))
            return [jnp.asarray(output)[None] for output in jax.tree.leaves(outputs)]
        return jax.tree.leaves(jax.vmap(functools.partial(one, consts))(*inputs))

    options = options_for_lanes(mesh.devices[0], trace.jaxpr)
    spec = PartitionSpec(*mesh.axis_names)
    # Unlike automatic sharding, shard_map lets each device end its loops on its own.
    specs: Any = {"in_specs": (PartitionSpec(), spec, spec), "out_specs": spec}
    return jax.jit(
        jax.shard_map(share, mesh=mesh, check_vma=False, **specs), compiler_options=options
    )


def _compiled(trace: Trace, mesh: Mesh) -> Program:
    program = Program(trace, functools.partial(_over, mesh, trace), "sweep", mesh)
    program.consts = [host.put(x, NamedSharding(mesh, PartitionSpec())) for x in trace.consts]
    return program


class SweepJob:
    """Holds a column for each leaf of the output, and a last one of statuses, with a row a run."""

    unit, defers_interrupt = "run", True
    remedy = (
        "The exception's `result` holds them, and `finished` says which they are. "
        "With checkpoint=, repeat the call to continue."
    )

    def __init__(
        self,
        fn: Callable[..., PyTree],
        keys: Any,
        axes: dict[str, np.ndarray],
        devices: Any,
        batch_size: int | None,
        saved: bool,
    ) -> None:
        self._keys, self.raw_keys, self.axes = keys, host.to_numpy(keys), axes
        self.shape = (*map(len, axes.values()), len(keys))
        self.total, self.done = math.prod(self.shape), 0
        self.file: Any = None
        chosen = read_devices(devices, self.total)
        self._mesh = mesh = Mesh(np.array(chosen), ("runs",))
        self.shared = not NamedSharding(mesh, PartitionSpec()).is_fully_addressable
        traced = functools.partial(_traced, fn, keys, axes, platform_of(chosen[0]))
        self.trace = trace = traced(True)
        if trace.calls_out:  # side effects must not be repeated
            self.trace = trace = traced(False)
        self._program = program = _compiled(trace, mesh)
        self._guarded = functools.cache(lambda: _compiled(traced(False), mesh))
        if "bytes" not in program.notes:
            program.notes["bytes"] = max(peak_bytes(trace.jaxpr, len(trace.consts)), 1)
        split = saved or any(each.has_results for each in trace.contents.callbacks)
        self.size = batch_size_for(batch_size, self.total, chosen, program.notes["bytes"], split)
        likes = jax.tree.leaves(trace.output)
        raw = [jax.eval_shape(jax.random.key_data, x) if host.is_key(x) else x for x in likes]
        self.columns = [np.empty((self.total, *x.shape), x.dtype) for x in raw]

    @property
    def finished(self) -> bool:
        return self.done == self.total

    @property
    def statuses(self) -> np.ndarray:
        return self.columns[-1]

    def finished_runs(self) -> np.ndarray:
        return (np.arange(self.total) < self.done).reshape(self.shape)

    def compute(self, runs: np.ndarray) -> list[np.ndarray]:
        """The columns of up to a batch of runs.

        They go without the guard, and those that turn out to need it are repeated with it. So a
        run's result does not depend on the others in its batch.
        """
        columns = self._batch(self._program, runs, self.size)
        if len(again := np.flatnonzero(columns[-1] == statuses.REPEAT)):
            columns, devices = [column.copy() for column in columns], self._mesh.size
            size = devices * math.ceil(self.size * _REPEATED_SHARE / devices)
            for part in np.split(again, range(size, len(again), size)):
                found = self._batch(self._guarded(), runs[part], size)
                for column, rows in zip(columns, found, strict=True):
                    column[part] = rows
        return columns

    def _batch(self, program: Program, runs: np.ndarray, size: int) -> list[np.ndarray]:
        # A short batch repeats its last run, so that every batch has the same shape.
        *places, seeds = np.unravel_index(np.pad(runs, (0, size - len(runs)), "edge"), self.shape)
        sharding = NamedSharding(self._mesh, PartitionSpec("runs"))
        point = {name: v[place] for (name, v), place in zip(self.axes.items(), places, strict=True)}
        keys, point = jax.tree.map(lambda x: host.put(x, sharding), (self.raw_keys[seeds], point))
        # The rows of a run that stopped are NaN by design, and `jit` must be on for shard_map.
        with jax.debug_nans(False), jax.disable_jit(False):
            outputs = program(host.from_numpy(keys, self._keys), point)
        return [host.to_numpy(output)[: len(runs)] for output in outputs]

    def store(self, columns: Sequence[np.ndarray]) -> None:
        end = self.done + len(columns[-1])
        for column, rows in zip(self.columns, columns, strict=True):
            column[self.done : end] = rows
        self.done = end

    def advance(self) -> None:
        self.store(self.compute(np.arange(self.done, min(self.done + self.size, self.total))))

    def save(self) -> None:
        self.file.save()

    def result(self) -> PyTree:
        likes, structure = flatten(self.trace.output[0])
        for column in self.columns:
            column[self.done :] = blank(column.dtype)
        result = structure.unflatten(
            host.from_numpy(column.reshape(self.shape + column.shape[1:]), like)
            for column, like in zip(self.columns, likes, strict=False)
        )

        def marked(node: Any) -> Any:  # or a run that never started would read as healthy
            if self.finished or not isinstance(node, Result) or node.diverged_at is None:
                return node
            failed_at: Any = np.where(node.status == Status.NOT_RUN, 0, node.diverged_at)
            return node._replace(diverged_at=failed_at)

        return jax.tree.map(marked, result, is_leaf=lambda node: isinstance(node, Result))
