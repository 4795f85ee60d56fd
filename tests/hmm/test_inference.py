import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from scipy.stats import poisson

from probjax import hmm
from probjax._numerics.chain import scaled, wide
from probjax.hmm._model import as_chain
from tests.models import hmm_sequence, random_hmm
from tests.reference.hmm import best_score, forward_backward, path_score
from tests.support import (
    as_numpy,
    assert_close,
    assert_expected,
    derivatives,
    differences,
    each_case,
    moved,
    seeds,
)

EMISSIONS = ["categorical", "poisson", "gaussian", "mixture"]


def assert_matches_reference(model, y, tolerance=2e-5):
    filtered, smoothed, _, total = forward_backward(as_numpy(model), y)
    assert_close(hmm.filter(model, y), (filtered, total), tolerance)
    assert_close(hmm.smooth(model, y), (smoothed, total), tolerance)
    score = path_score(as_numpy(model), y, np.asarray(hmm.viterbi(model, y)))
    assert score == pytest.approx(best_score(as_numpy(model), y), abs=1e-4)


@pytest.mark.old_jax
@each_case("hmm_*")
def test_hard_cases(case):
    assert_hard_case(case, method="sequential")


def assert_hard_case(case, method):
    fields = case["input"]
    if "emission_probs" in fields:
        emission = hmm.Categorical(fields["emission_probs"])
    else:
        emission = hmm.Gaussian(fields["emission_means"], fields["emission_covs"])
    model = hmm.HMM(fields["initial"], fields["transition"], emission)
    y = fields["observations"] * fields.get("repeat", 1)
    result, path = hmm.smooth(model, y, method=method), hmm.viterbi(model, y, method=method)
    if case["expect"]["log_likelihood"] == "-inf":
        assert result.log_likelihood == hmm.log_likelihood(model, y, method=method) == -np.inf
        assert np.isnan(result.probs).all()
        assert (path == -1).all()
        return
    at = np.array(case["expect"].get("at", range(len(y))))
    assert_expected(case, log_likelihood=result.log_likelihood, smoothed_probs=result.probs[at])
    assert path[at].tolist() == case["expect"]["viterbi_path"]


@pytest.mark.parametrize(
    ("emission", "size", "length"),
    [("categorical", 37, 2500), ("poisson", 1, 1), ("poisson", 3, 1100), ("mixture", 2, 40)],
)
def test_each_emission_matches_the_reference_with_gaps(emission, size, length):
    rng = np.random.default_rng(0)
    model = random_hmm(rng, size, emission)
    assert_matches_reference(model, hmm_sequence(rng, model, length, 0.2))


def test_long_sequences_are_right_however_slowly_the_chain_forgets():
    rng = np.random.default_rng(0)
    model = random_hmm(rng, 3, "gaussian")
    y = hmm_sequence(rng, model, 4500, 0.1)
    assert_matches_reference(model, y)
    y[1000:3000] = np.nan
    assert_matches_reference(model.replace(transition=random_hmm(rng, 3, stay=0.99).transition), y)
    one_way = [[0.999, 0.001, 0], [0, 0.999, 0.001], [0, 0, 1]]
    for transition in (one_way, np.eye(3), np.roll(np.eye(3), 1, 0)):
        assert_matches_reference(model.replace(transition=transition), y, 1e-4)


def test_a_state_that_falls_behind_at_both_ends_can_still_win():
    model = hmm.HMM([0.5, 0.5], np.eye(2), hmm.Categorical([[0.9, 0.1], [0.1, 0.9]]))
    assert_matches_reference(model, np.repeat([0, 1, 0], [1000, 2001, 1000]), 1e-3)


@given(seeds)
def test_the_scaled_pass_equals_the_wide_one_whenever_it_says_so(seed):
    rng = np.random.default_rng(seed)
    model = random_hmm(rng, 3, "categorical")
    sparse = model.transition * (np.eye(3) + (rng.random((3, 3)) < 0.5))
    model = model.replace(transition=sparse / sparse.sum(1, keepdims=True))
    y = np.sort(hmm_sequence(rng, model, 2100))[:: rng.choice([1, -1])]
    (quick, is_sound), exact = both_passes(model, jnp.asarray(y))
    if is_sound:
        assert_close(quick, exact, 1e-4)
    assert_close(exact.probs, forward_backward(as_numpy(model), y)[1], 1e-4)


@jax.jit
def both_passes(model, y):
    chain, wanted = as_chain(model, y, "auto"), frozenset({"probs", "tally", "initial_slope"})
    quick, is_sound = scaled.smooth_scaled(chain, wanted)
    return (quick.only(wanted), is_sound), wide.smooth_wide(chain, wanted)[0]


