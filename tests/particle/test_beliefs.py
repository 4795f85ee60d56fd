import gc
import warnings
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probjax import ConvergenceWarning, lds, particle
from probjax.particle._resampling import offspring_ends, parents
from tests.particle.worlds import STEPS, Finite, assert_within_errors, gaussian, readings, varied
from tests.support import compiler_events, derivatives, differences, with_gaps

KEY = jax.random.key(0)
ONE_HOT = partial(jax.nn.one_hot, num_classes=3)


def over_seeds(kernel, *arguments, **options):
    keys = jax.random.split(KEY, 200)
    return jax.lax.map(lambda key: kernel(key, *arguments, **options), keys)


def error_ratio(estimates, errors, truth):
    """The true error over the stated one, both as a root mean square."""
    return np.sqrt(np.mean((estimates - truth) ** 2) / np.mean(errors**2))


@pytest.mark.old_jax
def test_posteriors_of_a_finite_world_match_a_sum_over_trajectories():
    finite, y, actions = Finite(np.random.default_rng(0)), [1, -1, 0, 1], [0, 1, 1, 0]
    states, _, chances = finite.enumerate(y, actions, 5)
    exact = np.einsum("n,nts->ts", chances / chances.sum(), np.eye(3)[states])

    ahead = particle.next_state_posterior(KEY, finite.world, y, actions, statistic=ONE_HOT)
    assert ahead.particles.dtype == jnp.int32
    assert_within_errors(ahead.mean, ahead.standard_error, exact[4], 0.01)
    total = np.log(chances.sum())
    assert_within_errors(ahead.log_likelihood, ahead.log_likelihood_error, total, 0.02)

    track = particle.smooth(KEY, finite.world, y, actions[:3], statistic=ONE_HOT)
    assert_within_errors(track.means, track.standard_errors, exact[:4], 0.015)
    assert track.log_likelihood == pytest.approx(float(ahead.log_likelihood), rel=1e-6)
    stays = track.weights @ (track.particles[:, 1] == track.particles[:, 2])
    assert stays == pytest.approx(np.average(states[:, 1] == states[:, 2], 0, chances), abs=0.02)


def test_the_filter_matches_kalmans_with_gaps_actions_and_a_large_offset():
    rng = np.random.default_rng(0)
    world, system = gaussian(decay=1, blur=[1, 2], offset=1e4)
    system, pushes = system.replace(control=[[1]]), rng.normal(size=STEPS - 1)
    y = with_gaps(rng, 1e4 + np.r_[0, pushes.cumsum()][:, None] + rng.normal(size=(STEPS, 2)), 0.3)
    track, exact = particle.filter(KEY, world, y, pushes), lds.filter(system, y, pushes)
    assert_within_errors(track.means, track.standard_errors, exact.means[:, 0], 0.05)
    assert_within_errors(
        track.log_likelihood, track.log_likelihood_error, exact.log_likelihood, 0.2
    )
    np.testing.assert_allclose(track.variances, exact.covs[:, 0, 0], rtol=0.15)

    with pytest.warns(ConvergenceWarning, match="about 1.0 effective particles"):
        lost = particle.filter(KEY, world, np.where(np.arange(STEPS)[:, None] == 5, 0, y), pushes)
    assert lost.standard_errors[5] == lost.log_likelihood_error == np.inf

    blind = particle.filter(KEY, world, np.full_like(y, np.nan), pushes)
    assert blind.log_likelihood == blind.log_likelihood_error == 0
    assert np.ptp(blind.weights) == 0


@pytest.mark.parametrize("noise", [0.5, 0.05, 1e-4], ids=["fast", "slow", "still"])
def test_standard_errors_are_calibrated_however_long_the_memory(noise):
    world, system = gaussian(decay=1, noise=noise)
    y = readings(system, STEPS)
    exact, (filtered, smoothed) = lds.filter(system, y), _many_tracks(world, y)
    ratios = [
        error_ratio(filtered.means, filtered.standard_errors, exact.means[:, 0]),
        error_ratio(filtered.log_likelihood, filtered.log_likelihood_error, exact.log_likelihood),
        error_ratio(smoothed.means, smoothed.standard_errors, lds.smooth(system, y).means[:, 0]),
    ]
    print(noise, np.round(ratios, 2))
    np.testing.assert_allclose(ratios, 1, atol=0.2)


