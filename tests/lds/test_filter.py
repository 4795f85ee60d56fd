import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from statsmodels.datasets import nile

from probjax import lds
from tests.models import random_lds
from tests.reference.lds import kalman_filter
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


def results(track):
    return track.means, track.covs, track.log_likelihood


def assert_matches_reference(model, y, controls=None, tolerance=2e-5):
    y = np.asarray(y, np.float32)
    want = kalman_filter(as_numpy(model), y.astype(float), controls)
    assert_close(results(lds.filter(model, y, controls)), want, tolerance)


def test_the_nile_gives_the_published_likelihood():
    flow, model = nile.load_pandas().data["volume"], lds.LDS(0, 1e7, 1, 1469.1, 1, 15099)
    track = lds.filter(model, flow)
    assert track.log_likelihood == pytest.approx(-641.5856, abs=2e-4)
    np.testing.assert_allclose(
        track.means[np.array([0, 28, 99]), 0], [1118.3115, 1037.2222, 798.3703], 1e-6
    )
    flow.iloc[20:40] = flow.iloc[60:80] = np.nan
    assert lds.log_likelihood(model, flow) == pytest.approx(-389.62698, abs=2e-4)


@pytest.mark.old_jax
@each_case("lds_*")
def test_hard_cases_in_one_call_and_step_by_step(case):
    fields = dict(case["input"])
    y, model = np.array(fields.pop("observations"), float), lds.LDS(**fields)
    track = lds.filter(model, y)
    assert_expected(case, log_likelihood=track.log_likelihood)

    def step(belief, observation):
        belief = lds.update(model, belief, observation)
        return lds.predict(model, belief), (belief.mean, belief.cov)

    _, online = jax.lax.scan(step, lds.Belief(model.initial_mean, model.initial_cov), y)
    for means, covs in (online, (track.means, track.covs)):
        assert_expected(case, filtered_means=means, filtered_variances=np.diagonal(covs, 0, 1, 2))


@pytest.mark.parametrize(("n", "m"), [(1, 1), (3, 2), (8, 4), (2, 20), (19, 3)])
def test_long_series_match_the_reference_whatever_the_gaps(n, m):
    rng = np.random.default_rng(n)
    model, y = random_lds(rng, n, m), rng.normal(size=(1501, m))
    step, sensor = np.arange(len(y))[:, None], np.arange(m)
    # The gain settles and is reused in all but the last of these.
    for missing in (
        step < 0,
        sensor == 0,
        step // 10 == 70,
        (step > 800) & (sensor == 0),
        step % 2,
    ):
        assert_matches_reference(model, np.where(missing, np.nan, y))
    assert_matches_reference(model, with_gaps(rng, y, 0.3))


@given(seeds)
def test_controls_offsets_and_singular_noise_match_the_reference_in_any_units(seed):
    rng = np.random.default_rng(seed)
    model = random_lds(rng, 4, 3, 2).replace(
        transition_cov=random_cov(rng, 4, rank=3), emission_cov=random_cov(rng, 3, rank=2)
    )
    y, controls = with_gaps(rng, rng.normal(size=(30, 3)), 0.2), rng.normal(size=(29, 2))
    assert_matches_reference(model, y, controls, tolerance=2e-4)

    s, o = 2.0 ** rng.integers(-30, 30, (4, 1)), 2.0 ** rng.integers(-30, 30, (3, 1))
    units = s[:, 0], s * s.T, s / s.T, s * s.T, o / s.T, o * o.T, s, s[:, 0], o[:, 0]
    other = lds.filter(jax.tree.map(jnp.multiply, model, lds.LDS(*units)), y * o.T, controls)
    total = other.log_likelihood + (~np.isnan(y) * np.log(o.T)).sum()
    want = results(lds.filter(model, y, controls))
    assert_close((other.means / s.T, other.covs / (s * s.T), total), want, 1e-5)


def test_time_varying_fields_match_the_reference():
    rng = np.random.default_rng(0)
    steps = [random_lds(rng, 3, 2, 1) for _ in range(301)]
    model = jax.tree.map(lambda *xs: np.stack(xs), *steps)
    model = model.replace(
        initial_mean=steps[0].initial_mean,
        initial_cov=steps[0].initial_cov,
        transition=model.transition[:-1],
    )
    y = with_gaps(rng, rng.normal(size=(301, 2)), 0.1)
    assert_matches_reference(model, y, rng.normal(size=(301, 1)))


def test_slow_drift_and_rotation_are_not_taken_for_a_steady_state():
    y = np.random.default_rng(0).normal(size=(20_000, 1)).astype(np.float32)
    constant = lds.filter(lds.LDS(0, 1, 1, 0, 1, 1), y)
    np.testing.assert_allclose(constant.covs.ravel(), 1 / np.arange(2, len(y) + 2), rtol=1e-3)

    # Two unseen states swap places at every step.
    swap = [[0.5, 0, 0], [0, 0, 1], [0, 1, 0]]
    model = lds.LDS([0] * 3, np.diag([1, 1, 9]), swap, np.diag([1, 0, 0]), [[1, 0, 0]], [[1]])
    assert_matches_reference(model, y[:1024])


def test_a_million_steps_lose_no_likelihood():
    y = np.random.default_rng(0).normal(size=1_000_000).astype(np.float32)
    want = -(y.astype(float) ** 2 + np.log(2 * np.pi)).sum() / 2
    assert lds.log_likelihood(lds.LDS(0, 0.25, 0, 0.25, 1, 0.75), y) == pytest.approx(want, abs=0.5)


