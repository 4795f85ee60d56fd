import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from probjax._numerics import gamma
from probjax._numerics.words import draw_words, stream, uniform

SEEDS = draw_words(jax.random.key(0), gamma.NUM_SEEDS, 2)


@pytest.mark.parametrize("shape", [1e-3, 0.5, 3, 40, 1e4])
def test_the_series_gives_the_quantiles_of_the_raised_shape(shape):
    words = np.arange(0, 2**32, 2**18 + 1).astype(np.uint32)
    highest = np.full_like(words, 2**32 - 1)
    with jax.enable_x64():
        logs = gamma._log_gamma([words, *[highest] * 3], jnp.full(len(words), shape, float))
        logs -= jnp.log(uniform(highest)) * (1 / (shape + np.arange(3))).sum()
        levels = np.asarray(uniform(words))
    assert np.abs(special.gammainc(shape + 3, np.exp(logs)) - levels).max() < 3e-6


def test_draws_are_gamma_distributed():
    shapes = np.array([0.02, 0.3, 1, 7, 1e6], np.float32)
    logs = jax.jit(gamma.log_gamma)(SEEDS, np.repeat(shapes[:, None], 200_000, 1))
    for shape, row in zip(shapes, np.asarray(logs, float), strict=True):
        assert stats.kstest(row, stats.loggamma(float(shape)).cdf).pvalue > 1e-3


def test_streams_are_uniform_and_unrelated_to_their_neighbours_and_each_other():
    a, b = (np.asarray(stream(seed, 2**20)) for seed in SEEDS[:2])
    pairs = [(a, b), *((a[:-lag], a[lag:]) for lag in (1, 2, 16, 1024))]
    for x, y in pairs:
        assert stats.chisquare(np.bincount((x >> 26) * 64 + (y >> 26))).pvalue > 1e-3
