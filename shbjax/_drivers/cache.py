"""Keeping compiled programs between calls."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class _Identity:
    """Stands for an unhashable object, and keeps it alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _hashable(value: Any) -> Any:
    """Equal for equal values, and for unhashable ones when they are the same object."""
    try:
        hash(value)
    except TypeError:
        if isinstance(value, tuple):
            return tuple(map(_hashable, value))
        if type(value).__module__.startswith("shbjax.") and dataclasses.is_dataclass(value):
            return type(value), _hashable(tuple(vars(value).values()))
        return _Identity(value)
    return value


class RecentlyUsed(Generic[T]):
    """Remembers a few results, so that a loop over new closures does not grow without bound."""

    def __init__(self, size: int = 32) -> None:
        self._size = size
        self._entries: collections.OrderedDict[Hashable, T] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Any, make: Callable[[], T]) -> T:
        key = _hashable(key)
        with self._lock:
            entry = self._entries.pop(key, None)
        if entry is None:
            entry = make()
        with self._lock:
            self._entries[key] = entry
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        return entry
