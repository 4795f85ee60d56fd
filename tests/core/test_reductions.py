import jax
import numpy as np
import pytest

from probjax._core.reductions import everywhere, extremes, largest

SHAPES = [(), (1,), (33,), (7, 5, 3), (100_003,)]


@pytest.mark.old_jax
@pytest.mark.parametrize("shape", SHAPES)
def test_reductions_match_numpy_with_one_odd_entry_anywhere(shape):
    rng = np.random.default_rng(0)
    reduce = jax.jit(lambda x: (*extremes(x), largest(x), everywhere(abs(x) < 10)))
    for odd in (0, -50, 50, np.inf, -np.inf, np.nan):
        for place in (0, np.prod(shape, dtype=int) // 2, -1):
            x = np.array(rng.normal(size=shape), np.float32)
            x.flat[place] = odd
            want = x.min(), x.max(), abs(x).max(), (abs(x) < 10).all()
            np.testing.assert_array_equal(reduce(x), want)


def test_members_of_a_batch_are_reduced_apart_and_nothing_holds_everywhere():
    x = np.float32([[[1, -3]], [[2, 0]]])
    assert jax.vmap(largest)(x).tolist() == [3, 2]
    assert jax.vmap(everywhere)(x >= 0).tolist() == [False, True]
    assert everywhere(np.zeros((0, 3), bool))
