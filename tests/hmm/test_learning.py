import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hmmlearn import hmm as hmmlearn
from hypothesis import given

import probjax as pj
from probjax import hmm
from tests.models import hmm_sequence, random_hmm
from tests.reference.hmm import forward_backward
from tests.support import as_numpy, assert_close, differences, seeds, shared_file


def test_the_earthquakes_give_the_published_steps_and_optimum():
    counts = pd.read_csv(shared_file("data/earthquakes.csv"))["count"]
    published = json.loads(shared_file("data/expected.json").read_text())["earthquakes"][
        "published"
    ]
    start = hmm.HMM(np.full(3, 1 / 3), 0.1 + 0.7 * np.eye(3), hmm.Poisson([10, 20, 30]))
    result = hmm.em(start, counts)
    want = [-342.90781, -332.12143, -330.63689, -328.52748]
    np.testing.assert_allclose(result.history[np.array([0, 1, 2, -1])], want, atol=2e-4)
    np.testing.assert_allclose(result.model.emission.rates, published["em_3"]["rates"], atol=2e-3)
    np.testing.assert_allclose(result.model.transition, published["em_3"]["transition"], atol=2e-4)
    for seed in range(5):
        found = hmm.fit(jax.random.key(seed), counts, 3, emission="poisson")
        assert float(found.log_likelihood) == pytest.approx(want[-1], abs=1e-3)


@pytest.mark.parametrize("emission", ["categorical", "poisson", "gaussian"])
def test_ragged_batches_agree_with_hmmlearn_in_float64(float64, emission):
    rng = np.random.default_rng(0)
    model = random_hmm(rng, 3, emission)
    lengths = [2500, 1, 40, 1800, 2400, 7]
    sequences = [hmm_sequence(rng, model, length) for length in lengths]
    options = {"n_iter": 3, "tol": -np.inf, "init_params": ""}
    peer, names = {
        "categorical": (hmmlearn.CategoricalHMM(3, **options), ["emissionprob_"]),
        "poisson": (hmmlearn.PoissonHMM(3, **options), ["lambdas_"]),
        "gaussian": (
            hmmlearn.GaussianHMM(3, "full", covars_prior=0, **options),
            ["means_", "covars_"],
        ),
    }[emission]
    names = ["startprob_", "transmat_", *names]
    for name, value in zip(names, jax.tree.leaves(as_numpy(model)), strict=True):
        setattr(peer, name, value)
    rows = np.concatenate(sequences).reshape(sum(lengths), -1)
    rows = rows if emission == "gaussian" else rows.astype(int)
    peer.fit(rows, lengths)

    batch, lengths = pj.pad(sequences)
    result = hmm.em(model, batch, lengths=lengths, max_iters=3, tol=0)
    assert_close(result.model, [getattr(peer, name) for name in names], 1e-9)
    assert float(result.log_likelihood) == pytest.approx(peer.score(rows, np.array(lengths)), 1e-11)
    got = hmm.bic(result.model, batch, lengths=lengths)
    assert float(got) == pytest.approx(peer.bic(rows, np.array(lengths)), 1e-11)


@given(seeds)
def test_em_never_lowers_the_likelihood_and_ends_at_its_own(seed):
    rng = np.random.default_rng(seed)
    y = hmm_sequence(rng, random_hmm(rng, 2, "mixture"), 300, 0.15)
    result = hmm.em(random_hmm(rng, 2, "mixture"), y, tol=1e-5, ridge=0.0)
    assert np.diff(result.history).min() > -1e-3
    want = forward_backward(as_numpy(result.model), y)[3]
    assert float(result.log_likelihood) == pytest.approx(want, rel=1e-4)


@pytest.mark.old_jax
@given(seeds)
def test_padding_shards_and_weights_change_nothing(seed):
    rng = np.random.default_rng(seed)
    model = random_hmm(rng, 3, "poisson")
    batch = np.stack([hmm_sequence(rng, model, 1500, 0.1) for _ in range(6)])
    lengths, weights = rng.choice([0, 1, 2, 40, 800, 1500], 6), rng.integers(0, 3, 6)
    lengths[0], weights[0] = 30, 1
    batch[np.arange(1500) >= lengths[:, None]] = rng.choice([np.inf, -7, np.nan])
    stats = hmm.e_step(model, batch, lengths=lengths, weights=weights)

    used = [(w, y[:n]) for w, y, n in zip(weights, batch, lengths, strict=True) if n]
    passes = [(w, forward_backward(as_numpy(model), y)) for w, y in used]
    want = [
        sum(w * p[1][0] for w, p in passes),
        *(sum(w * p[i] for w, p in passes) for i in (2, 3)),
    ]
    assert_close((stats.initial, stats.transition, stats.log_likelihood), want, 2e-5)
    halves = [weights * (np.arange(6) % 2 == i) + (np.arange(6) == 0) * (i - 0.5) for i in (0, 1)]
    shards = [hmm.e_step(model, batch, lengths=lengths, weights=w) for w in halves]
    assert_close(sum(shards), stats, 2e-5)


