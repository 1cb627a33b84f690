import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from black_boxes import CENTRE, Spy, bowl, noisy, rough, solve

from shbjax import Minimizer


@pytest.mark.parametrize("budget", [44, 101, 499])
def test_the_budget_is_met_and_counted_exactly(budget):  # noisyopt 25: a plain f(x) works
    result = solve(spy := Spy(), budget=budget)
    assert isinstance(result, scipy.optimize.OptimizeResult)
    assert result.nfev == len(spy.points) == budget
    assert all(type(point) is np.ndarray for point in spy.points)
    assert bowl(result.x) < bowl(np.zeros(3))


def test_the_value_has_an_honest_standard_error():  # Qiskit 5709
    results = [solve(noisy(bowl, seed=seed), key=seed, budget=412) for seed in range(30)]
    errors = np.array([result.fun - bowl(result.x) for result in results])
    reported = np.sqrt(np.mean([result.stderr**2 for result in results]))
    assert 0.6 < np.sqrt(np.mean(errors**2)) / reported < 1.5
    assert all(result.success and bowl(result.x) < 0.01 for result in results)


def test_a_search_depends_only_on_its_arguments():  # Qiskit 6173
    first = solve()
    solve(lambda x: 1e6 * bowl(x))
    np.testing.assert_array_equal(solve().x, first.x)
    assert (solve(key=1).x != first.x).any()


def test_gains_can_be_read_and_passed_back():  # Qiskit 7092
    first = solve(noisy(bowl))
    assert first.gains.curvature == pytest.approx(28, rel=0.4)
    assert first.gains.noise == pytest.approx(0.05, rel=0.6)
    again = solve(spy := Spy(noisy(bowl)), gains=first.gains)
    assert first.gains.num_evaluations > 0 == again.gains.num_evaluations
    assert np.sqrt(np.mean(spy.points[2] ** 2)) == pytest.approx(first.gains.radius)
    assert bowl(again.x) < 0.01


@pytest.mark.parametrize("size", [1, 3])
def test_the_units_of_the_value_do_not_matter(size):  # noisyopt 14
    def found(factor):
        fun = noisy(lambda x: np.sum((x - 2) ** 2))
        return solve(lambda x: factor * fun(x), np.zeros(size), budget=200).x

    np.testing.assert_allclose([found(1000), found(0.001)], [found(1)] * 2, atol=1e-6)
    np.testing.assert_allclose(found(1), 2, atol=0.1)


@pytest.mark.parametrize("hint", ["scales", "bounds"])
def test_ranges_of_1_and_1000_converge_alike(hint):  # fishtest 535
    units = np.array([1, 1000, 1])
    hints = {"scales": units, "bounds": [(-5 * u, 5 * u) for u in units]}
    result = solve(noisy(lambda x: bowl(x / units)), **{hint: hints[hint]})
    assert bowl(result.x / units) < 0.01


def minibatch(rng):
    signs = np.where(rng.random(200) < 0.8, 1, -1)[:, None] * np.eye(3)[np.arange(200) % 3]
    exact = lambda x, rows=signs: np.mean(np.logaddexp(0, -rows @ x))  # noqa: E731
    best = scipy.optimize.minimize(exact, np.zeros(3)).fun
    return lambda x: exact(x, signs[rng.integers(200, size=50)]), lambda x: exact(x) - best


def additive(exact, deviation, *draw):
    return lambda rng: (noisy(exact, deviation, rng, *draw), exact)


@pytest.mark.parametrize(
    "make",
    [
        additive(lambda x: np.sum(1 - np.cos(x - CENTRE)), 0.5),
        minibatch,  # whose noise is zero at the start
        additive(bowl, 0.2, "standard_cauchy"),
        additive(lambda x: bowl(x / 1e4), 0.1),
        additive(lambda x: bowl(x * 1e4), 0.1),
        additive(lambda x: np.sum(abs(x - CENTRE)), 0),
    ],
    ids=["periodic", "minibatch", "heavy tails", "large units", "small units", "kinks"],
)
def test_hard_cases(make):
    gaps = []
    for seed in range(7):
        fun, exact = make(np.random.default_rng(seed))
        gaps.append(exact(solve(fun, key=seed, budget=1500).x) / exact(np.zeros(3)))
    assert np.median(gaps) < 0.05
    assert max(gaps) < 0.5


