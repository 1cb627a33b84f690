"""The workarounds for XLA. Each gives its reason, and the benchmark that shows it.

The scripts are in benchmarks/. To see what one is for, make it do the plain thing and run that.
"""

import functools
import math
import operator
import os
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from shbjax._base.costs import longest_sum_in_a_loop
from shbjax._base.platforms import by_platform, by_size
from shbjax._base.tracing import any_lane, only_when, varying_as, while_loop

_ONLY_PRODUCTS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
#: Compiler options for `jax.jit` under which the CPU backend perturbs each layer just before it is
#: used, so that an SPSA step holds about one perturbed layer at a time (memory.py). By default,
#: layers merge into one library call that needs all their weights at once.
LOW_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED", **_ONLY_PRODUCTS}
#: XLA uses half of a wide vector unit unless it is asked (interfaces.py, run).
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
#: By default, a step of under five kernels launches them one by one (interfaces.py, run).
_CUDA_OPTIONS: dict[str, Any] = {"xla_gpu_graph_min_graph_size": 1}
#: In floats a lane. The gain shrinks with the length, and is a tenth at 200.
_SHORT_SUM = 256
_LONG_ROW, _ALIGNMENT = 32, 64


def options_for(device: Any) -> dict[str, Any]:
    """The compiler options of our own programs. One that the user has set is left alone."""
    ours = _CPU_OPTIONS if device.platform == "cpu" else {}
    ours = _CUDA_OPTIONS if "cuda" in device.client.platform_version.lower() else ours
    return {name: x for name, x in ours.items() if name not in os.environ.get("XLA_FLAGS", "")}


def options_for_lanes(device: Any, jaxpr: Any) -> dict[str, Any]:
    """Under `vmap`, a CPU's library is slower than XLA's own loops at short sums (sweeps.py)."""
    is_short = device.platform == "cpu" and 0 < longest_sum_in_a_loop(jaxpr) <= _SHORT_SUM
    return options_for(device) | (_ONLY_PRODUCTS if is_short else {})


def stored[T](tree: T) -> T:
    """Computed once, and not again inside each consumer.

    Under `vmap`, XLA would work out a lane's flags for each coordinate (sweeps.py). It would also
    keep a 16-bit gradient in order to compute the update twice (memory.py, bfloat16).
    """
    return lax.optimization_barrier(tree)


def materialize(make: Any, *, only_on_cpu: bool = False) -> Any:
    """`stored(make())`, or each coordinate would hash its random word anew (main_job.py).

    On a CPU it is a branch, which can halve the time to compile a tree (interfaces.py).
    """
    traced = jax.jit(make)
    return by_platform(
        lambda: only_when(stored(True), traced), traced if only_on_cpu else lambda: stored(traced())
    )


def kept_in_loop[T](tree: T) -> T:
    """Ties a loop's constants to a value that changes in it.

    XLA would widen or hash them ahead of the loop, and hold the result (memory.py, bfloat16).
    """
    return lax.optimization_barrier(tree)


def after[T](first: Any, tree: T) -> T:
    """The tree, but on a CPU only once the float scalars in `first` are known.

    Left to itself, it runs large kernels side by side, so that they lose each other's cache; and
    it copies the parameters rather than wait for their last reader (interfaces.py, sweep).
    """
    scalars = [x for x in jax.tree.leaves(first) if not jnp.ndim(x)]
    floats = [x for x in scalars if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    return by_platform(lambda: _after(floats, tree), lambda: tree)


@jax.jit
def _after[T](scalars: list[jax.Array], tree: T) -> T:
    never = jnp.any(jnp.stack([(x > 0) & (x < 0) for x in scalars]))
    return jax.tree.map(lambda x: jnp.where(never, jnp.zeros((), x.dtype), x), tree)


def rounded(wide: jax.Array, dtype: Any) -> jax.Array:
    """The nearest value of `dtype`, in float32. XLA may drop a plain cast there and back.

    A master copy would then lose small updates (tests/test_heavy_ball.py).
    """
    return stored(wide.astype(dtype)).astype(jnp.float32)


def separate_sum(left: Any, right: Any) -> Any:
    """`-(left + right)`, for a check of a sum that is also used elsewhere.

    XLA folds each sum into its consumer, but would write a shared one out (interfaces.py, sweep).
    """
    return optax.apply_updates(*jax.tree.map(jnp.negative, (left, right)))


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that the CPU backend takes as an argument without a copy (training.py, loader)."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def merged_by_shape(arrays: Iterable[jax.Array], combine: Any = jnp.add) -> list[jax.Array]:
    """Combines arrays of equal shape elementwise, ahead of a reduction over all of them.

    Models repeat a few shapes, and a reduction costs far more to compile than an addition
    (interfaces.py, the tree).
    """
    merged: dict[Any, jax.Array] = {}
    for array in arrays:
        kind = array.shape, array.dtype
        merged[kind] = combine(merged[kind], array) if kind in merged else array
    return list(merged.values())


def reduced_together(*reductions: tuple[Any, Any, list[jax.Array]]) -> list[jax.Array]:
    """For each `(combine, identity, arrays)`, a scalar. All the lists have the same shapes.

    It is one kernel for each shape, where a CPU would write out each reduction's input
    (interfaces.py, 1e7). But a CPU uses one core, and adds in order, which floats cannot bear.
    """
    combines, identities, _ = zip(*reductions, strict=True)

    def combined(left: Any, right: Any) -> tuple[jax.Array, ...]:
        return tuple(map(operator.call, combines, left, right, strict=True))

    merged = (
        merged_by_shape((x.astype(identity.dtype) for x in arrays), combine)
        for combine, identity, arrays in reductions
    )
    found = (
        lax.reduce(parts, varying_as(identities, parts), combined, range(parts[0].ndim))
        for parts in zip(*merged, strict=True)
    )
    return [jnp.asarray(x) for x in functools.reduce(combined, found, identities)]


def code_type(leaf: jax.Array) -> Any:
    """The CPU is quickest at reducing long rows of bytes, and short rows of words (sweeps.py)."""
    return np.int8 if leaf.size > _LONG_ROW else np.int32


def replaced_if[T](due: jax.Array, make: Any, old: T) -> tuple[Any, T]:
    """False, and `make()` if it is due or else `old`. Unlike `cond`, it never copies `old`.

    An update that depends on the flag comes after this, so XLA need not copy the parameters that
    `make` reads (learning_rates.py, the test's cost).
    """

    def replace(carry: Any) -> Any:
        return np.False_, jax.tree.map(lambda a, b: jnp.where(due, a, b), make(), carry[1])

    def in_a_loop() -> Any:
        return while_loop(lambda carry: carry[0], replace, (any_lane(due), old))

    return by_size(old, lambda: replace((due, old)), in_a_loop)
