import numpy as np
import pytest
from hypothesis import given
from scipy.linalg import expm, solve_continuous_lyapunov

from probjax.lds import discretize
from tests.support import assert_close, derivatives, differences, random_cov, seeds


def van_loan(drift, cov, dt):
    size = len(drift)
    block = expm(np.block([[drift, cov], [0 * cov, -drift.T]]) * dt)
    return block[:size, :size], block[:size, size:] @ block[:size, :size].T


@given(seeds)
def test_random_models_match_scipy_in_any_units(seed):
    rng = np.random.default_rng(seed)
    drift, cov, dts = rng.normal(size=(3, 3)), random_cov(rng, 3, 1), rng.uniform(0, 3, 4)
    s, second = 10.0 ** rng.integers(-6, 7, (3, 1)), 10.0 ** rng.integers(-6, 7)
    results = discretize(drift * s / s.T / second, cov * s * s.T / second, dts * second)
    for transition, noise, dt in zip(*map(np.asarray, results), dts, strict=True):
        assert (noise == noise.T).all()
        assert_close((transition / s * s.T, noise / s / s.T), van_loan(drift, cov, dt), 1e-5)


def test_every_entry_of_a_chain_of_integrators_is_accurate():
    dts = np.array([0, 1e-5, 1, 1e5])
    transitions, covs = discretize(np.eye(3, k=1), np.diag([0, 0, 1]), dts)
    powers, factorials = 5 - np.add.outer(range(3), range(3)), np.outer([2, 1, 1], [2, 1, 1])
    np.testing.assert_allclose(covs, dts[:, None, None] ** powers / powers / factorials, 1e-6)
    np.testing.assert_allclose(transitions, [expm(np.eye(3, k=1) * dt) for dt in dts], 1e-6)


@pytest.mark.old_jax
def test_a_stiff_drift_keeps_its_slow_rates_and_does_not_overflow():
    drift, dts = np.array([[-1e6, 1e6, 0], [0, -1, 1], [0, 0, -1e-2]]), [1, 100, 2000, 1e9]
    settled = solve_continuous_lyapunov(drift, -np.eye(3))
    for transition, cov, dt in zip(*discretize(drift, np.eye(3), dts), dts, strict=True):
        exact = expm(drift * dt)
        assert_close((transition, cov), (exact, settled - exact @ settled @ exact.T), 1e-5)


def test_bad_input_is_named():
    for message, arguments in {
        r"not negative, but dt\[1\] is -1": (np.eye(3), np.eye(3), [1, -1, 1, 1]),
        r"dt has shape \(1, 1\)": (1, 1, [[1]]),
        r"drift has shape \(1, 2\)": ([[1, 2]], 1, 1),
        r"diffusion_cov has shape \(\)": (np.eye(2), 1, 1),
    }.items():
        with pytest.raises(ValueError, match=message):
            discretize(*arguments)


def test_derivatives_match_differences_of_scipy_also_at_zero(float64):
    rng = np.random.default_rng(0)
    (drift, change), cov = rng.normal(size=(2, 2, 2)), random_cov(rng, 2, 1)

    def score(function, t):
        parts = function(drift + t * change, cov + t * np.eye(2), np.array([0, 2.5]) + t)
        return sum((part + part**2).sum() for part in parts)

    def exact(drift, cov, dts):
        return np.array([van_loan(drift, cov, dt) for dt in dts])

    want = differences(lambda t: score(exact, t))
    np.testing.assert_allclose(derivatives(lambda t: score(discretize, t)), want, rtol=1e-5)


def test_many_intervals_of_all_sizes_match_scipy():
    rng = np.random.default_rng(0)
    drift, cov = rng.normal(size=(4, 4)) - 3 * np.eye(4), random_cov(rng, 4)
    dts = np.r_[np.zeros(200), 10 ** rng.uniform(-8, 0.3, 500)]
    for *got, dt in zip(*map(np.asarray, discretize(drift, cov, dts)), dts, strict=True):
        assert_close(got, van_loan(drift, cov, dt), 1e-5)


def test_a_timestamp_among_the_intervals_is_named_if_it_overflows_them_all():
    with pytest.raises(ValueError, match=r"interval of 1\.7e\+09"):
        discretize(np.eye(3, k=1), np.diag([0, 0, 1]), [1.7e9, 1, 2])
