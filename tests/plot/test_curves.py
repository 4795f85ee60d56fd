import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import probjax as pj
from probjax import plot
from probjax.bayes._living import Run
from probjax.rl._curve import Training
from tests.plot.marks import band_at

RUNS = np.random.default_rng(0).normal(size=(6, 4))
STEPS = np.array([10, 20, 30, 45])


def training(returns, steps=STEPS):
    return Training(returns, 2 * returns, STEPS, np.broadcast_to(steps, returns.shape), None)


def fit(history, num_iters):
    return pj.Fit(None, 0, np.array(history), np.array(num_iters), True)


def test_a_history_ends_with_the_last_iteration(ax):
    assert plot.history(fit([-np.inf, -5, -4, -4, -4], 2), ax=ax) is ax
    assert_array_equal(ax.lines[0].get_data(), [[0, 1, 2], [np.nan, -5, -4]])
    assert not ax.collections


def test_a_history_can_start_late(ax):
    plot.history([-1000, -5, -4], start=1, ax=ax)
    assert_array_equal(ax.lines[0].get_data(), [[1, 2], [-5, -4]])
    with pytest.raises(ValueError, match="from 0 to 2"):
        plot.history([-1000, -5, -4], start=3, ax=ax)


def test_fits_that_stop_early_keep_their_last_value(ax):
    batch = fit([[0, 1, 2, 2, 2], [0, 4, 4, 4, 4], [np.nan] * 5], [2, 1, -1])
    plot.history([batch, fit([0, 3], 1)], band="runs", ax=ax)
    expected = [[0, 3, 3], [0, 1, 2], [0, 4, 4], [np.nan] * 3, [0, 3, 3]]
    assert_array_equal([line.get_ydata() for line in ax.lines], expected)


@pytest.mark.parametrize("result", [training(RUNS), [training(run) for run in RUNS]])
def test_the_mean_has_students_interval(ax, result):
    assert plot.curve(result, level=0.9, ax=ax) is ax
    assert_allclose(ax.lines[0].get_data(), [STEPS, RUNS.mean(0)])
    interval = stats.ttest_1samp(RUNS, 0).confidence_interval(0.9)
    assert_allclose(band_at(ax.collections[0], STEPS), interval)


def test_the_spread_is_the_central_share_of_the_runs(ax):
    plot.curve(training(RUNS), of="rewards", band="spread", level=0.5, ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), np.median(2 * RUNS, 0))
    assert_allclose(band_at(ax.collections[0], STEPS), np.percentile(2 * RUNS, [25, 75], 0))


def test_gaps_are_left_out_point_by_point(ax):
    plot.curve([[1, np.nan, 5], [3, np.nan, np.nan]], ax=ax)
    assert_array_equal(ax.lines[0].get_data(), [[1, 2, 3], [2, np.nan, 5]])


def test_a_failed_run_does_not_move_the_steps(ax):
    plot.curve([training(RUNS[0]), training(np.full(4, np.nan), -1)], ax=ax)
    assert_array_equal(ax.lines[0].get_data(), [STEPS, RUNS[0]])


def test_the_rewards_of_each_step_are_averaged_over_periods(ax):
    rewards = np.arange(1000.0)
    plot.curve(Run(rewards, rewards < 0, None, None), ax=ax)
    expected = [np.arange(10, 1001, 10), rewards.reshape(100, 10).mean(1)]
    assert_allclose(ax.lines[0].get_data(), expected)
    assert ax.get_ylabel() == "reward per step"


def test_periods_hold_whole_episodes(ax):
    is_last = np.arange(1, 1001) % 20 == 0
    plot.curve(Run(20.0 * is_last, is_last, None, None), ax=ax)
    assert_allclose(ax.lines[0].get_data(), [np.arange(20, 1001, 20), np.ones(50)])


def test_without_an_ending_rewards_are_drawn_and_an_overlay_keeps_to_them(ax):
    plot.curve(training(RUNS).replace(episodes=0 * STEPS), ax=ax)
    plot.curve(training(RUNS), ax=ax)
    assert_allclose([line.get_ydata() for line in ax.lines], [2 * RUNS.mean(0)] * 2)
    with pytest.raises(ValueError, match="ax shows the reward per step"):
        plot.curve(training(RUNS), of="returns", ax=ax)


def test_a_gain_of_mere_rounding_looks_flat(ax):
    plot.history([-3000.0007, -3000], ax=ax)
    assert np.ptp(ax.get_ylim()) >= 1


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (training(RUNS[None]), {}, "each setting of a sweep"),
        ([training(RUNS), training(RUNS, 2 * STEPS)], {}, "different steps"),
        ([training(RUNS), training(RUNS[:, :2], STEPS[:2])], {}, "one length"),
        (Run(RUNS, None, None, None), {"of": "returns"}, "no returns"),
        ([], {}, "at least one point"),
        (RUNS, {"band": "std"}, "band must"),
        (RUNS, {"steps": [1, 2]}, "steps has shape"),
        (RUNS, {"num_points": 0}, "num_points"),
    ],
)
def test_bad_input(result, options, message):
    with pytest.raises(ValueError, match=message):
        plot.curve(result, **options)
