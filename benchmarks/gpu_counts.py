"""What a step launches on one and four H100s, as XLA's GPU compiler counts it.

    pip install "jax[cuda12]"    # no driver or card is needed
    JAX_PLATFORMS=cpu python benchmarks/gpu_counts.py [--shapes 100x10000 ...]

These are counts from the compiler, not timings. Nothing is executed, and no kernel is autotuned.
"""

import argparse
import collections
import functools
import re

import baselines
import interfaces
import jax
import main_job
import numpy as np
from features import FEATURES
from jax.experimental import topologies
from timing import print_header, print_row

import shbjax

STEPS = 1024
#: An H100 80GB HBM3, in the fields of XLA's GpuDeviceInfoProto.
CARD = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 2**10,
    "threads_per_core_limit": 2**11,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3352 * 10**9,
}
SOFTWARE = "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 8 }"
NO_LAUNCH = "parameter|constant|tuple|get-tuple-element|bitcast|after-all|opt-barrier|.*-done"
EXCHANGE = "(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?"
#: A loop of fewer passes is over probes, not steps.
LEAST_BLOCK = 8


def cards():
    fields = " ".join(f"{name}: {value}" for name, value in CARD.items())
    names = 'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'
    config = f"gpu_device_info {{ {fields} }} {names} {SOFTWARE}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology="1x1x4"
    ).devices


class Module:
    """The optimized HLO of a run of `STEPS` steps, in which no step fails."""

    def __init__(self, text):
        self.instructions = {}
        for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) .*\{\n((?: .*\n)*)\}", text, re.M):
            found = re.findall(r"^ +(?:ROOT )?%\S+ = .*? ([a-z][a-z-]*)\((.*)", body, re.M)
            self.instructions["entry" if entry else name] = found

    def loops(self, name):
        """The body and the number of passes of each loop. That is None if the host must ask."""
        for op, rest in self.instructions[name]:
            if op == "while":
                passes = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
                yield re.search(r"body=%([\w.-]+)", rest)[1], passes and int(passes[1])

    def block(self, name):
        return max((n for _, n in self.loops(name) if n and n >= LEAST_BLOCK), default=None)

    def count(self, name="entry"):
        total, loops = collections.Counter(), list(self.loops(name))
        has_blocks = any(self.block(body) for body, _ in loops)
        for body, passes in loops:
            if passes is None:
                if name != "entry":
                    passes = 1
                elif has_blocks:  # and then the guarded loop has nothing left to do
                    passes = STEPS / (self.block(body) or np.inf)
                else:
                    passes = STEPS
                total.update(waits=passes + 1, kernels=passes + 1)  # those of its condition
            total.update({key: passes * n for key, n in self.count(body).items()})
        for op, rest in self.instructions[name]:
            inner = [x for x in re.findall(r"%([\w.-]+)", rest) if x in self.instructions]
            if op in ("conditional", "call", "async-start") and inner:
                total += max(map(self.count, inner), key=lambda found: found["kernels"])
                total.update(waits=op == "conditional")
            elif re.fullmatch(EXCHANGE, op):
                total.update(collectives=1)
            elif op != "while" and not re.fullmatch(NO_LAUNCH, op):
                total.update(kernels=1)
        return total


def per_step(job, shape, devices):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "rows"), jax.P("rows"))
    start = jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)
    total = Module(jax.jit(job).lower(start).compile().as_text()).count()
    return " / ".join(f"{total[key] / STEPS:.3g}" for key in ("kernels", "waits", "collectives"))


def each_feature(devices):
    print_header("a sum of squares at d = 1e6, one card", "`run`", "optax")
    key = jax.random.key(0)
    for name, feature in FEATURES.items():
        sides = (interfaces.run, feature.ours(key)), (interfaces.scan, feature.plain(key))
        jobs = (functools.partial(loop, feature, optimizer) for loop, optimizer in sides)
        cells = (
            per_step(lambda x, job=job: job([x], key, STEPS), (10**6,), devices) for job in jobs
        )
        print_row(name, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = ["100x10000", "104x9901", "1000x1000", "8x125000"]
    parser.add_argument("--shapes", nargs="*", default=shapes, help="the rows must split in four")
    shapes, devices = parser.parse_args().shapes, cards()
    print(f"Counts from the compiler of jax {jax.__version__}: kernels / host waits / collectives")
    print_header("shape", "step", "`run`, one card", "four", "a bare scan, one card", "four")
    for label in shapes:
        shape = tuple(map(int, label.split("x")))
        problem = shbjax.problems.hilbert_logsumexp(*shape)
        for name, case in main_job.CASES.items():

            def ours(x, problem=problem, case=case):
                return main_job.ours(problem, x, **case, steps=STEPS, whole=True)()

            def bare(x, problem=problem, case=case):
                return baselines.jax_run(
                    lambda x, _: problem.fun(x), None, x, **case, steps=STEPS
                )()

            cells = (per_step(job, shape, devices[:n]) for job in (ours, bare) for n in (1, 4))
            print_row(label, name, *cells)

        def tuned(x, problem=problem):
            options = {"num_steps": STEPS, "key": 0, "estimator": shbjax.SPSA()}
            return shbjax.run(problem.fun, shbjax.heavy_ball(), x, **options)

        cells = (per_step(tuned, shape, devices[:n]) for n in (1, 4))
        print_row(label, "self-tuned, 23 evaluations", *cells, "", "")
    each_feature(devices[:1])


if __name__ == "__main__":
    main()
