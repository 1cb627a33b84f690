"""Reading the arguments of `sweep`: its keys, grid, devices and batch size."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shbjax._base import host
from shbjax._base.checks import check_count, representable
from shbjax._base.keys import key_words

#: Working memory for one device's batch. A CPU is fastest while that stays near its cache.
_CPU_BYTES, _ACCELERATOR_SHARE = 2**28, 0.25
#: Work is safe only between batches, so a sweep that saves or calls Python should have several.
_LEAST_BATCHES = 8


def read_keys(keys: Any) -> tuple[Any, np.ndarray | None]:
    """An array of keys, and the int seeds that they were made from, if any."""
    if isinstance(keys, list | tuple) and keys and isinstance(keys[0], jax.Array):
        keys = jnp.stack(keys)
    if host.is_key(keys):
        if keys.ndim == 1 and len(keys):
            return keys, None
    elif (array := np.asarray(keys)).size and array.dtype.kind in "iu":
        if array.ndim == 2 and array.dtype == np.uint32:
            return array, None
        # One legacy key has the shape of two seeds.
        if array.ndim == 1 and not (array.dtype == np.uint32 and len(array) == 2):
            words = np.stack([key_words(seed) for seed in array.tolist()])
            return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32"), array
    raise ValueError(
        "keys must hold one key for each seed. Pass jax.random.split(key, n), or range(n)."
    )


def grid_axes(grid: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
    axes = {}
    for name, values in (grid or {}).items():
        axes[name] = array = np.asarray(values)
        if array.ndim == 0 or len(array) == 0 or array.dtype.kind in "OUS":
            raise ValueError(
                f"grid[{name!r}] must be a non-empty sequence of numbers, but is {values!r}. "
                "Loop in Python over choices that are not numbers."
            )
    return axes


def check_fits(axes: dict[str, np.ndarray]) -> None:
    for name, values in axes.items():
        representable(f"grid[{name!r}]", values)
        if values.dtype.kind == "f":
            dtype = jax.dtypes.canonicalize_dtype(values.dtype)
            if (tiny := (values != 0) & (abs(values) < np.finfo(dtype).tiny)).any():
                raise ValueError(
                    f"grid[{name!r}] holds {values[tiny][0]}, which is 0 in {dtype}. Turn on "
                    "jax_enable_x64, or rescale."
                )


def read_devices(devices: Any, total: int) -> list[Any]:
    local = jax.local_devices()
    if isinstance(devices, int):
        if not 1 <= devices <= len(local):
            raise ValueError(
                f"devices={devices}, but this host has {len(local)}. To simulate more on a CPU, "
                "set JAX_NUM_CPU_DEVICES before JAX starts."
            )
        devices = local[:devices]
    chosen = list(local if devices is None else devices)
    if not chosen:
        raise ValueError("devices is empty. Leave it out to use all local devices.")
    return chosen[:total] if set(chosen) <= set(local) else chosen


def batch_size_for(
    asked: int | None, total: int, devices: list[Any], each: int, split: bool
) -> int:
    """A multiple of the device count that splits the runs evenly, with little padding."""
    count = len(devices)
    if asked is not None:
        check_count("batch_size", asked)
        most = asked // count
    else:
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        on_cpu = devices[0].platform == "cpu" or not limit
        most = int(_CPU_BYTES if on_cpu else _ACCELERATOR_SHARE * limit) // each
        if split:
            most = min(most, total // (count * _LEAST_BATCHES))
    batches = math.ceil(total / (count * max(most, 1)))
    return count * math.ceil(total / (count * batches))
