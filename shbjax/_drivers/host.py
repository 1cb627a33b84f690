"""What long jobs need on the host: a progress bar, a safe Ctrl-C, and agreement among hosts."""

import contextlib
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from shbjax._base.trees import PyTree


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, raised once the work so far is safe. `result` holds it, where there is one."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Progress:
    """A progress bar. With `show=None`, it appears after a second, in a terminal or a notebook."""

    def __init__(self, total: int, unit: str, show: bool | None, done: int = 0) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        wanted = watched and jax.process_index() == 0 if show is None else show
        self._from = time.monotonic() + (0 if show else 1) if wanted else float("inf")
        self._options = {"total": total, "unit": unit, "leave": bool(show)}
        self._bar: Any = None
        self.reach(done)

    def reach(self, done: int) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif time.monotonic() >= self._from:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # without ipywidgets, tqdm warns and prints text
                from tqdm.auto import tqdm
            self._bar = tqdm(initial=done, mininterval=0.25, **self._options)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: Any) -> None:
        if self._bar is not None:
            self._bar.close()


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C into a flag, so that the caller stops at a consistent point."""
    pressed = threading.Event()
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield pressed
        return

    def note(*_: Any) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def spans_hosts(tree: PyTree) -> bool:
    return any(not getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(tree))


def to_numpy(leaf: Any) -> np.ndarray:
    """The whole array on this host. A typed key becomes its raw data."""
    if is_key(leaf):
        leaf = jax.random.key_data(leaf)
    if spans_hosts(leaf) and not leaf.is_fully_replicated:
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def from_numpy(array: Any, like: Any) -> Any:
    """Undoes what `to_numpy` does to a key."""
    return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array


def put(leaf: Any, sharding: Any) -> jax.Array:
    """Places an array of which every host has the same copy, or one that is already spread."""
    if spans_hosts(leaf) or sharding.is_fully_addressable:
        return jax.device_put(leaf, sharding)
    data = to_numpy(leaf)
    return from_numpy(jax.make_array_from_callback(data.shape, sharding, data.__getitem__), leaf)


def largest_among_hosts(values: list[int], shared: bool) -> list[int]:
    """Hosts that share a job must all make the same calls, though their clocks differ."""
    if not shared:
        return values
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(np.array(values, np.int32)).max(axis=0).tolist()
