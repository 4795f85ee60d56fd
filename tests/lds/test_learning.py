import jax
import numpy as np
import pytest
from hypothesis import given
from statsmodels.datasets import nile

import probjax as pj
from probjax import lds
from tests.models import random_lds
from tests.reference.lds import em_step, kalman_filter
from tests.support import as_numpy, assert_close, seeds, with_gaps

NOISES = ("transition_cov", "emission_cov")


@pytest.mark.old_jax
@pytest.mark.parametrize("start", [(1, 1), (1e3, 1e4), (1e5, 1e2), (1e12, 1e12)])
def test_em_finds_the_published_variances_of_the_nile(start):
    flow, model = nile.load_pandas().data["volume"], lds.LDS(0, 1e7, 1, start[0], 1, start[1])
    result = lds.em(model, flow, learn=NOISES).model
    got = result.emission_cov.item(), result.transition_cov.item()
    assert got == pytest.approx((15099, 1469.1), rel=1e-3)
    assert (result.initial_cov.item(), result.transition.item()) == (1e7, 1)


@given(seeds)
def test_a_step_on_a_padded_weighted_batch_equals_the_textbook_one(seed):
    rng = np.random.default_rng(seed)
    model = random_lds(rng, 3, 2, 1)
    model = model.replace(initial_cov=model.initial_cov * 10.0 ** rng.choice([0, 6]))
    y, u = rng.normal(size=(6, 50, 2)), rng.normal(size=(6, 50, 1))
    y[:, 3::7] = np.nan
    lengths, weights = rng.choice([0, 9, 30, 50], 6), rng.integers(0, 3, 6)
    lengths[0], weights[0] = 40, 2
    used = [(i, n) for i, n in enumerate(lengths) for _ in range(weights[i]) if n]
    want = em_step(as_numpy(model), *([x[i, :n] for i, n in used] for x in (y, u)))

    y[np.arange(50) >= lengths[:, None]] = u[np.arange(50) >= lengths[:, None]] = np.inf
    halves = [weights * (np.arange(6) % 2 == i) + (np.arange(6) == 0) * (i - 0.5) for i in (0, 1)]
    stats = sum(lds.e_step(model, y, u, lengths=lengths, weights=w) for w in halves)
    assert_close(lds.m_step(model, stats), want, 5e-4)


def test_sequences_of_one_length_and_sequences_in_many_windows_add_up():
    rng = np.random.default_rng(0)
    model, y = random_lds(rng, 2, 2), rng.normal(size=(5, 2100, 2))
    model = model.replace(emission_offset=rng.normal(size=(2100, 2)))
    whole = lds.e_step(model, y)
    assert_close(lds.e_step(model, y, lengths=[2100] * 5), whole, 1e-4)
    want = sum(kalman_filter(as_numpy(model), series)[2] for series in y)
    assert float(whole.log_likelihood) == pytest.approx(want, rel=1e-5)


@given(seeds)
def test_em_never_lowers_the_likelihood_in_any_units_and_ends_at_its_own(seed):
    rng = np.random.default_rng(seed)
    units = 2.0 ** rng.integers(-25, 25, 2)
    y = np.array(lds.sample(jax.random.key(seed), random_lds(rng, 2, 2), 300)[1], float)
    y, start = with_gaps(rng, y, 0.2), random_lds(rng, 2, 2)
    start = start.replace(
        emission=start.emission * units[:, None],
        emission_cov=start.emission_cov * np.outer(units, units),
    )
    result = lds.em(start, y * units, tol=1e-4)
    assert np.diff(result.history).min() > -4e-3
    want = kalman_filter(as_numpy(result.model), y * units)[2]
    assert float(result.log_likelihood) == pytest.approx(want, abs=1e-2)


def test_an_exactly_observed_autoregression_far_from_zero_gives_least_squares():
    true = lds.LDS([0, 0], np.eye(2), [[1.2, -0.5], [1, 0]], np.diag([1, 0]), [[1, 0]], [[0]])
    y = np.float32(lds.sample(jax.random.key(0), true, 300)[1][:, 0] + 1e4).astype(float)
    start = true.replace(initial_mean=y[1::-1], initial_cov=np.zeros((2, 2)))
    start = start.replace(transition=[[0.5, 0.5], [1, 0]])
    learn = "transition", "transition_offset", "transition_cov"
    result = lds.em(start, y[1:], learn=learn).model
    centred = y - 1e4
    design = np.column_stack([centred[1:-1], centred[:-2], np.ones(298)])
    factors, squares, *_ = np.linalg.lstsq(design, centred[2:])
    assert_close(result.transition, np.array([factors[:2], [1, 0]]), 1e-3)
    assert_close(result.transition_cov, np.diag([squares[0] / 298, 0]), 1e-3)


