import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probjax import gmm
from tests.models import points_near, random_gmm
from tests.reference import gmm as reference
from tests.support import (
    as_numpy,
    assert_close,
    assert_expected,
    derivatives,
    differences,
    each_case,
    moved,
    with_gaps,
)


@pytest.mark.old_jax
@each_case("gmm_score_*")
def test_hard_cases(case):
    *fields, x = (case["input"][name] for name in ("weights", "means", "covs", "points"))
    model = gmm.GMM(*fields)
    assert_expected(case, log_prob=gmm.log_prob(model, x), posterior=gmm.posterior(model, x))


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical"])
def test_scores_match_the_reference_with_and_without_gaps(covariance):
    rng = np.random.default_rng(0)
    model = random_gmm(rng, 4, 5, covariance)
    for share in (0, 0.5):
        x = with_gaps(rng, points_near(rng, model, 200)[1], share)
        assert_close(gmm.log_prob(model, x), reference.log_prob(as_numpy(model), x), 1e-5)
        assert_close(gmm.posterior(model, x), reference.posterior(as_numpy(model), x), 1e-5)


def test_many_points_are_scored_in_order():
    rng = np.random.default_rng(0)
    model = random_gmm(rng, 5, 12)
    x = points_near(rng, model, 30_001)[1]
    assert_close(gmm.log_prob(model, x)[::300], reference.log_prob(as_numpy(model), x[::300]), 1e-5)


@pytest.mark.parametrize("share", [0, 0.3])
def test_derivatives_hold_at_gaps_and_at_a_zero_weight(float64, share):
    rng = np.random.default_rng(0)
    model = random_gmm(rng, separation=0.3).replace(weights=[0.4, 0.6, 0])
    x, direction = with_gaps(rng, points_near(rng, model, 20)[1], share), random_gmm(rng)

    def exact(t):
        # Probabilities are differentiated as given, so the reference does not renormalise them.
        changed = as_numpy(moved(model, direction, t))
        densities = np.exp(reference.log_joint(changed.replace(weights=np.ones(3)), x))
        return np.log(densities @ np.asarray(changed.weights)).sum()

    got = derivatives(lambda t: gmm.log_prob(moved(model, direction, t), x).sum())
    np.testing.assert_allclose(got, differences(exact, 1e-5), rtol=1e-3)


@each_case("gmm_score_*")
def test_gradients_are_finite_on_hard_cases(case):
    model = gmm.GMM(*(case["input"][name] for name in ("weights", "means", "covs")))
    gradient = jax.grad(lambda m: gmm.log_prob(m, case["input"]["points"]).sum())(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_samples_have_the_models_moments(covariance):
    model = random_gmm(np.random.default_rng(0), covariance=covariance).replace(
        weights=[0.3, 0, 0.7]
    )
    labels, x = map(np.asarray, gmm.sample(jax.random.key(0), model, 100_000))
    assert_close(np.bincount(labels) / len(labels), model.weights, 0.01)
    assert not (labels == 1).any()
    for k in (0, 2):
        assert_close(x[labels == k].mean(0), model.means[k], 0.03)
        assert_close(np.cov(x[labels == k].T), reference.full_covs(as_numpy(model))[k], 0.03)


@pytest.mark.parametrize("covs", [[[[2, 1], [1, 3]]], [[2, 3]]], ids=["full", "diag"])
def test_a_derivative_in_a_covariance_is_the_same_in_any_unit(covs):
    x, matrix = np.array([1.0, -4]), covs[0] if np.ndim(covs) == 3 else np.diag(covs[0])

    def score(log_scale, unit):
        model = gmm.GMM([1], [[0, 0]], jnp.array(covs) * unit**2 * jnp.exp(log_scale))
        return gmm.log_prob(model, x[None] * unit)[0]

    slopes = jax.vmap(jax.grad(score), (None, 0))(0.0, np.array([1e-14, 1, 1e14]))
    np.testing.assert_allclose(slopes, x @ np.linalg.solve(matrix, x) / 2 - 1, rtol=1e-5)
