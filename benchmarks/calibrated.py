"""J1 at d = 1e6: 50 steps with calibrated gains, against 1,500 with the paper's. Medians of 5."""

import numpy as np
import optax
from timing import print_header, print_row

import shbjax
from shbjax.schedules import power_decay

PROBLEM = shbjax.problems.hilbert_logsumexp()


def decrease(seed, steps, rate, radius, masked, probed, momentum=0.9):
    links = [shbjax.block_update(shbjax.Bernoulli(0.2), key=seed)] * masked
    optimizer, start = optax.chain(*links, shbjax.heavy_ball(rate, momentum)), PROBLEM.init(seed)
    spsa = shbjax.SPSA(radius, blocks=shbjax.Bernoulli(0.2) if probed else None)
    result = shbjax.run(PROBLEM.fun, optimizer, start, num_steps=steps, key=seed, estimator=spsa)
    return float(PROBLEM.fun(start) - PROBLEM.fun(result.params))


def calibrated(seed, masked, probed, momentum=0.9):
    options = {"key": seed, "mask_rate": 0.2 if masked else 1, "momentum": momentum}
    gains = shbjax.calibrate(PROBLEM.fun, PROBLEM.init(seed), **options)
    fall = decrease(seed, 50, gains.learning_rate, gains.radius, masked, probed, momentum)
    return fall, gains.curvature, gains.num_evaluations


def main():
    paper = power_decay(1e-6, 1.0, 200), power_decay(1e-4, 0.01, 200)
    print_header("run", "fall in J1", "measured trace", "calibration's evaluations")
    falls = [decrease(seed, 1500, *paper, masked=True, probed=False) for seed in range(5)]
    print_row("the paper's gains, 20% blocks, 1,500 steps", f"{np.median(falls):.1f}", "", "")
    cases = {
        "full updates": (False, False),
        "20% blocks perturbed": (False, True),
        "20% blocks masked afterwards": (True, False),
        "20% blocks masked afterwards, no momentum": (True, False, 0.0),
    }
    for name, case in cases.items():
        fall, trace, cost = np.median([calibrated(seed, *case) for seed in range(5)], axis=0)
        print_row(f"calibrated, {name}, 50 steps", f"{fall:.1f}", f"{trace:.0f}", f"{cost:.0f}")


if __name__ == "__main__":
    main()