@pytest.mark.old_jax
def test_zeros_stay_and_a_state_without_data_keeps_its_parameters():
    transition = [[0.5, 0.5, 0], [0, 1, 0], [0.2, 0.3, 0.5]]
    model = hmm.HMM([1, 0, 0], transition, hmm.Gaussian([0, 5, 9], [1, 1, 7]))
    y = np.random.default_rng(0).normal(np.repeat([1, 6], 200))
    result = hmm.em(model, y).model
    assert ((result.transition == 0) == (model.transition == 0)).all()
    assert result.initial.tolist() == [1, 0, 0]
    assert_close(result.transition[2], model.transition[2], 0)
    assert (result.emission.means[2, 0], result.emission.covs[2]) == (9, 7)
    assert_close(result.emission.means[:2, 0], y.reshape(2, -1).mean(1), 1e-3)


@given(seeds)
def test_a_one_way_model_has_exact_counts_on_data_that_contradict_it(seed):
    transition = [[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]]
    model = hmm.HMM([1, 0, 0], transition, hmm.Poisson([[1], [100], [300]]))
    y = np.random.default_rng(seed).choice([1.0, 100, 300], (6, 1))
    want = forward_backward(as_numpy(model), y)[2]
    np.testing.assert_allclose(hmm.e_step(model, y).transition, want, rtol=1e-3, atol=1e-30)


def test_each_sequence_of_a_batch_starts_a_time_varying_transition_anew():
    rng = np.random.default_rng(0)
    model = random_hmm(rng, 2, "categorical").replace(transition=rng.dirichlet([1, 1], (19, 2)))
    sequences = [hmm_sequence(rng, model, length, 0.1) for length in (7, 20, 1)]
    batch, lengths = pj.pad(sequences)
    stats = hmm.e_step(model, batch, lengths=lengths)
    passes = [forward_backward(as_numpy(model), y) for y in sequences]
    want = [sum(p[i] for p in passes) for i in (2, 3)]
    assert_close((stats.transition, stats.log_likelihood), want, 1e-5)


def test_only_the_named_fields_are_learned():
    rng = np.random.default_rng(0)
    model = random_hmm(rng, 2, "gaussian").replace(transition=rng.dirichlet([3, 3], (49, 2)))
    y = hmm_sequence(rng, model, 50, 0.1)
    stats = hmm.e_step(model, y)
    result = hmm.m_step(model, stats, learn=("initial", "means"))
    assert_close(
        (result.transition, result.emission.covs), (model.transition, model.emission.covs), 1e-7
    )
    assert_close(result.initial, forward_backward(as_numpy(model), y)[1][0], 1e-5)
    assert_close(
        result.emission.means, hmm.m_step(model, stats, learn="emission").emission.means, 0
    )
    with pytest.raises(ValueError, match=r"varies with time.*maximize"):
        hmm.em(model, y)
    with pytest.raises(ValueError, match="rates"):
        hmm.em(model, y, learn="rates")


@pytest.mark.parametrize("emission", ["categorical", "mixture"])
def test_fit_does_at_least_as_well_as_the_truth(emission):
    true = random_hmm(np.random.default_rng(1), 2, emission, stay=0.9)
    y = np.asarray(hmm.sample(jax.random.key(0), true, 1500)[1])
    batch, lengths = pj.pad([y[:1000], y[1000:]])
    result = hmm.fit(jax.random.key(1), batch, 2, emission=emission, lengths=lengths)
    want = sum(forward_backward(as_numpy(true), part)[3] for part in (y[:1000], y[1000:]))
    assert want < result.log_likelihood < want + 40


class Exponential(hmm.Emission):
    rates: jax.Array

    def log_prob(self, observation):
        return jnp.log(self.rates) - self.rates * observation

    def statistics(self, observations, weights):
        return weights.sum(1), weights @ observations

    def maximize(self, statistics):
        return Exponential(statistics[0] / statistics[1])


def test_a_users_own_emission_is_learned_with_gaps_and_an_unused_state():
    y = np.random.default_rng(0).exponential(np.repeat([1, 100], 200))
    y[::7] = np.nan
    model = hmm.HMM([1, 0, 0], [[0.9, 0.1, 0], [0, 1, 0], [0, 0, 1]], Exponential([2, 0.1, 5]))
    want = [*1 / np.nanmean(y.reshape(2, -1), 1), 5]
    np.testing.assert_allclose(hmm.em(model, y).model.emission.rates, want, rtol=0.02)
    with pytest.raises(NotImplementedError, match="Exponential to define sample"):
        hmm.sample(jax.random.key(0), model, 5)


@pytest.mark.old_jax
def test_fixed_steps_on_a_long_sequence_have_a_second_derivative(float64):
    y = np.random.default_rng(0).poisson(np.repeat([2, 6, 2, 6], 25)).astype(float)

    def rate(t):
        start = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], hmm.Poisson([1 + t, 9 * (1 + t)]))
        return hmm.em(start, y, tol=0, max_iters=2).model.emission.rates[0]

    np.testing.assert_allclose(jax.jit(jax.hessian(rate))(0.0), differences(rate)[1], rtol=1e-4)
