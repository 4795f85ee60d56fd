import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from probjax import lds
from tests.models import random_lds
from tests.reference.lds import joint_posterior, kalman_filter, rts_smoother
from tests.support import (
    as_numpy,
    assert_close,
    assert_expected,
    derivatives,
    differences,
    each_case,
    moved,
    random_cov,
    seeds,
    with_gaps,
)

TREND = lds.LDS(
    [0, 0], 1e8 * np.eye(2), [[1, 1], [0, 1]], np.diag([0.01, 0.004]), [[1, 0]], [[0.25]]
)


def assert_beliefs_match(track, means, covs, tolerance):
    """At each step, in that step's own standard deviations."""
    deviations = np.sqrt(np.diagonal(covs, 0, 1, 2))
    scales = deviations[:, None] * deviations[:, :, None]
    np.testing.assert_allclose((track.means - means) / deviations, 0, atol=tolerance)
    np.testing.assert_allclose((track.covs - covs) / scales, 0, atol=tolerance)


def assert_matches_reference(model, y, controls=None, tolerance=5e-5):
    y = np.asarray(y, np.float32)
    means, covs, total = rts_smoother(as_numpy(model), y.astype(float), controls)
    track = lds.smooth(model, y, controls)
    assert_beliefs_match(track, means, covs, tolerance)
    assert float(track.log_likelihood) == pytest.approx(total, rel=1e-5)


@pytest.mark.old_jax
@each_case("lds_*")
def test_hard_cases(case):
    fields = dict(case["input"])
    y = np.array(fields.pop("observations"), float)
    track = lds.smooth(lds.LDS(**fields), y)
    variances = np.diagonal(track.covs, 0, 1, 2)
    assert_expected(case, smoothed_means=track.means, smoothed_variances=variances)


def test_the_nile_with_gaps_gives_the_known_levels():
    flow = nile.load_pandas().data["volume"]
    flow.iloc[20:40] = flow.iloc[60:80] = np.nan
    track, rows = lds.smooth(lds.LDS(0, 1e7, 1, 1469.1, 1, 15099), flow), np.array([29, 69])
    np.testing.assert_allclose(track.means[rows, 0], [903.4200, 837.1773], rtol=1e-6)
    np.testing.assert_allclose(track.covs[rows, 0, 0], [9715.006, 9715.006], rtol=1e-5)