def test_an_enormous_prior_leaves_just_the_sensors_noise():
    track = lds.filter(lds.LDS(0, 1e24, 1, 0, [[0.3], [0.3]], np.eye(2)), [[3, 6]])
    assert_close((track.means, track.covs), (np.array([[15]]), np.array([[[1 / 0.18]]])), 1e-5)


def test_redundant_exact_readings_add_nothing_and_contradictory_ones_are_impossible():
    model = lds.LDS(
        [0, 0], np.eye(2), np.eye(2), np.zeros((2, 2)), [[1, 0.3], [3, 0.9]], np.zeros((2, 2))
    )
    y = np.array([[1.0, 3], [1, 3], [1, 3]])
    track = lds.filter(model, y)
    assert_close(track.means[-1], np.array([1, 0.3]) / 1.09, 1e-5)
    assert track.log_likelihood == pytest.approx(-(1 / 1.09 + np.log(2 * np.pi * 1.09)) / 2)
    y[2, 1] = 4
    assert lds.filter(model, y).log_likelihood == -np.inf


def test_vmap_over_series_equals_a_loop_with_and_without_gaps():
    rng = np.random.default_rng(0)
    model, y = random_lds(rng), rng.normal(size=(3, 400, 2))
    run = jax.jit(jax.vmap(lambda y: results(lds.filter(model, y))))
    for batch in (y, np.concatenate([y[:2], with_gaps(rng, y[2:], 0.1)])):
        want = [kalman_filter(as_numpy(model), series) for series in batch]
        assert_close(run(batch), list(map(np.stack, zip(*want, strict=True))), 2e-5)


def test_a_stream_goes_on_from_the_last_belief_and_honours_a_replaced_covariance():
    rng = np.random.default_rng(0)
    model, y = random_lds(rng), rng.normal(size=(300, 2))
    belief = lds.update(model, lds.predict(model, lds.filter(model, y[:-1]).last), y[-1])
    means, covs, _ = kalman_filter(as_numpy(model), y)
    assert_close((belief.mean, belief.cov), (means[-1], covs[-1]), 1e-5)
    assert_close(
        lds.predict(model, belief.replace(cov=0 * belief.cov)).cov, model.transition_cov, 1e-5
    )


@pytest.mark.parametrize("singular", [False, True])
def test_first_and_second_derivatives_match_the_reference(float64, singular):
    rng = np.random.default_rng(0)
    model, direction = random_lds(rng, 3, 2, 1), random_lds(rng, 3, 2, 1)
    if singular:
        model = model.replace(transition_cov=random_cov(rng, 3, 2), emission_cov=np.diag([0, 1]))
    y, controls = with_gaps(rng, rng.normal(size=(12, 2)), 0.3), rng.normal(size=(12, 1))

    def score(means, covs, total):
        return total + means[:, 0].sum() + covs[:, 0, 1].sum()

    def ours(t):
        return score(*results(lds.filter(moved(model, direction, t), y + t, controls * (1 + t))))

    def exact(t):
        return score(
            *kalman_filter(as_numpy(moved(model, direction, t)), y + t, controls * (1 + t))
        )

    np.testing.assert_allclose(derivatives(ours), differences(exact, 2e-5), rtol=1e-4)


def test_samples_follow_the_model():
    rng = np.random.default_rng(0)
    model = random_lds(rng, 3, 2, 1).replace(transition_cov=random_cov(rng, 3, rank=1))
    controls = rng.normal(size=(50_000, 1))
    states, y = map(np.asarray, lds.sample(jax.random.key(0), model, len(controls), controls))
    chex.assert_shape([states, y], [(50_000, 3), (50_000, 2)])
    model = as_numpy(model)
    moves = states[1:] - states[:-1] @ model.transition.T - controls[:-1] @ model.control.T
    errors = y - states @ model.emission.T
    assert_close(
        (moves.mean(0), np.cov(moves.T)), (model.transition_offset, model.transition_cov), 0.03
    )
    assert_close(
        (errors.mean(0), np.cov(errors.T)), (model.emission_offset, model.emission_cov), 0.03
    )


def test_a_well_known_state_keeps_moving_by_less_than_its_last_digit():
    y = np.float32(1e4 + np.linspace(0, 0.5, 20_000))
    model = lds.LDS(1e4, 1e6, 1, 0, 1, 1)

    def step(belief, observation):
        return lds.predict(model, lds.update(model, belief, observation)), None

    for belief in (lds.filter(model, y).last, jax.lax.scan(step, lds.initial_belief(model), y)[0]):
        assert float(belief.mean[0]) == pytest.approx(y.mean(dtype=float), abs=2e-3)


def test_a_variance_that_overflows_gives_nan_and_not_a_number():
    model = lds.LDS([0, 0], np.eye(2), np.diag([0.9, 1.2]), np.eye(2), [[1, 0]], [[1]])
    assert np.isnan(lds.log_likelihood(model, np.ones(1000)))


@each_case("lds_near_parallel_sensors")
def test_nearly_parallel_sensors_also_work_far_from_the_prior_mean(case):
    fields = dict(case["input"])
    y = np.float32(np.array(fields.pop("observations")) + 30)
    model = lds.LDS(**fields)
    assert lds.log_likelihood(model, y) == pytest.approx(
        kalman_filter(as_numpy(model), y)[2], abs=0.1
    )
