import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from probjax._numerics import words

pytestmark = pytest.mark.old_jax
KEY = jax.random.key(0)
EXTREMES = np.array([0, 2**32 - 1], np.uint32)


def test_a_word_depends_only_on_the_key_the_step_and_the_place():
    seed = words.seed_of(KEY)
    block = np.asarray(words.words_at(seed, jnp.arange(100), 5))
    assert block.shape == (5, 100)
    assert len(np.unique(block)) == block.size
    np.testing.assert_array_equal(words.words_at(seed, jnp.arange(60, 100), 5), block[:, 60:])
    np.testing.assert_array_equal(words.words_at(seed, 7, 5), block[:, 7])
    assert words.words_at(seed, jnp.arange(3), 0).shape == (0, 3)
    assert not np.isin(block, jax.random.key_data(jax.random.split(KEY, 100))).any()


def test_every_kind_of_key_gives_words():
    drawn = words.draw_words(KEY, 2, 3)
    np.testing.assert_array_equal(words.draw_words(jax.random.PRNGKey(0), 2, 3), drawn)
    others = [words.draw_words(jax.random.key(seed, impl="rbg"), 2, 3) for seed in (0, 1)]
    assert len(np.unique([drawn, *others])) == 18
    np.testing.assert_array_equal(words.seed_of(words.as_key(drawn[0, :2])), drawn[0, :2])


def test_draws_have_their_distributions():
    drawn = words.words_at(words.seed_of(KEY), jnp.arange(20_000), 3)
    assert stats.kstest(words.uniform(drawn).ravel(), "uniform").pvalue > 1e-3
    assert stats.kstest(words.normal(drawn).ravel(), "norm").pvalue > 1e-3
    first, second, third = np.asarray(words.below(drawn, 3))
    assert stats.chisquare(np.bincount(9 * first + 3 * second + third)).pvalue > 1e-3
    assert stats.chisquare(np.bincount(3 * first[::2] + first[1::2])).pvalue > 1e-3


def test_the_extreme_words_stay_in_range_in_either_precision(float64):
    for dtype in (jnp.float32, jnp.float64):
        assert words.uniform(EXTREMES, dtype).tolist() == [2.0**-24, 1 - 2.0**-24]
        edge = stats.norm.ppf(2.0**-24)
        np.testing.assert_allclose(words.normal(EXTREMES, dtype), [edge, -edge], rtol=1e-5)
    assert words.below(EXTREMES, 7).tolist() == [0, 6]


def test_whole_numbers_are_exact_on_a_mesh():
    drawn, stops = np.random.default_rng(0).integers(2**32, size=(2, 1000), dtype=np.uint64)
    drawn[0], stops = 2**32 - 1, stops // 2
    with jax.set_mesh(jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])):
        got = words.below(drawn.astype(np.uint32), stops.astype(np.uint32))
    np.testing.assert_array_equal(got, drawn * stops >> 32)