@pytest.mark.parametrize(("n", "m"), [(3, 2), (14, 3)])
def test_long_series_match_the_reference_whatever_the_gaps(n, m):
    rng = np.random.default_rng(n)
    model, y, u = random_lds(rng, n, m, 1), rng.normal(size=(1501, m)), rng.normal(size=(1501, 1))
    step, sensor = np.arange(len(y))[:, None], np.arange(m)
    # Both passes settle, and reuse their matrices, in all but the last of these.
    for missing in (step < 0, step // 10 == 70, (step > 800) & (sensor == 0), step % 2):
        assert_matches_reference(model, np.where(missing, np.nan, y), u)


def test_vague_priors_long_gaps_and_constant_states_lose_no_digits():
    y, step = np.random.default_rng(0).normal(size=(1501, 1)), np.arange(1501)[:, None]
    assert_matches_reference(TREND, y)
    # Rounding is on the scale of the filter's deviation, which ends this gap 1,000 times larger.
    gap = np.where((step > 300) & (step < 900), np.nan, y)
    assert_matches_reference(TREND, gap, tolerance=1000 * np.finfo(np.float32).eps)
    assert_matches_reference(TREND.replace(initial_cov=np.eye(2)), np.where(step < 400, np.nan, y))
    # A gap may end anywhere in a block, of which these have 126 steps but for the first.
    for end in (114, 115, 116, 241):
        model = TREND.replace(initial_cov=100 * np.eye(2))
        assert_matches_reference(model, np.where(step < end, np.nan, y), tolerance=1e-3)
    assert_matches_reference(TREND.replace(transition_cov=np.diag([0.01, 0])), y, tolerance=2e-4)


def test_sensors_whose_noise_is_nearly_the_same_lose_no_digits():
    model = TREND.replace(initial_cov=np.eye(2), emission=[[1, 0.3], [3, 0.9]])
    model = model.replace(emission_cov=[[1, 3], [3, 9.0001]])
    y = np.float32(np.random.default_rng(0).normal(size=(50, 1)) * [1, 3]).astype(float)
    assert_beliefs_match(lds.smooth(model, y), *rts_smoother(as_numpy(model), y)[:2], 2e-4)


def test_singular_predictions_are_smoothed_stably():
    y, turn = np.random.default_rng(0).normal(size=(150, 1)), np.array([[0.8, 0.6], [-0.6, 0.8]])
    start = TREND.replace(initial_cov=1e5 * np.eye(2))
    dying = start.replace(transition=turn * [0.9, 0.3] @ turn.T, transition_cov=np.zeros((2, 2)))
    arma = start.replace(
        transition=[[0.7, 1], [0, 0]],
        transition_cov=np.outer([1, 0.5], [1, 0.5]),
        emission_cov=[[0]],
    )
    for model in (dying, arma):
        means, covs = joint_posterior(as_numpy(model), y)
        track = lds.smooth(model, y)
        assert_close((track.means, track.covs), (means, np.einsum("titj->tij", covs)), 1e-5)


@given(seeds)
def test_units_and_offsets_change_nothing_else(seed):
    rng = np.random.default_rng(seed)
    model = as_numpy(random_lds(rng, 3, 2, 1).replace(transition_cov=random_cov(rng, 3, rank=2)))
    model = model.replace(initial_cov=model.initial_cov * 10.0 ** rng.choice([0, 6]))
    y, controls = with_gaps(rng, rng.normal(size=(1501, 2)), 0.2), rng.normal(size=(1501, 1))
    want = lds.smooth(model, y, controls)
    s, o = 2.0 ** rng.integers(-25, 25, (3, 1)), 2.0 ** rng.integers(-25, 25, (2, 1))
    units = s[:, 0], s * s.T, s / s.T, s * s.T, o / s.T, o * o.T, s, s[:, 0], o[:, 0]
    model = model.replace(emission_offset=model.emission_offset + 8)
    got = lds.smooth(jax.tree.map(jnp.multiply, model, lds.LDS(*units)), (y + 8) * o.T, controls)
    assert_close((got.means / s.T, got.covs / (s * s.T)), (want.means, want.covs), 1e-4)


def test_time_varying_fields_agree_with_statsmodels_in_float64(float64):
    rng = np.random.default_rng(0)
    steps = [random_lds(rng, 3, 2, 1) for _ in range(301)]
    model = as_numpy(jax.tree.map(lambda *xs: np.stack(xs), *steps))
    model = model.replace(
        initial_mean=steps[0].initial_mean, initial_cov=1e4 * steps[0].initial_cov
    )
    y, controls = with_gaps(rng, rng.normal(size=(301, 2)), 0.2), rng.normal(size=(301, 1))
    fields = {
        "transition": model.transition,
        "state_cov": model.transition_cov,
        "design": model.emission,
        "obs_cov": model.emission_cov,
        "obs_intercept": model.emission_offset,
        "state_intercept": model.transition_offset + model.control[..., 0] * controls,
    }
    peer = KalmanSmoother(2, 3, selection=np.eye(3))
    peer.bind(y)
    for name, field in fields.items():
        peer[name] = np.moveaxis(np.array(field), 0, -1)
    peer.initialize_known(np.array(model.initial_mean), np.array(model.initial_cov))
    want = peer.smooth()
    want = want.smoothed_state.T, want.smoothed_state_cov.T, want.llf
    assert_close(lds.smooth(model, y, controls), want, 1e-7)


@pytest.mark.old_jax
def test_first_and_second_derivatives_match_the_reference(float64):
    rng = np.random.default_rng(0)
    model, direction = random_lds(rng, 3, 2, 1), random_lds(rng, 3, 2, 1)
    model = model.replace(
        initial_cov=100 * model.initial_cov,
        transition_cov=random_cov(rng, 3, 2),
        emission=rng.normal(size=(12, 2, 3)),
        emission_cov=np.diag([0, 1]),
    )
    y, controls = with_gaps(rng, rng.normal(size=(12, 2)), 0.3), rng.normal(size=(12, 1))

    def ours(t):
        track = lds.smooth(moved(model, direction, t), y + t, controls * (1 + t))
        return track.log_likelihood + track.means[:, 0].sum() + track.covs[:, 0, 1].sum()

    def exact(t):
        arguments = as_numpy(moved(model, direction, t)), y + t, controls * (1 + t)
        means, covs = joint_posterior(*arguments)
        return kalman_filter(*arguments)[2] + means[:, 0].sum() + covs[:, 0, :, 1].trace()

    np.testing.assert_allclose(derivatives(ours), differences(exact, 5e-5), rtol=1e-4)


def test_every_derivative_of_the_likelihood_survives_a_huge_prior_in_float32():
    y = np.float32(np.random.default_rng(0).normal(size=(400, 1)).cumsum(0) + 20).astype(float)
    got, exact = jax.grad(lds.log_likelihood)(TREND, y), as_numpy(TREND)
    for field, (index, step) in {
        "initial_mean": ((0,), 1e4),
        "initial_cov": ((1, 1), 1e5),
        "transition": ((0, 1), 1e-4),
        "transition_cov": ((0, 0), 1e-6),
        "emission": ((0, 0), 1e-4),
        "emission_cov": ((0, 0), 1e-5),
    }.items():
        direction = jax.tree.map(np.zeros_like, exact)
        getattr(direction, field)[index] = 1
        want, _ = differences(lambda t, d=direction: kalman_filter(moved(exact, d, t), y)[2], step)
        assert float(getattr(got, field)[index]) == pytest.approx(want, rel=1e-3), field


def test_derivatives_of_beliefs_survive_a_vague_prior_in_float32():
    y = np.float32(np.random.default_rng(0).normal(size=(40, 1)).cumsum(0) + 20).astype(float)
    y[[1, 7]] = np.nan

    def score(filtered, smoothed):
        return sum(x[:3].sum() for x in (filtered[0][2:], filtered[1][2:], *smoothed))

    @jax.jit
    @jax.grad
    def ours(model):
        tracks = lds.filter(model, y), lds.smooth(model, y)
        return score(*((track.means, track.covs) for track in tracks))

    def exact(model):
        return score(kalman_filter(model, y)[:2], rts_smoother(model, y)[:2])

    turn = np.array([[0.8, 0.6], [-0.6, 0.8]])
    vague = TREND.replace(initial_cov=1e6 * np.eye(2))
    # A noise of 0 is moved off it, and one of low rank out of its range.
    for noise in (np.diag([0.1, 0.01]), np.diag([0.1, 0]), np.outer(turn[0], turn[0])):
        model = as_numpy(vague.replace(transition_cov=noise))
        got, zero = ours(model), jax.tree.map(np.zeros_like, model)
        for field, change in {
            "transition": turn,
            "transition_cov": np.diag([1, 0.01]),
            "emission": turn[:1],
            "emission_cov": np.ones((1, 1)),
        }.items():
            direction = as_numpy(zero.replace(**{field: change}))
            want, _ = differences(lambda t, m=model, d=direction: exact(moved(m, d, t)), 1e-4)
            assert float((getattr(got, field) * change).sum()) == pytest.approx(want, rel=2e-3), (
                field
            )


def test_vmap_over_series_or_models_equals_a_loop():
    y = np.random.default_rng(0).normal(size=(2, 200, 1)).astype(np.float32)
    noises = np.array([0.25, 1e9])[:, None, None]
    shared = jax.jit(jax.vmap(lambda y: lds.smooth(TREND, y)))(y)
    apart = jax.jit(jax.vmap(lambda r: lds.smooth(TREND.replace(emission_cov=r), y[1])))(noises)
    for tracks, i, noise in ((shared, 1, noises[0]), (apart, 0, noises[0]), (apart, 1, noises[1])):
        want = rts_smoother(as_numpy(TREND.replace(emission_cov=noise)), y[1].astype(float))
        assert_close([x[i] for x in jax.tree.leaves(tracks)], want, 1e-4)


def test_posterior_samples_have_the_exact_joint_distribution():
    rng = np.random.default_rng(0)
    model = random_lds(rng, 2, 1, 1).replace(
        initial_cov=1e6 * np.eye(2), transition_cov=random_cov(rng, 2, rank=1)
    )
    y, controls = np.array([[1.0], [np.nan], [-2], [0.5], [1]]), rng.normal(size=(4, 1))
    keys = jax.random.split(jax.random.key(0), 40_000)
    paths = jax.vmap(lambda key: lds.sample_posterior(key, model, y, controls))(keys)
    chex.assert_shape(paths, (40_000, 5, 2))
    means, covs = joint_posterior(as_numpy(model), y, controls)
    flat = np.reshape(paths, (-1, 10))
    assert_close((flat.mean(0), np.cov(flat.T)), (means.ravel(), covs.reshape(10, 10)), 0.03)


def test_a_forecast_is_the_filter_without_readings():
    rng = np.random.default_rng(0)
    model, y, u = random_lds(rng, 3, 2, 1), rng.normal(size=(10, 2)), rng.normal(size=(10, 1))
    y[6:] = np.nan
    exact = as_numpy(model)
    means, covs, _ = kalman_filter(exact, y, u)
    ahead = lds.forecast(model, (means[5], covs[5]), 4, u[5:9])
    readings = means[6:] @ exact.emission.T + exact.emission_offset
    spreads = exact.emission @ covs[6:] @ exact.emission.T + exact.emission_cov
    assert_close(ahead, (means[6:], covs[6:], readings, spreads), 1e-5)