@jax.jit
def _many_tracks(world, y):
    kernels = particle.filter, particle.smooth
    tracks = [over_seeds(kernel, world, y, num_particles=1000) for kernel in kernels]
    return [track.replace(particles=None) for track in tracks]


def test_the_smoother_keeps_its_ancestors_or_says_that_it_lost_them():
    world, system = gaussian()
    y = readings(system, 500)
    exact = lds.smooth(system, y).means[:, 0]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        kept = particle.smooth(KEY, world, y, num_particles=500)
    with pytest.warns(ConvergenceWarning, match="effective particles"):
        lost = particle.smooth(KEY, world.replace(transition_log_prob=None), y, num_particles=500)
    assert np.median(kept.effective_sample_size) > 100
    assert lost.effective_sample_size[0] == pytest.approx(10, rel=1e-3)
    for track in kept, lost:
        assert error_ratio(track.means, track.standard_errors, exact) == pytest.approx(1, abs=0.2)


def test_a_long_series_with_huge_scores_loses_nothing():
    def score(y, state):
        return jnp.where(y > 100, -1e6, world.log_likelihood(y, state))

    world, system = gaussian(blur=3)
    y = readings(system, 5000)
    gaps = np.where(np.arange(len(y)) % 1250 == 7, np.nan, y)
    run = partial(particle.filter, KEY, world.replace(log_likelihood=score), num_particles=5000)
    skipped, outliers = run(gaps), run(np.nan_to_num(gaps, nan=1000))
    np.testing.assert_array_equal(outliers.means, skipped.means)
    assert outliers.log_likelihood == pytest.approx(float(skipped.log_likelihood) - 4e6, rel=1e-6)
    exact = lds.filter(system, gaps).log_likelihood
    assert_within_errors(skipped.log_likelihood, skipped.log_likelihood_error, exact, 2)


def test_a_slow_loss_of_diversity_is_reported_though_the_weights_stay_even():
    world, system = gaussian(decay=1, noise=0)
    with pytest.warns(ConvergenceWarning, match="effective particles"):
        track = particle.filter(KEY, world, readings(system, 3000), num_particles=200)
    assert track.effective_sample_size.min() > 20


def test_a_million_particles_each_get_their_share_of_offspring():
    rng, number = np.random.default_rng(0), 1_000_000
    draw = jax.jit(lambda weights, offset: parents(offspring_ends(weights, offset)))
    uneven = rng.exponential(size=number) * (rng.random(number) < 0.7)
    uneven[[0, -1]] = 0
    for weights in uneven, np.full(number, 1e-6), np.arange(number) == 5:
        expected = number * (weights / weights.sum())
        for offset in 0, 2**31, 2**32 - 1:
            chosen = draw(np.float32(weights), np.uint32(offset))
            counts = np.bincount(chosen, minlength=number)
            assert not counts[weights == 0].any()
            assert np.abs(np.cumsum(counts - expected)).max() < 2
            assert (np.abs(counts - expected) > 1.001).sum() <= 1


def test_the_gradient_and_hessian_of_the_likelihood_converge_to_kalmans():
    y = with_gaps(np.random.default_rng(0), readings(gaussian()[1], STEPS), 0.7)
    exact = differences(lambda t: lds.filter(varied(t)[1], y).log_likelihood, 0.05)
    got = derivatives(lambda t: particle.log_likelihood(KEY, varied(t)[0], y, num_particles=50_000))
    np.testing.assert_allclose(got, exact, atol=0.1)


def test_the_derivative_of_a_smoothed_mean_converges_to_kalmans():
    y = np.where(np.arange(STEPS) < 3, np.arange(STEPS), np.nan)

    def estimated(t):
        return particle.smooth(KEY, varied(t)[0], y[:3], num_particles=200_000).means

    exact = differences(lambda t: lds.smooth(varied(t)[1], y).means[:3, 0], 0.05)[0]
    np.testing.assert_allclose(jax.jvp(estimated, (0.0,), (1.0,))[1], exact, atol=0.015)


