"""Audits `run`'s verdicts on the problems of the benchmarks and of the papers' experiments.

python benchmarks/verdicts.py [benchmarks] [heavy-ball] [convergence] [--news FILE]

Each run is judged again from its whole objective at the start and at the end, with no noise.
"""

import argparse
import collections
import contextlib
import io
import tempfile
import warnings
from pathlib import Path

import features
import jax
import jax.numpy as jnp
import learning_rates
import numpy as np
from timing import print_header, print_row

import shbjax
from shbjax import Status
from shbjax._experiments import compare, convergence_paper, heavy_ball_paper, theorem6, trials

#: A run is blown up if its objective rose by this many times its first size, and surely by that.
BLOWN_UP, SURELY = 10, 1e4
SEEN = []


def audited(run):
    def wrapper(fun, optimizer, params, **options):
        result = run(fun, optimizer, params, **options)
        same = jax.tree.map(jnp.array_equal, params, result.params)
        facts = (
            result.status,
            fun(params),
            fun(result.params),
            jnp.all(jnp.array(jax.tree.leaves(same))),
        )
        jax.debug.callback(lambda *facts: SEEN.append([float(x) for x in facts]), *facts)
        return result

    return wrapper


def benchmarks(*_):
    learning_rates.quality()
    learning_rates.safety()
    for feature in features.FEATURES.values():
        for size in 10, 10**4:
            options = {"num_steps": 1000, "key": 0, "estimator": feature.estimator}
            shbjax.run(features.fun, feature.ours(0), [jnp.ones(size)], **options)


def heavy_ball(out, _):
    methods = list(trials.METHODS)
    compare.compare(trials.Trial(), methods, 1, None, out)
    small = trials.Trial(steps=600, num_blocks=10, block_size=1000)
    heavy_ball_paper.reproduce(small, trials.PROBLEMS, methods, 3, out)
    theorem6.write(1000, 10_000, out)


def convergence(out, news):
    convergence_paper.reproduce(news, False, out)


def report(name):
    status, first, last, same = np.array(SEEN).T
    rise = np.nan_to_num((last - first) / abs(first), nan=np.inf)
    false = (status == Status.DIVERGED) & (rise < BLOWN_UP)
    false |= ((status == Status.STALLED) & (same == 0)) | (status == Status.UNBOUNDED)
    missed = (status <= Status.STOPPED) & (rise > SURELY)
    counts = collections.Counter(Status(int(code)).name.lower() for code in status)
    tally = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
    print_row(name, f"{len(status):,}", tally, false.sum(), missed.sum())
    for row in np.flatnonzero(false | missed):
        print("  ", Status(int(status[row])).name, "from", first[row], "to", last[row])


def main():
    parts = {"benchmarks": benchmarks, "heavy-ball": heavy_ball, "convergence": convergence}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--news", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore", shbjax.FailedRunWarning)
    shbjax.run = shbjax.theory._rates.run = audited(shbjax.run)
    print_header("problems", "runs", "verdicts", "false alarms", "missed blow-ups")
    for name in options.parts:
        SEEN.clear()
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
            parts[name](Path(out), options.news)
        jax.effects_barrier()
        report(name)


if __name__ == "__main__":
    main()
