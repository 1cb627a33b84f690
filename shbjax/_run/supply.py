"""What the next chunk of a direct `run` reads, and the program that takes it."""

from collections.abc import Callable
from typing import Any

from shbjax._base.cache import RecentlyUsed
from shbjax._base.trees import flatten, has_shapes_of
from shbjax._data.feed import Feed
from shbjax._drivers.result import Result
from shbjax._run.compiled import Compiled
from shbjax._run.model import Inputs

Compile = Callable[[Result, Inputs], Compiled]


class Supply:
    """Inputs that serve every step."""

    def __init__(self, compile: Compile, state: Result, inputs: Inputs) -> None:
        self.inputs, self.compiled = inputs, compile(state, inputs)

    def turn_to(self, state: Result, step: int, until: int, pace: int) -> int:
        """Sets `inputs` and `compiled` for this step. Returns how many steps to take with them."""
        return pace

    def fetch_ahead(self, step: int, until: int, pace: int) -> int:
        """Prepares the chunk after this step's, and returns the number of batches that it took."""
        return 0

    def position(self, step: int) -> list[int] | None:
        return None

    def skip_to(self, position: list[int] | None, step: int) -> bool:
        return True

    def unused(self, step: int) -> list[Any] | None:
        return None


class LoaderSupply(Supply):
    """Inputs whose data is a window on a Python loader. Each shape of batch has its programs."""

    def __init__(self, compile: Compile, state: Result, inputs: Inputs, feed: Feed) -> None:
        self._compile, self._feed, self._programs = compile, feed, RecentlyUsed[Compiled]()
        if (window := feed.window(step := int(state.step), step + 1, 1)) is None:
            raise ValueError(
                "data has no batches. If it is a generator that has run, make another."
            )
        super().__init__(self._compiled_for, state, inputs._replace(data=window))

    def _compiled_for(self, state: Result, inputs: Inputs) -> Compiled:
        leaves, structure = flatten(inputs.data)
        types = structure, *((x.shape, x.dtype) for x in leaves)
        return self._programs.get(types, lambda: self._compile(state, inputs))

    def turn_to(self, state: Result, step: int, until: int, pace: int) -> int:
        if (window := self._feed.window(step, until, pace)) is None:
            return 0
        compiled = self._compiled_for(state, inputs := self.inputs._replace(data=window))
        if compiled is not self.compiled and not has_shapes_of(compiled.row, self.compiled.row):
            raise ValueError(
                f"The batch of step {step} has another shape, and so do its metrics. Reduce them "
                "over the batch."
            )
        self.inputs, self.compiled = inputs, compiled
        return int(window.last) + 1 - step

    def fetch_ahead(self, step: int, until: int, pace: int) -> int:
        return self._feed.fetch(step, until, pace)

    def position(self, step: int) -> list[int]:
        return self._feed.position(step)

    def skip_to(self, position: list[int] | None, step: int) -> bool:
        if position is None or not self._feed.skip_to(position, step):
            return False
        self.inputs = self.inputs._replace(data=self._feed.last_window())
        return True

    def unused(self, step: int) -> list[Any] | None:
        return self._feed.unused(step)