@pytest.mark.old_jax
def test_closures_are_differentiated_and_neither_kept_nor_stale():
    y, held = np.where(np.arange(STEPS) < 10, readings(gaussian()[1], STEPS), np.nan), {}

    def transition(key, state):
        return held["decay"] * state + 0.5 * jax.random.normal(key)

    def estimate(decay):
        held["decay"] = decay
        held["reference"] = weakref.ref(decay)
        world = gaussian()[0].replace(transition=transition)
        return particle.log_likelihood(KEY, world, y, num_particles=50_000)

    for decay in 0.9, 0.3:
        exact = differences(
            lambda t, d=decay: lds.filter(gaussian(d + t)[1], y).log_likelihood, 0.01
        )
        with compiler_events() as events:
            assert jax.grad(estimate)(decay) == pytest.approx(float(exact[0]), abs=0.1)
    assert not [event for event in events if "backend_compile" in event]
    del held["decay"]
    gc.collect()
    assert held["reference"]() is None


def test_float32_data_in_float64_mode(float64):
    world = gaussian()[0].replace(initial=lambda key: jax.random.normal(key, dtype="float32"))
    track = jax.eval_shape(particle.smooth, KEY, world, np.zeros(2, np.float32))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(track)} == {"float64"}


def _window(y, state):
    return jnp.where(jnp.abs(y - state["place"][0]) < 1, jnp.log(state["width"]), -jnp.inf)


BOX = particle.World(
    lambda key: {"place": [jax.random.uniform(key, minval=-3, maxval=3), 0.1], "width": 1},
    lambda key, state: {**state, "width": state["width"] / 2},
    _window,
)


def test_states_may_be_pytrees_and_observations_may_rule_particles_out():
    track = particle.filter(jax.random.PRNGKey(0), BOX, [0.0, 1.0, 0.5])
    errors = track.standard_errors["place"]
    assert_within_errors(track.means["place"][:, 0], errors[:, 0], [0, 0.5, 0.5], 0.02)
    np.testing.assert_allclose(track.means["width"], [1, 0.5, 0.25])

    with pytest.raises(ValueError, match=r"every particle rules out observations\[1\]"):
        particle.filter(KEY, BOX, [0.0, 2.5, 0.5])
    with pytest.warns(ConvergenceWarning, match="at step . the estimate rests on about"):
        particle.filter(KEY, BOX, [0.0, 1.997, 1.0])
    both = jnp.array([[0.0, 2.5], [0.0, 0.5]])
    totals = jax.vmap(lambda y: particle.log_likelihood(KEY, BOX, y))(both)
    np.testing.assert_allclose(totals, [np.nan, np.log(1.5 / 6 / 2)], atol=0.05)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, ([],), "at least one step"),
        ({"emission": lambda key, s: 0}, ([0, -2],), "must be symbols or counts"),
        ({}, ([0.0, np.inf],), "have no inf"),
        ({}, ([0.0, 1.0], [1.0] * 3), r"actions has shape \(3,\)"),
        ({"transition": lambda key, s, a: s}, ([0.0, 1.0],), "world.transition cannot take"),
        ({"transition": lambda key, s: [s, s]}, ([0.0],), r"world.transition has shape \(2,\)"),
        ({"log_likelihood": lambda y, s: [s, s]}, ([0.0],), r"log_likelihood has shape \(2,\)"),
        ({"log_likelihood": lambda y, s: jnp.log(s)}, ([0.0],), r"NaN or inf at observations\[0\]"),
        ({"log_likelihood": lambda y, s: y.sum()}, ([[0, np.nan]],), "is partly missing"),
    ],
)
def test_bad_input_is_refused(changes, arguments, message):
    with pytest.raises(ValueError, match=message):
        particle.log_likelihood(KEY, gaussian()[0].replace(**changes), *arguments, num_particles=20)


def test_an_integer_minus_one_is_a_measurement_or_is_refused():
    world, key = gaussian()[0], jax.random.key(0)
    whole, real = (particle.log_likelihood(key, world, y) for y in ([2, -1, -3], [2.0, -1, -3]))
    assert whole == pytest.approx(real)
    with pytest.raises(ValueError, match=r"a gap or a measurement, but observations\[1\] is -1"):
        particle.log_likelihood(key, world.replace(emission=None), [2, -1, -3])