@given(seeds)
def test_units_offsets_and_the_order_of_states_change_nothing_else(seed):
    rng = np.random.default_rng(seed)
    model = as_numpy(random_hmm(rng, 3, "gaussian"))
    y, order = hmm_sequence(rng, model, 40, 0.2), rng.permutation(3)
    units, offsets = 2.0 ** rng.integers(-30, 30, 2), rng.integers(-30, 30, 2)
    means, covs = (
        (model.emission.means + offsets) * units,
        model.emission.covs * np.outer(units, units),
    )
    other = hmm.HMM(
        model.initial[order],
        model.transition[order][:, order],
        hmm.Gaussian(means[order], covs[order]),
    )
    want, got = hmm.smooth(model, y), hmm.smooth(other, (y + offsets) * units)
    total = got.log_likelihood + (~np.isnan(y) * np.log(units)).sum()
    assert_close((got.probs, total), (want.probs[:, order], want.log_likelihood), 1e-4)


@given(seeds)
def test_online_steps_equal_the_batch_filter(seed):
    rng = np.random.default_rng(seed)
    model = random_hmm(rng, 3, "gaussian")
    y, belief = hmm_sequence(rng, model, 40, 0.2), model.initial
    track = hmm.filter(model, y)
    for observation, want in zip(y, np.asarray(track.probs), strict=True):
        belief = hmm.update(model, belief, observation)
        assert_close(belief, want, 1e-5)
        belief = hmm.predict(model, belief)
    powers = [np.linalg.matrix_power(as_numpy(model).transition, k) for k in range(3)]
    assert_close(hmm.forecast(model, track, 3), np.asarray(belief) @ np.stack(powers), 1e-5)


@pytest.mark.old_jax
def test_vmap_over_sequences_equals_a_loop_even_if_one_is_impossible():
    rng = np.random.default_rng(0)
    probs = np.pad(rng.dirichlet(np.ones(3), 3), ((0, 0), (0, 1)))
    model = random_hmm(rng, 3).replace(emission=hmm.Categorical(probs))
    run = jax.jit(jax.vmap(lambda y: (hmm.smooth(model, y), hmm.viterbi(model, y))))
    batch, exact = rng.integers(-1, 3, (7, 5001)), as_numpy(model)
    for last in (0, 3):
        batch[2, 100] = last
        tracks, paths = run(batch)
        for i in (1, 6):
            _, smoothed, _, total = forward_backward(exact, batch[i])
            assert_close((tracks.probs[i], tracks.log_likelihood[i]), (smoothed, total), 2e-5)
            score = path_score(exact, batch[i], np.asarray(paths[i]))
            assert score == pytest.approx(best_score(exact, batch[i]), abs=1e-4)
    assert (tracks.log_likelihood[2], paths[2].max()) == (-np.inf, -1)


def test_time_varying_transitions_match_the_reference():
    rng = np.random.default_rng(0)
    model = random_hmm(rng, 3, "categorical").replace(transition=rng.dirichlet([1] * 3, (1099, 3)))
    assert_matches_reference(model, hmm_sequence(rng, model, 1100, 0.1))


def test_large_counts_and_zero_rates_are_scored_exactly():
    rates, counts = np.array([0, 0.01, 3, 15, 17, 1e6]), np.array([0, 1, 15, 16, 40, 1_000_900])
    got = jax.vmap(hmm.Poisson(rates).log_prob)(counts)
    np.testing.assert_allclose(got, poisson.logpmf(counts[:, None], rates), rtol=2e-5)


@pytest.mark.old_jax
@pytest.mark.parametrize("emission", ["categorical", "mixture"])
def test_first_and_second_derivatives_match_the_reference_with_gaps_and_zeros(float64, emission):
    rng = np.random.default_rng(0)
    model, direction = random_hmm(rng, 3, emission), random_hmm(rng, 3, emission)
    zeros = {"initial": [0.3, 0.7, 0], "transition": [[0.5, 0.5, 0], [0, 0.6, 0.4], [0, 0, 1]]}
    model = model.replace(**zeros)
    if emission == "categorical":
        model = model.replace(emission=hmm.Categorical((1 - np.eye(3, 4)) / 3))
    direction = jax.tree.map(jnp.subtract, direction, model)
    y = hmm_sequence(rng, model, 9, 0.2) if emission == "mixture" else np.array([1, 0, -1, 3, 1, 3])

    def ours(t):
        result = hmm.smooth(moved(model, direction, t), y)
        return result.log_likelihood + (result.probs[:, 1] ** 2).sum()

    def exact(t):
        _, probs, _, total = forward_backward(as_numpy(moved(model, direction, t)), y)
        return total + (probs[:, 1] ** 2).sum()

    # The zeros can only grow, so the differences are taken on one side.
    times = np.linspace(0, 1e-3, 7)
    polynomial = np.polynomial.Polynomial.fit(times, [exact(t) for t in times], 6)
    want = polynomial.deriv(1)(0), polynomial.deriv(2)(0)
    np.testing.assert_allclose(derivatives(ours), want, rtol=1e-4)


