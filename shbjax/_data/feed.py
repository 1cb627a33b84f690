"""Batches from a Python iterable, stacked so that one call of a compiled loop takes many."""

import collections
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from shbjax._base.checks import numeric, representable
from shbjax._base.trees import PyTree, flatten
from shbjax._base.xla import aligned_zeros

#: A stack holds at most this many batches and, unless it is one batch, this many bytes.
_MOST_BATCHES, _MOST_BYTES = 256, 2**24
#: Fetching stops after this long, so that a slow loader holds up neither saving nor Ctrl-C.
_SECONDS = 0.25


class Window(NamedTuple):
    """The batches of the steps from `first` to `last`, stacked and padded."""

    arrays: PyTree
    first: Any
    last: Any

    def batch(self, key: Any, step: Any) -> PyTree:
        row = jax.lax.clamp(self.first, step, self.last) - self.first
        return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, row, 0, False), self.arrays)


class _Stack:
    """Consecutive batches of one structure, shape and dtype."""

    def __init__(self, structure: Any, leaves: list[np.ndarray], start: int) -> None:
        self.start, self.count = start, 0
        self.structure, self.types = structure, [(x.shape, x.dtype) for x in leaves]
        size = max(sum(x.nbytes for x in leaves), 1)
        self.room = int(np.clip(_MOST_BYTES // size, 1, _MOST_BATCHES))
        self.columns = [aligned_zeros((self.room, *x.shape), x.dtype) for x in leaves]

    def takes(self, structure: Any, leaves: list[np.ndarray]) -> bool:
        return structure == self.structure and [(x.shape, x.dtype) for x in leaves] == self.types

    def add(self, leaves: list[np.ndarray]) -> None:
        for column, leaf in zip(self.columns, leaves, strict=True):
            column[self.count] = leaf  # a copy, since a loader may refill its buffer
        self.count += 1

    @property
    def end(self) -> int:
        return self.start + self.count

    def checksum(self, so_far: int, count: int) -> int:
        """Continues a CRC over the first batches. It does not depend on how they are stacked."""
        for row in range(count):
            for column in self.columns:
                so_far = zlib.crc32(column[row : row + 1].reshape(-1).view(np.uint8).data, so_far)
        return so_far


def check_iterable(data: Any) -> None:
    if isinstance(data, tuple) and len(data) in (2, 3) and all(hasattr(x, "shape") for x in data):
        raise TypeError(
            "data looks like inputs and targets. Pass shbjax.batches(data, batch_size), or if each "
            "array really is one batch, list(data)."
        )
    if isinstance(data, Mapping | str | bytes) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise TypeError(
            f"data must be shbjax.batches(arrays, batch_size) or an iterable of batches, not a "
            f"{type(data).__name__}. If it is a generator function, call it."
        )


class Feed:
    """Hands out an iterable's batches by step. It holds at most three stacks.

    An error of the iterable is raised only once the batches before it have been handed out.
    """

    def __init__(self, data: Any, unused: list[PyTree] | None, step: int, checked: bool) -> None:
        self._data, self._iterator = data, iter(data)
        self._restarts = not isinstance(data, Iterator)
        if self._restarts and unused is not None:
            raise ValueError(
                f"The result stopped partway through its data, and a {type(data).__name__} would "
                "start again from its first batch. To go on where it stopped, pass one iter(data) "
                "to both calls. To start again on purpose, pass a new iter(data)."
            )
        self._given = collections.deque(unused or ())
        self._stacks: collections.deque[_Stack] = collections.deque()
        self._fetched, self._first_step = 0, step
        self._checksum = 0 if checked else None  # of the stacks that have been dropped
        self._ending: BaseException | None = None

    def fetch(self, step: int, until: int, most: int) -> int:
        """Stacks up to `most` batches for steps before `until`, unless enough are ready."""
        before, deadline, stack = self._fetched, time.monotonic() + _SECONDS, None
        if self._stacks and self._stacks[-1].start > step - self._first_step:
            return 0
        most = min(before + most, until - self._first_step)
        try:
            while self._fetched < most and self._ending is None:
                batch = self._given.popleft() if self._given else next(self._iterator)
                leaves, structure = flatten(batch)
                leaves = [numeric("A batch's entry", leaf) for leaf in leaves]
                if stack is None or not stack.takes(structure, leaves):
                    most = most if stack is None else 0  # so that ragged batches do not pile up
                    self._stacks.append(stack := _Stack(structure, leaves, self._fetched))
                stack.add(leaves)
                self._fetched += 1
                if stack.count == stack.room or time.monotonic() > deadline:
                    break
        except BaseException as error:
            self._ending = error
        return self._fetched - before

    def window(self, step: int, until: int, most: int) -> Window | None:
        """The stack that holds this step's batch, or None if the iterable has run out."""
        place = self._place(step)
        if place >= self._fetched:
            self.fetch(step, until, most)
        if place >= self._fetched:
            if isinstance(self._ending, StopIteration | None):
                return None
            raise self._ending
        while self._stacks[0].end <= place:
            if self._checksum is not None:
                self._checksum = self._stacks[0].checksum(self._checksum, self._stacks[0].count)
            self._stacks.popleft()
        return self.last_window()

    def last_window(self) -> Window:
        """The window that was handed out last."""
        stack = self._stacks[0]
        arrays = stack.structure.unflatten(representable("A batch", x) for x in stack.columns)
        first = self._first_step + stack.start
        return Window(arrays, np.int32(first), np.int32(first + stack.count - 1))

    def _place(self, step: int) -> int:
        # A failure can take back a few skipped steps, whose batches are gone.
        return max(step - self._first_step, self._stacks[0].start if self._stacks else 0)

    def position(self, step: int) -> list[int]:
        """How many batches come before this step, and their checksum."""
        assert self._checksum is not None
        place, checksum = self._place(step), self._checksum
        for stack in self._stacks:
            checksum = stack.checksum(checksum, min(place, stack.end) - stack.start)
        return [place, checksum]

    def skip_to(self, position: list[int], step: int) -> bool:
        """Passes over the batches before a stored step. Returns whether they are the same."""
        until = self._first_step + position[0]
        while (place := self._stacks[0].end) < position[0]:
            if self.window(self._first_step + place, until, _MOST_BATCHES) is None:
                return False
        same, self._first_step = self.position(until) == position, step - position[0]
        return same

    def unused(self, step: int) -> list[PyTree] | None:
        """What `Result.unused_batches` is for a run that ends before this step."""
        place = self._place(step)
        if self._restarts:
            ran_out = isinstance(self._ending, StopIteration) and place == self._fetched
            whole = ran_out or (isinstance(self._data, Sized) and place == len(self._data))
            return None if whole or not place else []
        left = [
            stack.structure.unflatten(column[row].copy() for column in stack.columns)
            for stack in self._stacks
            for row in range(max(place - stack.start, 0), stack.count)
        ]
        return [*left, *self._given] or None
