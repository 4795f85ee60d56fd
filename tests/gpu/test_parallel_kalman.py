import jax
import numpy as np
import pytest

from probjax import lds
from tests.lds.test_smoother import TREND, assert_beliefs_match
from tests.models import random_lds
from tests.reference.lds import rts_smoother
from tests.support import (
    as_numpy,
    assert_close,
    assert_expected,
    derivatives,
    each_case,
    moved,
    with_gaps,
)


def variances(track):
    return np.diagonal(track.covs, 0, 1, 2)


@each_case("lds_*")
def test_hard_cases(no_fallback, case):
    fields = dict(case["input"])
    y = np.array(fields.pop("observations"), float)
    past, whole = (f(lds.LDS(**fields), y, method="parallel") for f in (lds.filter, lds.smooth))
    assert_expected(
        case,
        log_likelihood=past.log_likelihood,
        filtered_means=past.means,
        filtered_variances=variances(past),
        smoothed_means=whole.means,
        smoothed_variances=variances(whole),
    )


@pytest.mark.old_jax
def test_time_varying_fields_gaps_and_controls_match_the_reference(no_fallback):
    rng = np.random.default_rng(0)
    steps = [random_lds(rng, 3, 2, 1) for _ in range(101)]
    model = jax.tree.map(lambda *xs: np.stack(xs), *steps)
    model = model.replace(initial_mean=steps[0].initial_mean, initial_cov=steps[0].initial_cov)
    y, u = with_gaps(rng, rng.normal(size=(101, 2)), 0.3), rng.normal(size=(101, 1))
    track = lds.smooth(model, y, u, method="parallel")
    assert_close(track, rts_smoother(as_numpy(model), y, u), 1e-5)


def test_vague_priors_long_gaps_and_large_offsets_lose_no_digits(no_fallback):
    y, step = np.random.default_rng(0).normal(size=(1501, 1)), np.arange(1501)[:, None]
    gap = np.where((step > 300) & (step < 900), np.nan, y)
    # A float32 mean of 1,000 is itself rounded by 1e-4 of these deviations.
    for readings, tolerance in (y, 5e-5), (gap, 1.2e-4), (y + 1000, 5e-4):
        readings = np.float32(readings).astype(float)
        want = rts_smoother(as_numpy(TREND), readings)
        assert_beliefs_match(lds.smooth(TREND, readings, method="parallel"), *want[:2], tolerance)


def test_a_model_whose_stretches_do_not_compose_gets_the_sequential_result():
    # Given the state before it, this reading has no noise at all.
    exact = TREND.replace(initial_cov=np.eye(2), transition_cov=np.diag([0, 1]), emission_cov=[[0]])
    y = np.random.default_rng(0).normal(size=40)
    got = jax.jit(lambda y: lds.filter(exact, y, method="parallel"))(y)
    want = lds.filter(exact, y, method="sequential")
    assert_close((got.means, got.covs), (want.means, want.covs), 1e-6)
    np.testing.assert_allclose(got.means[1:, 1], np.diff(y), atol=1e-5)


def test_a_derivative_whose_stretches_overflow_is_the_sequential_one():
    def last(noise, method):
        stable = np.diag([1.0, 0])
        model = lds.LDS([0, 0], stable, np.diag([0.9, 1.5]), stable, [[1, 0]], noise * np.eye(1))
        return lds.filter(model, np.ones(600), method=method).means[-1, 0]

    assert_close(*(jax.grad(last)(1.0, method) for method in ("parallel", "sequential")), 1e-6)


def test_derivatives_equal_the_sequential_ones(no_fallback, float64):
    rng = np.random.default_rng(0)
    model, direction = random_lds(rng, 2, 2), random_lds(rng, 2, 2)
    y = with_gaps(rng, rng.normal(size=(50, 2)), 0.3)

    def slopes(method):
        def total(t):
            return lds.log_likelihood(moved(model, direction, t), y + t, method=method)

        def beliefs(model, y):
            track = lds.smooth(model, y, method=method)
            return track.means[:, 0].sum() + track.covs[:, 0, 1].sum()

        return derivatives(total), jax.jit(jax.grad(beliefs, (0, 1)))(model, y)

    assert_close(slopes("parallel"), slopes("sequential"), 1e-9)


def test_batches_equal_the_sequential_ones(no_fallback):
    rng = np.random.default_rng(0)
    model, y = random_lds(rng, 2, 1, 1), with_gaps(rng, rng.normal(size=(3, 40, 1)), 0.2)

    def results(method):
        totals = jax.vmap(lambda y: lds.log_likelihood(model, y, method=method))(y)
        return totals, lds.e_step(model, y, lengths=[40, 7, 25], method=method)

    assert_close(results("parallel"), results("sequential"), 2e-5)
