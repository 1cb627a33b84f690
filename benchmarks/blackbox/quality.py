"""The median final gap of `minimize` and five peers, as a share of the starting gap.

python benchmarks/blackbox/quality.py [standard] [held-out] [--budget N] [--seeds N] [--cache FILE]
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import peers
from problems import HELD_OUT, RESCALED, STANDARD

SETS = {"standard": STANDARD, "held-out": HELD_OUT}
SOLVED = 1e-12  # smaller gaps count as equal, so that one exact problem cannot carry a mean


def final_gap(solve, problem, budget, seed):
    rng, calls = np.random.default_rng([seed, 0xB0B]), 0

    def fun(x):
        nonlocal calls
        calls += 1
        x = np.asarray(x, float)
        return np.float64(problem.observe(x, rng) if np.isfinite(x).all() else np.nan)

    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gap = problem.gap(solve(fun, problem.start.copy(), budget, seed))
    assert calls <= budget, f"{solve.__name__} made {calls} calls"
    return gap


def report(title, gaps):
    print(f"\n{title}\n\n| problem | shbjax | {' | '.join(peers.PEERS)} | best peer / ours |")
    print("|---" * (len(peers.PEERS) + 3) + "|")
    logs, weights = [], []
    for name, columns in gaps.items():
        ours, *others = (max(np.median(column), SOLVED) for column in columns)
        cells = [
            f"{median:.2g}" + (f" [{worse}]" if (worse := np.sum(np.array(column) > 1)) else "")
            for median, column in zip([ours, *others], columns, strict=True)
        ]
        logs.append(np.log(min(others) / ours))
        weights.append(1 / len(RESCALED) if name in RESCALED else 1)
        print(f"| `{name}` | {' | '.join(cells)} | {np.exp(logs[-1]):.3g} |")
    mean, middle, worst = np.exp([np.average(logs, weights=weights), np.median(logs), min(logs)])
    print(f"\nBest peer / ours: geometric mean {mean:.3g}, median {middle:.3g}, worst {worst:.2g}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    parser.add_argument("--budget", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=11)
    parser.add_argument("--cache", type=Path, help="keeps the peers' results between calls")
    parser.add_argument("--peers-only", action="store_true", help="only fill the cache")
    options = parser.parse_args()
    cache, budget, seeds = options.cache, options.budget, range(options.seeds)
    known = json.loads(cache.read_text()) if cache and cache.exists() else {}

    def peer_gap(peer, name, problem, seed):
        label = f"{peer} {name} {budget} {seed}"
        if label not in known:
            known[label] = final_gap(peers.PEERS[peer], problem, budget, seed)
        return known[label]

    for title in options.sets:
        gaps = {}
        for name, problem in SETS[title].items():
            gaps[name] = [[peer_gap(p, name, problem, s) for s in seeds] for p in peers.PEERS]
            if cache:
                cache.write_text(json.dumps(known))
            if not options.peers_only:
                gaps[name].insert(0, [final_gap(peers.shbjax, problem, budget, s) for s in seeds])
        if not options.peers_only:
            report(f"{title}, {budget} evaluations, {len(seeds)} seeds; [n] ended worse", gaps)


if __name__ == "__main__":
    main()