def test_fit_does_at_least_as_well_as_the_truth_on_a_ragged_batch_with_controls():
    rng = np.random.default_rng(0)
    true = random_lds(rng, 2, 3, 1).replace(transition_offset=None)
    u = rng.normal(size=(3, 300, 1))
    y = [np.array(lds.sample(jax.random.key(i), true, 300, u[i])[1], float) for i in range(3)]
    y = [with_gaps(rng, series[:n], 0.1) for series, n in zip(y, (300, 100, 200), strict=True)]
    batch, lengths = pj.pad(y)
    result = lds.fit(jax.random.key(0), batch, 2, controls=u, lengths=lengths)
    want = sum(kalman_filter(as_numpy(true), *pair)[2] for pair in zip(y, u, strict=True))
    assert want < result.log_likelihood < want + 30


def noisy_waves(seed, count, length):
    rng = np.random.default_rng(seed)
    phases = rng.uniform(0, 2 * np.pi, (count, 1))
    return (np.sin(np.arange(length) + phases) + 0.1 * rng.normal(size=(count, length)))[..., None]


@pytest.mark.parametrize("weights", [[1, 0, 0], [1, 1, 0]])
def test_a_fit_to_too_few_sequences_converges_and_suits_a_new_one(weights):
    for seed in range(8):
        waves = noisy_waves(seed, 3, 200)
        result = lds.fit(jax.random.key(0), waves, 2, weights=weights)
        assert result.converged
        assert np.diff(result.history).min() > -1e-3
        # Knowing the wave exactly would give 177, with a standard deviation of 10.
        assert kalman_filter(as_numpy(result.model), waves[2])[2] > 120


def test_a_fit_to_one_sequence_with_controls_has_standardised_states():
    rng = np.random.default_rng(0)
    true, u = random_lds(rng, 2, 3, 1), rng.normal(size=(300, 1))
    y = np.array(lds.sample(jax.random.key(0), true, 300, u)[1], float)
    result = lds.fit(jax.random.key(0), y, 2, controls=u)
    want = kalman_filter(as_numpy(true), y, u)[2]
    assert want < result.log_likelihood < want + 30
    states = lds.smooth(result.model, y, u)
    assert np.abs(np.mean(states.means, 0)).max() < 0.02
    assert_close(np.cov(states.means.T, bias=True) + states.covs.mean(0), np.eye(2), 0.02)


def test_plain_iterations_on_a_short_trend_stay_finite_and_level():
    for seed in (4, 5, 6, 18):
        rng = np.random.default_rng(seed)
        y = np.cumsum(0.3 + 0.2 * rng.normal(size=50)) + rng.normal(size=50)
        history = lds.fit(jax.random.key(0), y, 2, tol=0).history
        assert history[-1] > history.max() - 0.1


def test_a_constant_repeated_or_noiseless_column_does_not_stop_the_fit():
    walk = np.array(lds.sample(jax.random.key(0), lds.LDS(0, 1, 0.9, 1, 1, 1), 500)[1][:, 0])
    for other in (0 * walk, 0 * walk + 5, 2 * walk, np.sin(np.arange(500))):
        result = lds.fit(jax.random.key(0), np.column_stack([walk, other]), 3, tol=1e-3)
        alone = kalman_filter(as_numpy(result.model), np.column_stack([walk, np.nan * other]))[2]
        want = kalman_filter(
            as_numpy(lds.LDS([0], [[1]], [[0.9]], [[1]], [[1]], [[1]])), walk[:, None]
        )[2]
        assert np.isfinite(result.log_likelihood)
        assert alone > want - 10


def test_em_refuses_to_replace_a_time_varying_field():
    model = lds.LDS(0, 1, np.ones((4, 1, 1)), 1, 1, np.ones((5, 1, 1)))
    for learn in (None, "transition", "emission"):
        with pytest.raises(ValueError, match=r"varies with time.*maximize"):
            lds.em(model, np.ones(5), learn=learn)
