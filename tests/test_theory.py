import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shbjax
from shbjax import SPSA, Bernoulli, theory
from shbjax.schedules import nesterov_momentum, power_decay


def spsa_report(p, q, order=None, **options):
    return theory.check(power_decay(1, p), SPSA(power_decay(1, q), order=order), **options)


def failed(report):
    return [condition.name for condition in report.failures]


def test_the_papers_schedule_converges_with_no_rate():
    report = spsa_report(1, 0.01, blocks=Bernoulli(0.2))
    assert (report.converges, report.rate, failed(report)) == (
        True,
        None,
        ["Theorem 6, slow steps"],
    )


@pytest.mark.parametrize(("smoothness", "total"), [(1, "0.703"), (2, "0.804")])
def test_spalls_schedule_is_not_covered_because_of_its_bias(smoothness, total):
    report = spsa_report(0.602, 0.101, smoothness=smoothness)
    assert (report.bounded, failed(report)) == (False, ["Eq. 59, sum of step * bias"])
    assert total in report.failures[0].reason
    assert "does not mean that it diverges" in repr(report)
    assert "p + gamma &gt; 1" in report._repr_html_()


@pytest.mark.parametrize(
    ("report", "rate"),  # each worked out by hand from Eq. 85, with phi = 1 - p
    [
        (theory.check(power_decay(1, 0.75)), 0.5),
        (theory.check(power_decay(1, 0.8), bias_power=0.5, noise_power=0.1), 0.3),
        (spsa_report(0.9, 0.35), 0.1),
        (spsa_report(0.9, 0.15, smoothness=2), 0.2),
        (spsa_report(0.9, 0.15, order=4, smoothness=9), 0.5),
        (spsa_report(0.9, 0.6, noisy_values=False), 0.5),
    ],
)
def test_guaranteed_rates(report, rate):
    assert report.rate == pytest.approx(rate)


@pytest.mark.parametrize(
    ("report", "name", "bounded"),
    [
        (spsa_report(0.8, 0.3), "noise", False),  # exactly on the border, which floats would miss
        (spsa_report(0.9, 0.1), "bias", False),
        (theory.check(power_decay(1, 0.9), SPSA(0.1)), "bias", False),
        (theory.check(0.1), "step^2", False),
        (theory.check(power_decay(1, 1.1)), "Eq. 60", True),
        (theory.check(power_decay(1, 0.9), objective="smooth"), "KL'", True),
        (theory.check(power_decay(1, 0.9), momentum=nesterov_momentum), "momentum", False),
        (theory.check(power_decay(1, 0.9), blocks=Bernoulli(power_decay(1, 0.1))), "block", False),
    ],
)
def test_the_failing_condition_is_named(report, name, bounded):
    assert name in failed(report)[0]
    assert (report.bounded, report.converges, report.rate) == (bounded, False, None)


@pytest.mark.parametrize("order", [1, 2, 4])
def test_the_recommendation_beats_a_grid_search(order):
    found = theory.recommend(order, margin=0.05)

    def rate(p, q):
        return spsa_report(p, q, order=4, smoothness=order).rate or 0

    assert found.best_rate == pytest.approx(order / (order + 2))
    assert rate(found.step_power, found.radius_power) == pytest.approx(found.rate)
    grid = [rate(p, q) for p in (0.8, 0.9, 0.95) for q in np.arange(0.05, 0.5, 0.01)]
    assert found.rate - 0.02 < max(grid) <= found.rate + 1e-9


@pytest.mark.parametrize(
    "blocks",
    [
        None,
        shbjax.MultiCoordinate(4),
        Bernoulli(0.3),
        shbjax.RandomLeaves(),
        shbjax.ContiguousBlock(2),
    ],
)
def test_measured_moments_agree_with_lemma_4(blocks):
    def oracle(key):
        a, b = 1.3 + 0.5 * jax.random.normal(key, (2, 5))
        return [a, b]

    found = theory.measure_oracle(
        oracle, [jnp.ones(5)] * 2, key=0, blocks=blocks, num_samples=20_000
    )
    assert found.bias == pytest.approx(0.3 * np.sqrt(10), abs=3 * found.bias_error)
    assert found.variance == pytest.approx(found.predicted_variance, abs=5 * found.variance_error)
    if isinstance(blocks, shbjax.MultiCoordinate):
        assert found.predicted_variance == pytest.approx(9 / 4 * 16.9 + 13 / 4 * 2.5, rel=0.01)


def test_the_interval_covers_a_known_rate():
    rng, steps = np.random.default_rng(0), np.arange(1, 200)
    fits = [
        theory.fit_rate(
            5 + rng.lognormal(0, 0.5, (30, 199)) * steps**-0.7, steps, minimum=5, confidence=0.8
        )
        for _ in range(12)
    ]
    assert sum(fit.low < 0.7 < fit.high for fit in fits) >= 8
    assert all(fit.high - fit.low < 0.15 for fit in fits)
    with pytest.raises(ValueError, match="diverged"):
        theory.fit_rate(np.full((3, 50), np.nan))


def test_the_example_is_pl_but_not_convex():
    fun, x = shbjax.problems.pl_nonconvex().fun, jnp.linspace(-20, 20, 4000)[:, None]
    assert (jax.vmap(jax.grad(fun))(x)[:, 0] ** 2 >= jax.vmap(fun)(x) / 16).all()
    assert jax.vmap(jax.hessian(fun))(x).min() < -3


def test_sample_paths_do_at_least_as_well_as_theorem_6():
    paths = theory.sample_paths(key=0, num_paths=40, num_steps=5000)
    assert paths.guarantee.rate == pytest.approx(0.4)
    assert 0.4 < paths.fit.low < paths.fit.high < 1.3
    assert paths.gaps[:, -1].max() < 0.1