def test_it_follows_a_curved_valley_to_float64_precision():
    result = solve(scipy.optimize.rosen, np.zeros(3), budget=2500)
    np.testing.assert_allclose(result.x, 1, atol=1e-9)
    assert result.x.dtype == np.float64


def test_a_jax_objective_multiplies_at_the_highest_precision():
    seen = set()
    solve(lambda x: seen.add(jax.config.jax_default_matmul_precision) or bowl(x), budget=60)
    assert (seen, jax.config.jax_default_matmul_precision) == ({"highest"}, None)


def test_the_objective_does_not_see_the_searchs_64_bit_mode():
    seen = []
    solve(lambda x: seen.append(jax.config.jax_enable_x64) or bowl(x), budget=60)
    assert set(seen) == {False} == {jax.config.jax_enable_x64}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "bounds",
    [
        [(0.1, 0.7), (-0.3, 0.7), (0.1, 0.7)],
        [(None, 0.7), (-0.3, None), (0.5, 0.5)],
        (np.array([0.1, -0.3, 0.1]), 0.7),
        scipy.optimize.Bounds(-0.3, 0.7),
    ],
)
def test_bounds_hold_from_a_corner(bounds, dtype):  # qiskit-optimization 395
    result = solve(spy := Spy(noisy(bowl, 0.001)), np.full(3, 0.7, dtype), bounds=bounds)
    points = np.array([*spy.points, result.x], float)
    assert (points[:, 0] <= 0.7).all()
    assert (points[:, 1] >= -0.3).all()
    np.testing.assert_allclose(result.x, [0.7, -0.3, 0.5], atol=0.02)
    assert result.x.dtype == dtype


@pytest.mark.parametrize(
    "x0",  # PennyLane 2614
    [[0, 0, 0], np.zeros((3, 1), int), jnp.zeros(3), {"a": [0.0, 0], "b": np.float32(0)}],
    ids=["list", "ints", "jax", "dict"],
)
def test_every_kind_of_start_moves(x0):
    def join(x):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(x)])

    def fun(x):
        value = bowl(join(x))
        for leaf in jax.tree.leaves(x):
            leaf[...] = 99  # an objective may scribble on its argument
        return value

    result = solve(fun, x0)
    np.testing.assert_allclose(join(result.x), CENTRE, atol=1e-3)
    assert not join(x0).any()
    assert set(result.x) == {"a", "b"} if isinstance(x0, dict) else result.x.shape == np.shape(x0)


def test_a_dict_takes_dicts_of_bounds_and_scales():
    def fun(x):
        return bowl(np.append(x["a"], x["b"]))

    hints = {"bounds": {"a": (-1, [0.5, 9]), "b": (None, None)}, "scales": {"a": 1, "b": 2}}
    result = solve(fun, {"a": np.zeros(2), "b": 0.0}, **hints)
    np.testing.assert_allclose(np.append(result.x["a"], result.x["b"]), [0.5, -1, 0.5], atol=1e-3)


@pytest.mark.parametrize("missing", [None, np.nan, np.inf, -np.inf])
def test_missing_values_are_skipped_and_counted(missing):  # nevergrad 263, MeZO 31 and 42
    rng, fun, lost = np.random.default_rng(0), noisy(bowl), 0
    minimizer = Minimizer(np.zeros(3), budget=900, key=0)
    while not minimizer.done:
        values = [missing if rng.random() < 0.2 else fun(x) for x in minimizer.ask()]
        lost += sum(value is missing for value in values)
        minimizer.tell(values)
    result = minimizer.result()
    assert (result.num_skipped, result.success) == (lost, True)
    assert bowl(result.x) < 0.05


def test_it_stays_in_a_domain_whose_outside_is_nan():
    result = solve(
        lambda x: np.sum(x - 0.01 * np.log(x)) if x.min() > 0 else np.nan, np.ones(3), budget=1500
    )
    np.testing.assert_allclose(result.x, 0.01, rtol=0.01)
    assert result.num_recoveries > 0


