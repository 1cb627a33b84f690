"""Which devices hold a run's state, and whose buffers it is in."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shbjax._base import host
from shbjax._base.trees import PyTree


def _whole(sharding: Any) -> Any:
    return NamedSharding(sharding.mesh, PartitionSpec()) if hasattr(sharding, "mesh") else sharding


def shardings(state: PyTree, args: PyTree) -> Any:
    """Where each leaf stays for the whole run, or None if the user placed nothing."""
    given = [leaf.sharding for leaf in jax.tree.leaves((state, args)) if leaf.committed]
    if not given:
        return None
    rest = _whole(max(given, key=lambda sharding: sharding.num_devices))
    return jax.tree.map(
        lambda x: x.sharding if x.committed and x.sharding.device_set == rest.device_set else rest,
        state,
    )


def automatic(sharding: Any) -> Any:
    """The same layout on Auto axes. Explicit ones would make every device draw for all."""
    mesh = getattr(sharding, "mesh", None)
    if mesh is None or not jax.sharding.get_abstract_mesh().empty:  # jax.set_mesh has the last word
        return sharding
    return NamedSharding(Mesh(mesh.devices, mesh.axis_names), sharding.spec)


def check_traceable(params: PyTree) -> None:
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(params))
    if jax.sharding.get_abstract_mesh().empty and any(mesh.explicit_axes for mesh in meshes):
        raise ValueError(
            "Under jit, run cannot take params on the explicit axes of jax.make_mesh. "
            "Make the mesh with jax.sharding.Mesh, or call run directly."
        )


def on_automatic_axes(leaf: jax.Array) -> jax.Array:
    where = automatic(leaf.sharding)
    return leaf if where == leaf.sharding else host.put(leaf, where)


def placed(state: PyTree, where: Any) -> PyTree:
    return state if where is None else jax.tree.map(host.put, state, where)


def copied(tree: PyTree) -> PyTree:
    """The tree in distinct buffers, which a loop may overwrite."""
    if host.spans_hosts(tree):
        return jax.tree.map(lambda leaf: leaf.copy(), tree)
    return jax.device_put(tree, may_alias=False)


def abstract(leaf: jax.Array) -> jax.ShapeDtypeStruct:
    """Stands for an array in a trace, and outlives its donation."""
    kind = jax.typeof(leaf)
    explicit = None if kind.sharding.mesh.empty else kind.sharding
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=explicit, weak_type=kind.weak_type)


def home(state: PyTree) -> Any:
    """Where an array is whole on each of the state's devices, or None for the default device."""
    given = [leaf.sharding for leaf in jax.tree.leaves(state) if leaf.committed]
    return _whole(given[0]) if given else None


def beside(arrays: Sequence[Any], where: Any) -> list[Any]:
    """Closed-over arrays on the devices of `home`. Those already there keep their sharding."""

    def moved(array: Any) -> Any:
        if not getattr(array, "committed", False):
            return jax.device_put(array) if where is None else host.put(array, where)
        if where is None:
            return host.from_numpy(jax.device_put(host.to_numpy(array)), array)
        return array if array.sharding.device_set == where.device_set else host.put(array, where)

    return [moved(x) if isinstance(x, np.ndarray | jax.Array) else x for x in arrays]
