import jax
import numpy as np
import pytest

from probjax import gmm
from tests.models import random_gmm


@pytest.mark.parametrize("start", ["given", "k-means"])
def test_em_on_four_million_points_needs_little_beyond_the_data(start):
    model, key = random_gmm(np.random.default_rng(0), 64, 8), jax.random.key(0)
    run = jax.jit(lambda x: gmm.em(model, x) if start == "given" else gmm.fit(key, x, 64))
    x = jax.ShapeDtypeStruct((4_000_000, 8), np.float32)
    sizes = run.lower(x).compile().memory_analysis()
    assert sizes.temp_size_in_bytes + sizes.output_size_in_bytes <= 1.5 * x.size * 4
