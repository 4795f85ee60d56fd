import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import probjax as pj
from probjax import plot
from tests.plot.marks import squared_distances

FULL = np.array([[2, -1, 0.9], [-1, 3, 0], [0.9, 0, 1]])
PAIR = pj.gmm.GMM([0.5, 0.5], [[0, 0], [10, 0]], [1, 1])


@pytest.mark.parametrize(
    ("covs", "full"), [(FULL, FULL), ([2, 3, 1], np.diag([2, 3, 1])), (4, 4 * np.eye(3))]
)
def test_an_ellipse_is_the_level_set_of_the_chosen_marginal(ax, covs, full):
    fit = pj.Fit(pj.gmm.GMM([1], [[1, 2, 3]], [covs]), 0, [0], 0, True)
    assert plot.mixture(fit, dims=(2, 0), level=0.8, ax=ax) is ax
    outline = ax.lines[0].get_xydata()
    distances = squared_distances(outline, [3, 1], full[np.ix_([2, 0], [2, 0])])
    assert_allclose(distances, stats.chi2(2).ppf(0.8), rtol=1e-5)
    assert_allclose(outline[:-1].mean(0), [3, 1])


@pytest.mark.parametrize("units", [(1e15, 1e15), (1e-15, 1e-15), (1e15, 1e-15)])
def test_units_only_scale_the_picture(ax, units):
    model = pj.gmm.GMM([1], [[0, 0]], [FULL[:2, :2] * np.outer(units, units)])
    plot.mixture(model, ax=ax)
    distances = squared_distances(ax.lines[0].get_xydata() / units, 0, FULL[:2, :2])
    assert_allclose(distances, stats.chi2(2).ppf(0.95), rtol=1e-5)
    assert 4 < ax.get_ylim()[1] / units[1] < 5


def test_points_take_their_components_colour_and_gaps_are_left_out(ax):
    plot.mixture(PAIR, [[9, 1], [1, None], [0, 2]], label="fit", ax=ax)
    dots = {line.get_color(): line.get_xydata().tolist() for line in ax.lines[:2]}
    assert dots == {"C0": [[0, 2]], "C1": [[9, 1]]}
    assert ax.get_legend_handles_labels()[1] == ["fit"]


def test_a_density_resolves_a_narrow_component(ax):
    plot.mixture(pj.gmm.GMM([0.75, 0.25], [0, 1], [4, 1e-8]), [0, 1, np.nan, 2], ax=ax)
    x, y = ax.lines[0].get_data()
    assert_allclose(y, 0.75 * stats.norm(0, 2).pdf(x) + 0.25 * stats.norm(1, 1e-4).pdf(x), 1e-5)
    assert np.trapezoid(y, x) == pytest.approx(1, abs=0.02)


def test_an_hmms_states_count_as_equally_likely(ax):
    parts = [pj.gmm.GMM([0.5, 0.5], [mean, mean], [1, 1]) for mean in (0, 3)]
    for emission in (pj.hmm.Gaussian([0, 3], [1, 1]), pj.hmm.Mixture(parts)):
        plot.mixture(pj.hmm.HMM([1, 0], np.eye(2), emission), ax=ax)
        x, y = ax.lines[-1].get_data()
        assert_allclose(y, (stats.norm.pdf(x) + stats.norm.pdf(x - 3)) / 2)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (PAIR, {"dims": (0, 2)}, "dims must"),
        (PAIR, {"dims": (1, 1)}, "dims must"),
        (PAIR, {"dims": 0.5}, "dims must"),
        (PAIR, {"level": 95}, "level must"),
        (PAIR, {"x": np.zeros((4, 3))}, r"x has shape \(4, 3\)"),
        (PAIR, {"x": [[0, np.inf]]}, "x has inf"),
        (PAIR.replace(weights=[[0.5, 0.5]]), {}, "index a batch"),
        (PAIR.replace(covs=[1, np.nan]), {}, "NaN"),
        (PAIR.replace(covs=[[[1, 2], [2, 1]]] * 2), {}, "semi-definite"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(ValueError, match=message):
        plot.mixture(model, **options)
