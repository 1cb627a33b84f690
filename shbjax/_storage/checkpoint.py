"""The file of one job, which knows that job by its inputs, its trace and its values."""

import functools
import hashlib
import importlib.metadata
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from shbjax._base.staging import Trace
from shbjax._storage import files, format1
from shbjax._storage.callables import Identity, Surroundings, identity
from shbjax._storage.files import PathLike, another_job
from shbjax._storage.fingerprint import Fingerprint, fingerprint, matches
from shbjax._storage.values import Agreement


@functools.cache
def _versions() -> str:
    """What a traced program depends on. Two commits of shbjax may share a version number."""
    paths = sorted(Path(__file__).parent.parent.rglob("*.py"))
    source = hashlib.sha256("".join(path.read_text("utf-8") for path in paths).encode()).hexdigest()
    ours, *others = (importlib.metadata.version(name) for name in ("shbjax", "jax", "optax"))
    return "shbjax {}+{}, jax {}, optax {}".format(ours, source[:8], *others)


class Stored(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @property
    def is_format_1(self) -> bool:
        return self.header["format_version"] == 1

    @property
    def has_our_draws(self) -> bool:
        """Whether its keys gave the numbers that they give now. 0.1 chose other blocks."""
        software = self.header["software"]
        return f" jax {jax.__version__}," in software and not software.startswith("shbjax 0.1.")

    def is_from(self, platform: str) -> bool:
        backend = self.header["software"].partition(" on ")[2] or "cpu"  # 0.1 did not name it
        return backend.startswith(platform)

    def fingerprint(self, name: str) -> Fingerprint:
        if name not in self.header["digests"]:  # a kind of input that it did not have
            return fingerprint([])
        return Fingerprint(self.header["digests"][name], self.arrays[f"low bits of {name}"])


class Checkpoint:
    """`inputs` maps names, which errors use, to lists of strings and arrays."""

    def __init__(self, path: PathLike, kind: str, inputs: Mapping[str, list[Any]]) -> None:
        self.path, self._kind, self._inputs = path, kind, dict(inputs)
        self._prints = {name: fingerprint(parts) for name, parts in inputs.items()}
        self._header: dict[str, Any] = {"kind": kind}
        self._surroundings: Surroundings | None = None

    def read(self, format_1_inputs: Callable[[], list[Any]]) -> Stored | None:
        """The file, if there is one yet. One with other inputs is refused."""
        if not os.path.exists(self.path):
            return None
        stored = Stored(*files.read(self.path, self._kind))
        if stored.is_format_1:
            if not format1.matches(format_1_inputs(), stored.header["inputs"]):
                raise another_job(self.path, f"one of its {', '.join(self._inputs)} differs")
            return stored
        for name, parts in self._inputs.items():
            if not matches(parts, stored.fingerprint(name)):
                raise another_job(self.path, f"it differs in its {name}")
        return stored

    def forget_inputs(self) -> None:
        """Lets go of the arrays, which may be large. Saving needs only their fingerprints."""
        self._inputs = {}

    def watch(self, *things: Any) -> None:
        """From now on, the file records what these Python objects use."""
        self._surroundings = Surroundings(*things)

    def has_same_surroundings(self, stored: Stored) -> bool:
        steady = stored.header.get("surroundings")
        return self._surroundings is not None and self._surroundings.match(steady)

    def check_program(
        self, stored: Stored | None, trace: Trace, check_values: Callable[[Stored], Agreement]
    ) -> None:
        """Refuses another program. Where traces cannot tell, `check_values` must."""
        contents = trace.contents
        parts = [contents.structure, *trace.consts, *contents.constants]
        functions = [each.function for each in contents.callbacks if each.has_results]
        callbacks = [identity(function) for function in functions]
        self.watch(*functions)
        software = f"{_versions()} on {trace.platform or jax.default_backend()}"
        self._prints["program"] = fingerprint(parts)
        self._header |= {"software": software, "callbacks": callbacks}
        if stored is None:
            return
        theirs = [Identity(*fields) for fields in stored.header.get("callbacks", callbacks)]
        # How often a trace holds each callback depends on the version.
        for one, others in (*((x, theirs) for x in callbacks), *((x, callbacks) for x in theirs)):
            if all(one.is_another(other) for other in others):
                raise another_job(self.path, f"only one of the two calls back this {one.name}")
        comparable = stored.header["software"] == software and not stored.is_format_1
        if comparable and not matches(parts, stored.fingerprint("program")):
            raise another_job(self.path, "its objective, data, optimizer or settings differ")
        if comparable and theirs == callbacks and self.has_same_surroundings(stored):
            return
        if (found := check_values(stored)) == Agreement.OTHER:
            raise another_job(self.path, "its objective or settings give other values")
        if not comparable:
            checked = "agree" if found == Agreement.SAME else "agree only as far as noise shows"
            warnings.warn(
                f"{self.path} was written with {stored.header['software']}, and traces cannot be "
                "compared across versions or backends. Its inputs match, and a few of its values "
                f"{checked}. A change of settings that those do not show goes unchecked.",
                stacklevel=5,
            )
            if found != Agreement.SAME:  # so this call's trace must not become the file's identity
                self._header["software"] = f"{software}, continuing an unconfirmed file"

    def save(self, arrays: Mapping[str, np.ndarray], shared: bool = False, **header: Any) -> None:
        """Writes the arrays. Of hosts that share the job, only the first does."""
        if not shared or jax.process_index() == 0:
            if self._surroundings is not None:
                header["surroundings"] = self._surroundings.steady()
            prints = self._prints.items()
            digests = {name: found.digest for name, found in prints}
            low_bits = {f"low bits of {name}": found.low_bits for name, found in prints}
            files.write(
                self.path, self._header | header | {"digests": digests}, low_bits | {**arrays}
            )
