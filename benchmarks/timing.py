"""Interleaved timing and Markdown tables, shared by the benchmarks."""

import os
import platform
import time

import jax
import numpy as np


def seconds(job):
    began = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - began


def compiling(job):
    """Runs the job, and returns the seconds that JAX spent tracing, lowering and compiling."""
    spans = []

    def listen(event, start, end, **_):
        if "/compile/" in event:
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(listen)
    jax.block_until_ready(job())
    jax.monitoring.unregister_event_time_span_listener(listen)
    total = reached = 0
    for start, end in sorted(spans):  # they nest
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def rounds_of(jobs, rounds):
    """Times each job once a round. Returns an array of times for each."""
    times = [{name: seconds(job) for name, job in jobs.items()} for _ in range(rounds)]
    return {name: np.array([row[name] for row in times]) for name in jobs}


def interleaved(jobs, rounds):
    """The first (cold) times, and `rounds_of` warm ones."""
    return {name: seconds(job) for name, job in jobs.items()}, rounds_of(jobs, rounds)


def ratio(slow, fast):
    """The median of ratios within a round, which cancels slow spells of the machine."""
    return float(np.median(slow / fast))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def print_machine():
    device = jax.devices()[0]
    print(
        f"{device.device_kind} ({platform.machine()}, {os.cpu_count()} cores), "
        f"jax {jax.__version__}, Python {platform.python_version()}"
    )
