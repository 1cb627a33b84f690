import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from support import assert_mean, flat, outputs

import shbjax
from shbjax._base import draws, keys
from shbjax._base.normal import to_normal

Z = {"a": jnp.arange(1.0, 7.0).reshape(2, 3) / 4, "b": jnp.array([-1.0, 0.5, 2.0]), "c": 0.7}
D, SIGMA = 10, 0.5
SIGNAL, NOISE = float(jnp.sum(flat(Z) ** 2)), D * SIGMA**2


@pytest.mark.parametrize(
    ("blocks", "excess"),  # Lemma 4: the variance is excess * |z|^2 + (1 + excess) * E|noise|^2
    [
        (shbjax.SingleCoordinate(), D - 1),
        (shbjax.MultiCoordinate(4), (D - 1) / 4),  # an erratum: the paper prints D - 1
        (shbjax.Bernoulli(0.2), 0.8 / 0.2),
        (shbjax.ContiguousBlock(4), D / 4 - 1),
        (shbjax.RandomLeaves(1), 3 - 1),
        (shbjax.RandomLeaves(2), 3 / 2 - 1),
    ],
)
def test_lemma_4(blocks, excess):
    chain = optax.chain(
        shbjax.gradient_noise(key=3, stddev=SIGMA), shbjax.block_update(blocks, key=3)
    )
    samples = outputs(chain, Z, 40_000)
    assert_mean(samples, flat(Z))
    assert_mean(((samples - flat(Z)) ** 2).sum(axis=1), excess * SIGNAL + (1 + excess) * NOISE)


def weights(blocks, tree, count):
    return outputs(shbjax.block_update(blocks, key=0), jax.tree.map(jnp.ones_like, tree), count)


def test_blocks_span_the_tree_as_one_vector():
    single = weights(shbjax.SingleCoordinate(), Z, 200)
    assert ((single != 0).sum(axis=1) == 1).all()
    multi = weights(shbjax.MultiCoordinate(4), Z, 200) * 4 / D
    np.testing.assert_allclose(multi.sum(axis=1), 4, rtol=1e-6)
    assert multi.max() > 1.5  # with replacement
    windows = {tuple(row != 0) for row in weights(shbjax.ContiguousBlock(3), Z, 200)}
    assert windows == {tuple(np.roll(np.arange(D) < 3, shift)) for shift in range(D)}
    leaves = {tuple(np.flatnonzero(row)) for row in weights(shbjax.RandomLeaves(), Z, 50)}
    assert leaves == {(0, 1, 2, 3, 4, 5), (6, 7, 8), (9,)}


@pytest.mark.parametrize("rate", [1.0, 0.999, 0.5, 0.2, 1 / 3, 0.06, 1e-3, 3e-5])
def test_a_bernoulli_rate_is_not_rounded(rate):
    drawn = weights(shbjax.Bernoulli(rate), jnp.ones((10, 9999)), 100)
    np.testing.assert_allclose(drawn[drawn != 0], 1 / rate, rtol=1e-6)
    assert scipy.stats.binomtest(np.count_nonzero(drawn), drawn.size, rate).pvalue > 1e-4


def test_masks_and_signs_are_independent_across_coordinates_leaves_and_steps():
    tree = [jnp.ones(70), jnp.ones((2, 33)), jnp.ones((2, 33)), jnp.ones(5)]
    spsa = shbjax.estimate_gradient(shbjax.SPSA(1.0), key=0, value_fn=lambda p: p[3][0])
    signs = np.delete(outputs(spsa, tree, 5000), -5, axis=1)
    noise = outputs(shbjax.gradient_noise(key=0, stddev=1.0), tree, 5000)
    drawn = np.hstack([weights(shbjax.Bernoulli(0.5), tree, 5000), signs, noise])
    correlation = np.corrcoef(np.hstack([drawn[1:], drawn[:-1]]).T)
    np.fill_diagonal(correlation, 0)
    assert abs(correlation).max() < 5.8 / np.sqrt(5000)


@pytest.mark.parametrize("shape", [(1001 * 8,), (1027,), (300, 5), (40, 6, 7)])
def test_long_vectors_and_narrow_matrices_use_each_bit_once(shape):
    drawn = weights(shbjax.Bernoulli(0.5), [jnp.ones(3), jnp.ones(shape), jnp.ones(shape)], 64)
    assert np.unique(drawn, axis=1).shape == drawn.shape  # no two share their 64 draws
    assert scipy.stats.binomtest(np.count_nonzero(drawn), drawn.size, 0.5).pvalue > 1e-4


