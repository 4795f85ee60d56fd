import numpy as np
import pytest
from matplotlib.dates import date2num
from numpy.testing import assert_allclose

import probjax as pj
from probjax import plot

PROBS = np.array([[0.2, 0.3, 0.5], [0.7, 0.1, 0.2], [0, 1, 0]])


def heights(layers, x, low=0, high=1):
    """The share of the vertical line at x that lies in each layer."""
    probes = [(x, y) for y in low + (high - low) * (np.arange(100) + 0.5) / 100]
    return [layer.get_paths()[0].contains_points(probes).mean() for layer in layers]


def test_each_step_is_a_stack_of_its_probabilities_under_the_path(ax):
    times = [0, 2, 10]
    beliefs = pj.hmm.Beliefs(PROBS, 0)
    assert plot.states(beliefs, path=[2, -1, 0], times=times, names=list("abc"), ax=ax) is ax
    assert_allclose([heights(ax.collections[:3], t) for t in times], PROBS)
    strip = [heights(ax.collections[3:], t, 1.04, 1.08) for t in times]
    assert strip == [[0, 0, 1], [0, 0, 0], [1, 0, 0]]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list("cba")


def test_a_long_series_is_averaged(ax):
    plot.states(np.tile(PROBS[:2], (100_000, 1)), ax=ax)
    assert_allclose(heights(ax.collections, 777), PROBS[:2].mean(0))
    assert len(ax.collections[0].get_paths()[0]) < 10_000


def test_many_states_make_a_heat_map(ax):
    probs = np.random.default_rng(0).dirichlet(np.ones(12), 3)
    days = np.arange("2020-01-01", "2020-01-04", dtype="datetime64[D]")
    plot.states(probs, times=days, path=[0, 11, np.nan], ax=ax)
    assert_allclose(ax.collections[0].get_array(), probs.T)
    assert_allclose(ax.get_xlim() - date2num(days[0]), [-0.5, 2.5])


def test_a_single_step(ax):
    plot.states(PROBS[:1], ax=ax)
    assert_allclose(heights(ax.collections, 0), PROBS[0])


@pytest.mark.parametrize(
    ("probs", "options", "message"),
    [
        (PROBS.T, {}, "summing to 1"),
        (PROBS, {"path": [0, 1, 3]}, "from 0 to 2"),
        (PROBS, {"path": [0, 1]}, "path has shape"),
        (PROBS, {"names": ["a"]}, "names must"),
    ],
)
def test_bad_input(probs, options, message):
    with pytest.raises(ValueError, match=message):
        plot.states(probs, **options)
