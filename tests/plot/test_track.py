import datetime

import numpy as np
import pandas as pd
import pytest
from matplotlib.dates import date2num
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import probjax as pj
from probjax import plot
from tests.plot.marks import band_at, squared_distances

MEANS = np.arange(12.0).reshape(4, 3)
COVS = np.arange(1, 5)[:, None, None] * np.array([[1, 0.5, 0], [0.5, 4, -1], [0, -1, 9]])
VARIANCES = np.diagonal(COVS, axis1=1, axis2=2)
SMOOTHED = pj.lds.Smoothed(MEANS, COVS, 0)
PARTICLES = pj.particle.Filtered(MEANS, VARIANCES, *[None] * 6)
DAYS = pd.date_range("2020-01-01", periods=4)


@pytest.mark.parametrize("result", [SMOOTHED, PARTICLES, (MEANS.tolist(), VARIANCES)])
def test_the_band_is_the_central_interval(ax, result):
    times, seen = [0, 1, 5, 6], pd.Series([1, None, 3, 4], dtype="Float64")
    assert plot.track(result, seen, truth=-MEANS, dims=1, times=times, level=0.9, ax=ax) is ax
    expected = stats.norm(MEANS[:, 1], np.sqrt(COVS[:, 1, 1])).interval(0.9)
    assert_allclose(band_at(ax.collections[0], times), expected)
    drawn = [line.get_ydata() for line in ax.lines]
    assert_array_equal(drawn, [MEANS[:, 1], [1, np.nan, 3, 4], -MEANS[:, 1]])


def test_the_plane_has_ellipses_from_the_first_step_to_the_last(ax):
    plot.track(SMOOTHED, MEANS[:, :2], dims=(2, 1), num_ellipses=2, ax=ax)
    assert_array_equal([line.get_xydata() for line in ax.lines], [MEANS[:, [2, 1]], MEANS[:, :2]])
    for patch, t in zip(ax.patches, [0, 3], strict=True):
        cov = COVS[t][np.ix_([2, 1], [2, 1])]
        distances = squared_distances(patch.get_xy(), MEANS[t, [2, 1]], cov)
        assert_allclose(distances, stats.chi2(2).ppf(0.95))


def test_a_singular_covariance_is_a_segment(ax):
    plot.track(([[0, 0], [0, 0]], [[[1, 2], [2, 4]], [[1, 0], [0, 0]]]), dims=(0, 1), ax=ax)
    slanted, flat = (patch.get_xy() for patch in ax.patches)
    assert_allclose(slanted[:, 1], 2 * slanted[:, 0])
    assert not flat[:, 1].any()


@pytest.mark.parametrize(
    "times",
    [
        DAYS,
        pd.Series(DAYS.tz_localize("UTC")),
        DAYS.to_period(),
        [datetime.date(2020, 1, day) for day in range(1, 5)],
    ],
)
def test_dates(ax, times):
    plot.track(SMOOTHED, times=times, ax=ax)
    assert_array_equal(ax.lines[0].get_xydata()[:, 0], date2num(DAYS))


def test_a_long_series_is_thinned_but_keeps_its_spikes_and_gaps(ax):
    means = np.zeros(300_007)
    means[123_457], means[-2], means[1000:9000] = 5, -7, np.nan
    plot.track((means, np.ones_like(means)), means, ax=ax)
    for line in ax.lines:
        assert len(line.get_xdata()) < 30_000
        assert (np.nanmin(line.get_ydata()), np.nanmax(line.get_ydata())) == (-7, 5)
    assert len(ax.collections[0].get_paths()) == 2


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (SMOOTHED, {"observations": [1, 2]}, r"observations has shape \(2,\)"),
        (SMOOTHED, {"truth": MEANS[:, :2], "dims": 2}, "truth has shape"),
        (SMOOTHED, {"times": [3, 2, 1, 0]}, "rising"),
        (SMOOTHED, {"times": range(4), "dims": (0, 1)}, "no time axis"),
        (SMOOTHED, {"num_ellipses": -1}, "num_ellipses"),
        ((MEANS[None], COVS[None]), {}, "index a batch"),
        ((MEANS, -COVS), {}, "semi-definite"),
    ],
)
def test_bad_input(result, options, message):
    with pytest.raises(ValueError, match=message):
        plot.track(result, **options)


def test_a_structured_state_is_refused_with_advice():
    with pytest.raises(TypeError, match="one part"):
        plot.track(PARTICLES.replace(means={"x": MEANS}))
