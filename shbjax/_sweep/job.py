"""The runs of a `sweep`, batch by batch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shbjax._base import host, jaxprs
from shbjax._base.repeatable import checked_trace
from shbjax._base.trees import PyTree, blank, flatten
from shbjax._drivers import statuses
from shbjax._drivers.programs import Program
from shbjax._drivers.result import Result, Status
from shbjax._sweep.inputs import batch_size_for, read_devices


def _over(mesh: Mesh, one: Callable[..., PyTree]) -> Callable[..., list[jax.Array]]:
    def share(consts: Any, *inputs: Any) -> list[jax.Array]:
        if len(inputs[0]) == 1:
            outputs = one(consts, *jax.tree.map(lambda x: x[0], inputs))
            return [jnp.asarray(output)[None] for output in jax.tree.leaves(outputs)]
        return jax.tree.leaves(jax.vmap(functools.partial(one, consts))(*inputs))

    spec = PartitionSpec(*mesh.axis_names)
    # Unlike automatic sharding, shard_map lets each device end its loops on its own.
    specs: Any = {"in_specs": (PartitionSpec(), spec, spec), "out_specs": spec}
    return jax.jit(jax.shard_map(share, mesh=mesh, check_vma=False, **specs))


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
        self.trace = trace = checked_trace(
            "The function",
            fn,
            lambda key, point: statuses.with_status(lambda: fn(key, **point)),
            jax.ShapeDtypeStruct(keys.shape[1:], keys.dtype),
            {name: jax.typeof(np.zeros(v.shape[1:], v.dtype)) for name, v in axes.items()},
        )
        chosen = read_devices(devices, self.total)
        mesh = Mesh(np.array(chosen), ("runs",))
        self._sharding = NamedSharding(mesh, PartitionSpec("runs"))
        self.shared = not self._sharding.is_fully_addressable
        self._program = program = Program(trace, functools.partial(_over, mesh), "sweep", mesh)
        program.consts = [host.put(x, NamedSharding(mesh, PartitionSpec())) for x in trace.consts]
        if "bytes" not in program.notes:
            program.notes["bytes"] = max(jaxprs.peak_bytes(trace.jaxpr, len(trace.consts)), 1)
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
        """The columns of up to a batch of runs."""
        # A short batch repeats its last run, so that every batch has the same shape.
        *places, seeds = np.unravel_index(
            np.pad(runs, (0, self.size - len(runs)), "edge"), self.shape
        )
        point = {name: v[place] for (name, v), place in zip(self.axes.items(), places, strict=True)}
        keys, point = jax.tree.map(
            lambda x: host.put(x, self._sharding), (self.raw_keys[seeds], point)
        )
        # The rows of a run that stopped are NaN by design, and `jit` must be on for shard_map.
        with jax.debug_nans(False), jax.disable_jit(False):
            outputs = self._program(host.from_numpy(keys, self._keys), point)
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
