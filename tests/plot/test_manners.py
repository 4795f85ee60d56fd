import subprocess
import sys

import jax
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import probjax as pj
from probjax import plot

ARGUMENTS = {
    "alphas": pj.pomdp.Solution(np.eye(2), np.arange(2), 0, 0, 2, 0, True),
    "curve": [[1, 2], [2, 4]],
    "grid": ".+",
    "history": [1, 2],
    "mixture": pj.gmm.GMM([1], [0], [1]),
    "states": [[0.5, 0.5]],
    "track": ([0, 1], [1, 1]),
}


@pytest.fixture(autouse=True)
def _no_windows():
    pyplot.switch_backend("Agg")
    yield
    pyplot.close("all")


@pytest.mark.parametrize("name", plot.__all__)
def test_each_call_opens_its_own_figure_and_changes_no_setting(name):
    settings, earlier = dict(matplotlib.rcParams), pyplot.figure()
    ax = getattr(plot, name)(ARGUMENTS[name])
    assert ax.has_data()
    assert not earlier.axes
    assert dict(matplotlib.rcParams) == settings


@pytest.mark.parametrize("name", plot.__all__)
def test_a_wrong_type_is_refused_before_a_figure_is_opened(name):
    with pytest.raises(TypeError, match="but is of type MDP"):
        getattr(plot, name)(pj.mdp.MDP([[[1]]], [1], 0.5))
    with pytest.raises(TypeError, match="ax must be"):
        getattr(plot, name)(ARGUMENTS[name], ax=[])
    assert not pyplot.get_fignums()


@pytest.mark.parametrize("name", plot.__all__)
def test_a_missing_matplotlib_names_the_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        getattr(plot, name)(ARGUMENTS[name])


def test_traced_values_are_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(plot.curve, np.ones(3))


def test_importing_does_not_load_matplotlib():
    program = "import sys, probjax.plot; assert 'matplotlib' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