def test_failures_have_their_own_statuses():
    def turns_bad(x):
        return bowl(x) if len(spy.points) < 100 else np.nan

    spy = Spy(turns_bad)
    failures = solve(noisy(lambda x: 0)), solve(spy), solve(lambda x: None)
    assert [(result.status, result.success) for result in failures] == [(2, 0), (3, 0), (4, 0)]
    assert not failures[0].x.any()
    assert not failures[2].x.any()
    assert failures[1].fun == bowl(failures[1].x) < 1
    assert solve(bowl, CENTRE).success


def test_one_call_a_round_gives_the_same_search():  # qiskit-aqua 1305
    result = solve(spy := Spy(lambda rows: list(map(rough, rows))), batched=True)
    np.testing.assert_array_equal(result.x, solve().x)
    assert len(spy.points) == result.nit + 1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_shared_key_cancels_common_noise(compiled):
    @jax.jit
    def fun(x, key):
        return jnp.sum((x - CENTRE) ** 2) + jax.random.normal(key)

    shared, independent = (
        bowl(solve(fun, np.zeros(3, np.float32), noise_key=kind, compiled=compiled).x)
        for kind in ("shared", "independent")
    )
    assert shared < 1e-4 < independent < 0.5


def traceable(x, centre=(1.0, -2.0, 0.5)):
    centre = jnp.asarray(centre)
    return jnp.sum((x - centre) ** 2) + 0.1 * jnp.sum((x - centre) ** 4)


def test_the_compiled_loop_is_the_same_search():
    def in_numpy(x):
        return np.sum((x - CENTRE) ** 2) + 0.1 * np.sum((x - CENTRE) ** 4)

    compiled, plain = solve(traceable, compiled=True, budget=84), solve(in_numpy, budget=84)
    assert compiled.x.dtype == np.float64
    np.testing.assert_allclose(compiled.x, plain.x, atol=1e-5)
    assert (compiled.nfev, compiled.message) == (84, plain.message)


def test_the_compiled_loop_maps_over_seeds():
    def one(key, x0):
        return solve(traceable, x0, key=key, compiled=True, bounds=(-1, 4))

    results = jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), 4), jnp.eye(4, 3))
    assert results.success.all()
    np.testing.assert_allclose(results.x, [[1, -1, 0.5]] * 4, atol=0.01)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_second_call_compiles_nothing(compilations, compiled):
    fun = traceable if compiled else lambda x, centre: bowl(x - centre)
    solve(fun, args=(CENTRE,), compiled=compiled)
    compilations.clear()
    solve(fun, np.ones(3), args=(2 * CENTRE,), key=1, compiled=compiled)
    assert not compilations


def test_memory_is_linear_in_a_large_dimension():
    minimizer = Minimizer(np.zeros(50_000), budget=2000, key=0)
    assert sum(array.size for array in minimizer._snapshot().values()) < 70 * 50_000


def test_a_bad_tell_changes_nothing():
    minimizer = Minimizer(np.zeros(3), budget=100, key=0)
    points = minimizer.ask()
    with pytest.raises(ValueError, match="Expected a sequence of 10"):
        minimizer.tell([1.0])
    with pytest.raises(TypeError, match="one real scalar"):
        minimizer.tell([1.0] * 9 + ["oops"])
    np.testing.assert_array_equal(minimizer.ask(), points)
    assert minimizer.nfev == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 20}, "too small to calibrate.*at least 44"),
        ({"key": None}, "key is required"),
        ({"x0": [1j, 0]}, "real and imaginary"),
        ({"x0": [np.nan]}, "finite"),
        ({"x0": []}, "empty"),
        ({"bounds": [(1, 0)] * 3}, "at most its upper"),
        ({"bounds": [(0, 1)] * 4}, "Cannot read the bounds"),
        ({"x0": [0, 0], "bounds": (np.array([0, 1]), np.array([2, 3]))}, "could be"),
        ({"scales": [1, 2]}, "do not fit x0"),
        ({"scales": 0}, "positive"),
        ({"fun": lambda x: x}, "one real scalar"),
        ({"fun": bowl, "compiled": True}, "cannot trace"),
        ({"constraints": [{"type": "eq"}]}, "only bounds"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solve(**options)