def test_the_derivative_survives_a_reversal_of_the_evidence_in_float32():
    model = hmm.HMM([1, 0], [[0.98, 0.02], [0, 1]], hmm.Poisson([[2], [9]]))
    y = np.repeat([2.0, 9, 2], [10, 40, 80])[:, None]
    direction = hmm.HMM([0, 0], [[-0.01, 0.01], [0, 0]], hmm.Poisson([[1], [1]]))
    want = differences(
        lambda t: forward_backward(moved(as_numpy(model), as_numpy(direction), t), y)[3]
    )
    got = derivatives(lambda t: hmm.log_likelihood(moved(model, direction, t), y))
    np.testing.assert_allclose(got, want, rtol=1e-3)


@pytest.mark.old_jax
def test_data_that_favour_an_unreachable_state_leave_values_and_derivatives_finite():
    model = hmm.HMM([0, 1], [[0.5, 0.5], [0, 1]], hmm.Gaussian([0, 2], [1, 1]))

    def score(t):
        track = hmm.smooth(model.replace(emission=hmm.Gaussian([0, 2 + t], [1, 1])), np.zeros(3000))
        return track.log_likelihood + track.probs[:, 0].sum()

    probs = hmm.smooth(model, np.zeros(3000)).probs
    np.testing.assert_allclose(probs, np.tile([0, 1], (3000, 1)), rtol=np.finfo(np.float32).eps)
    np.testing.assert_allclose(derivatives(score), [-6000, -3000], rtol=1e-4)


def test_sampled_counts_have_the_variance_of_their_rate():
    rates = np.array([0.5, 2e3, 5e3, 1e8])
    y = np.array(
        hmm.sample(jax.random.key(0), hmm.HMM([1], [[1]], hmm.Poisson([rates])), 40_000)[1]
    )
    np.testing.assert_allclose((y.mean(0) - rates) / np.sqrt(rates), 0, atol=0.02)
    np.testing.assert_allclose(y.var(0), rates, rtol=0.03)


def test_samples_follow_the_model_and_never_take_a_zero():
    transition = np.array([[0.7, 0.3, 0], [0, 0.5, 0.5], [0.2, 0, 0.8]])
    probs = np.array([[0, 0.5, 0.5, 0], [0.1, 0, 0, 0.9], [0.25] * 4])
    model = hmm.HMM([0, 1, 0], transition, hmm.Categorical(probs))
    states, y = hmm.sample(jax.random.key(0), model, 60_000)
    chex.assert_shape([states, y], (60_000,))
    assert states[0] == 1
    for pairs, want in (((states[:-1], states[1:]), transition), ((states, y), probs)):
        counts = np.zeros_like(want)
        np.add.at(counts, tuple(map(np.asarray, pairs)), 1)
        assert ((counts == 0) == (want == 0)).all()
        assert_close(counts / counts.sum(1, keepdims=True), want, 0.015)


def test_a_mixture_is_sampled_by_its_weights():
    model = random_hmm(np.random.default_rng(0), 2, "mixture")
    states, y = map(np.asarray, hmm.sample(jax.random.key(0), model, 40_000))
    means = np.einsum("km,kmd->kd", model.emission.gmms.weights, model.emission.gmms.means)
    np.testing.assert_allclose([y[states == k].mean(0) for k in range(2)], means, atol=0.05)


def test_posterior_samples_have_the_exact_joint_distribution():
    rng = np.random.default_rng(0)
    model, y = random_hmm(rng, 2, "categorical"), np.array([0, 3, -1, 2])
    keys = jax.random.split(jax.random.key(0), 40_000)
    paths = jax.vmap(lambda key: hmm.sample_posterior(key, model, y))(keys)
    every = np.array(list(itertools.product(range(2), repeat=4)))
    want = np.exp([path_score(as_numpy(model), y, path) for path in every])
    shares = np.bincount(paths @ np.array([8, 4, 2, 1]), minlength=16) / len(keys)
    np.testing.assert_allclose(shares, want / want.sum(), atol=0.008)


def test_a_long_posterior_sample_makes_the_expected_moves():
    rng = np.random.default_rng(0)
    model = random_hmm(rng, 3, "categorical").replace(
        transition=[[0.9, 0.1, 0], [0, 0.9, 0.1], [0.1, 0, 0.9]]
    )
    y, counts = hmm_sequence(rng, model, 20_000), np.zeros((3, 3))
    path = np.asarray(hmm.sample_posterior(jax.random.key(0), model, y))
    np.add.at(counts, (path[:-1], path[1:]), 1)
    np.testing.assert_allclose(counts, forward_backward(as_numpy(model), y)[2], rtol=0.1)