@pytest.mark.parametrize("blocks", [shbjax.ContiguousBlock(3), shbjax.Bernoulli(0.5)], ids=str)
def test_many_leaves_draw_as_few_do(blocks):
    many, few = (weights(blocks, [jnp.ones(size)] * (384 // size), 50) for size in (32, 192))
    np.testing.assert_array_equal(many, few)


def test_one_of_many_leaves_is_chosen():
    drawn = weights(shbjax.RandomLeaves(), [1.0] * 12, 200)
    np.testing.assert_allclose(np.unique(drawn, axis=0), 12 * np.eye(12)[::-1], rtol=1e-6)


@pytest.mark.parametrize("count", [255, 256])
def test_one_coordinate_can_be_drawn_many_times(count):
    np.testing.assert_allclose(weights(shbjax.MultiCoordinate(count), jnp.ones(1), 1), 1, 1e-6)


def test_coordinates_are_uniform_near_the_limit_of_their_number():
    stop = (
        3 * 2**29 + 65_521
    )  # a 32-bit remainder would make the low two thirds 1.5 times as likely
    source = keys.stream(keys.key_data(0), keys.Tag.MASK, 0)
    drawn = np.asarray(draws.integers(source, (60_000,), stop), np.int64)
    words = np.asarray(jax.random.key_data(jax.random.split(source.generator(), 60_000))).tolist()
    assert drawn.tolist() == [(high * 2**32 + low) * stop >> 64 for high, low, *_ in words]
    for bins in drawn * 6 // stop, drawn % 6:
        assert scipy.stats.chisquare(np.bincount(bins, minlength=6)).pvalue > 1e-3


def test_the_rate_follows_its_schedule():
    drawn = weights(shbjax.Bernoulli(lambda t: 1 / (t + 1)), jnp.ones(100_000), 4)
    np.testing.assert_allclose((drawn != 0).mean(axis=1), [1, 1 / 2, 1 / 3, 1 / 4], atol=0.006)
    np.testing.assert_allclose(drawn.max(axis=1), [1, 2, 3, 4], rtol=1e-6)


def test_unselected_coordinates_only_coast():  # optax 159
    optimizer = optax.chain(
        shbjax.block_update(shbjax.SingleCoordinate(), key=0), shbjax.heavy_ball(0.1, 0.5)
    )
    moves = outputs(optimizer, jnp.ones(8), 6)
    kicks = moves - 0.5 * np.vstack([np.zeros(8), moves[:-1]])
    np.testing.assert_allclose(np.sort(kicks), [[-0.8] + [0] * 7] * 6, atol=1e-6)


def test_the_noise_is_gaussian_to_the_tails():
    noise = outputs(shbjax.gradient_noise(key=0, stddev=2.0), jnp.zeros((7, 1001)), 300) / 2
    assert scipy.stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    beyond = int((abs(noise) > 4).sum())
    assert scipy.stats.binomtest(beyond, noise.size, 2 * scipy.stats.norm.sf(4)).pvalue > 1e-3


def test_noise_levels_follow_their_schedules():
    grads = [jnp.full(30_000, 3.0), jnp.zeros(20_000)]
    noise = outputs(shbjax.gradient_noise(key=0, snr_db=lambda t: 20 * t - 20), grads, 3)
    ratios = np.linalg.norm(flat(grads)) / np.linalg.norm(noise - flat(grads), axis=1)
    np.testing.assert_allclose(ratios, [0.1, 1, 10], rtol=0.015)
    noise = outputs(shbjax.gradient_noise(key=0, stddev=lambda t: t), grads, 3) - flat(grads)
    np.testing.assert_allclose(noise.std(axis=1), [0, 1, 2], rtol=0.015)


def test_every_kind_of_key_gives_the_same_draws():
    def draw(key):
        return outputs(shbjax.gradient_noise(key=key, stddev=1.0), jnp.zeros(3), 2)

    for key in jax.random.key(7), jax.random.PRNGKey(7), np.int64(7), jnp.array(7):
        np.testing.assert_array_equal(draw(key), draw(7))
    assert (draw(8) != draw(7)).all()
    assert (draw(jax.random.key(1, impl="rbg")) != draw(jax.random.key(2, impl="rbg"))).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: shbjax.Bernoulli(0), r"rate must be in \(0, 1\]"),
        (lambda: shbjax.Bernoulli(20), "0.2 for 20%"),
        (lambda: shbjax.MultiCoordinate(0), "at least 1"),
        (lambda: shbjax.MultiCoordinate(2.5), "Python int"),
        (lambda: weights(shbjax.ContiguousBlock(11), Z, 1), "smaller size"),
        (lambda: weights(shbjax.RandomLeaves(4), Z, 1), "smaller count"),
        (lambda: shbjax.block_update(0.2, key=0), r"Bernoulli\(0.2\)"),
        (lambda: shbjax.block_update(shbjax.Bernoulli(1), key=None), "key is required"),
        (lambda: shbjax.gradient_noise(key=0), "exactly one"),
        (lambda: shbjax.gradient_noise(key=0, snr_db=1, stddev=1), "exactly one"),
        (lambda: shbjax.gradient_noise(key=0, stddev=-1), ">= 0"),
        (lambda: shbjax.gradient_noise(key=jax.random.split(jax.random.key(0)), stddev=1), "vmap"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_normals_are_the_quantiles_of_their_words():
    tails = np.arange(2**12) << 8
    words = np.concatenate([np.arange(-(2**31), 2**31, 9973), tails - 2**31, 2**31 - 1 - tails])
    exact = scipy.special.ndtri(((words >> 8) + 0.5) / 2**24 + 0.5)
    np.testing.assert_allclose(to_normal(words.astype(np.uint32)), exact, rtol=1e-6)
