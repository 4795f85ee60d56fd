import numpy as np
import pytest
from numpy.testing import assert_allclose

import probjax as pj
from probjax import plot


def solution(vectors, actions, count=None):
    return pj.pomdp.Solution(
        np.array(vectors), np.array(actions), 0, 0, count or len(actions), 0, 1
    )


@pytest.mark.parametrize(("seed", "unit"), [(0, 1), (1, 1e30), (2, 1e-30), (3, 1), (4, 1), (5, 1)])
def test_the_envelope_is_the_best_vector_at_every_belief(ax, seed, unit):
    rng = np.random.default_rng(seed)
    # Whole numbers make ties and parallel lines.
    vectors = unit * np.round(10 * np.sqrt(rng.dirichlet(np.ones(3), 30)))
    actions = rng.integers(3, size=30)
    assert plot.alphas(solution(vectors, actions), states=(2, 0), ax=ax) is ax
    covered = 0
    for line in ax.lines:
        pieces = line.get_xydata().reshape(-1, 3, 2)[:, :2]
        x, y = pieces.reshape(-1, 2).T
        values = np.outer(1 - x, vectors[:, 2]) + np.outer(x, vectors[:, 0])
        assert_allclose(y, values.max(1))
        assert_allclose(y, values[:, actions == int(line.get_label()[-1])].max(1))
        covered += np.diff(pieces[..., 0]).sum()
    assert covered == pytest.approx(1)


def test_padding_is_left_out_and_the_view_follows_the_envelope(ax):
    tiger = solution([[-1, -1], [-100, 10], [10, -100], [-1, -1]], [0, 1, 2, 0], 3)
    plot.alphas(tiger, names=["listen", "left", "right"], ax=ax)
    assert len(ax.collections[0].get_segments()) == 3
    assert ax.lines[0].get_label() == "listen"
    assert_allclose(ax.lines[0].get_xdata()[:2], [0.1, 0.9])
    assert ax.get_ylim()[0] > -3


def test_an_overlay_has_one_label(ax):
    plot.alphas(solution([[0, 1], [1, 0]], [0, 1]), color="k", label="bound", ax=ax)
    assert ax.get_legend_handles_labels()[1] == ["bound"]


@pytest.mark.parametrize("states", [None, 1, (0, 3), (1, 1)])
def test_more_states_need_a_pair(states):
    with pytest.raises(ValueError, match="states must"):
        plot.alphas(solution([[1, 2, 3]], [0]), states=states)
