import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probjax import hmm
from tests.hmm.test_inference import assert_hard_case
from tests.models import hmm_sequence, random_hmm
from tests.reference.hmm import best_score, forward_backward, path_score
from tests.support import as_numpy, assert_close, derivatives, each_case, moved


def assert_matches_reference(model, y):
    filtered, smoothed, _, total = forward_backward(as_numpy(model), y)
    assert_close(hmm.filter(model, y, method="parallel"), (filtered, total), 2e-5)
    assert_close(hmm.smooth(model, y, method="parallel"), (smoothed, total), 2e-5)
    score = path_score(as_numpy(model), y, np.asarray(hmm.viterbi(model, y, method="parallel")))
    assert score == pytest.approx(best_score(as_numpy(model), y), abs=1e-4)


@each_case("hmm_*")
def test_hard_cases(no_fallback, case):
    assert_hard_case(case, method="parallel")


@pytest.mark.old_jax
def test_time_varying_transitions_and_gaps_match_the_reference(no_fallback):
    rng = np.random.default_rng(0)
    model = random_hmm(rng, 3, "poisson").replace(transition=rng.dirichlet(np.ones(3), (200, 3)))
    assert_matches_reference(model, hmm_sequence(rng, model, 200, 0.2))


def test_a_chain_that_never_forgets_matches_the_reference(no_fallback):
    onward = [[0.999, 0.001, 0], [0, 0.999, 0.001], [0, 0, 1]]
    model = hmm.HMM([1, 0, 0], onward, hmm.Gaussian([[0], [1], [5]], np.ones((3, 1, 1))))
    y = np.repeat([0.0, 1, 5], 1000) + np.random.default_rng(0).normal(size=3000)
    assert_matches_reference(model, np.float32(y).astype(float)[:, None])


def test_an_outlier_that_only_an_unreachable_state_explains_changes_nothing():
    moves = [[0.9, 0.1, 0], [0.1, 0.9, 0], [0, 0, 1]]
    model = hmm.HMM([0.5, 0.5, 0], moves, hmm.Gaussian([-0.2, 0.2, 0], [1, 1, 1e10]))
    y = np.random.default_rng(0).normal(size=400)
    y[100] = 1e5
    got, want = (hmm.filter(model, y, method=method) for method in ("parallel", "sequential"))
    assert_close(got, want, 1e-5)


@pytest.mark.old_jax
def test_the_path_that_is_traced_only_when_compiled_gives_the_same():
    rng = np.random.default_rng(0)
    model = random_hmm(rng, 2, "categorical")
    y = hmm_sequence(rng, model, 600, 0.1).reshape(2, 300)

    def results(method):
        each = jax.value_and_grad(functools.partial(hmm.log_likelihood, method=method))
        return jax.jit(jax.vmap(each, (None, 0)))(model, y)

    assert_close(results("parallel"), results("sequential"), 1e-5)


def test_derivatives_equal_the_sequential_ones_also_at_zeros(no_fallback, float64):
    rng = np.random.default_rng(0)
    model, direction = random_hmm(rng, 3, "categorical"), random_hmm(rng, 3, "categorical")
    model = model.replace(transition=[[0.7, 0.3, 0], [0, 0.6, 0.4], [0.2, 0, 0.8]])
    y = hmm_sequence(rng, model, 50, 0.2)

    def slopes(method):
        def total(t):
            return hmm.log_likelihood(moved(model, direction, t), y, method=method)

        def beliefs(model):
            return (hmm.smooth(model, y, method=method).probs[:, 0] * jnp.arange(50)).sum()

        return derivatives(total), jax.jit(jax.grad(beliefs))(model)

    assert_close(slopes("parallel"), slopes("sequential"), 1e-9)


def test_batches_and_samples_equal_the_sequential_ones(no_fallback):
    rng = np.random.default_rng(0)
    model = random_hmm(rng, 3, "categorical")
    y = np.stack([hmm_sequence(rng, model, 60, 0.1) for _ in range(3)])

    def results(method):
        return (
            jax.vmap(lambda y: hmm.smooth(model, y, method=method))(y),
            hmm.e_step(model, y, lengths=[60, 1, 33], weights=[1, 2, 0.5], method=method),
            hmm.sample_posterior(jax.random.key(0), model, y[0], method=method),
        )

    assert_close(results("parallel"), results("sequential"), 1e-5)
