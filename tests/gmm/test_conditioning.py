import jax
import numpy as np
import pytest

from probjax import gmm
from tests.models import points_near, random_gmm
from tests.reference import gmm as reference
from tests.support import as_numpy, assert_close, derivatives, differences, with_gaps

NAN = np.nan


def conditional(model, x):
    seen, means, covs = ~np.isnan(x), [], []
    for mean, cov in zip(model.means, reference.full_covs(model), strict=True):
        gain = np.linalg.solve(cov[np.ix_(seen, seen)], cov[seen]).T
        means.append(mean + gain @ (x - mean)[seen])
        covs.append(cov - gain @ cov[seen])
    return reference.posterior(model, x[None])[0], np.array(means), np.array(covs)


@pytest.mark.parametrize("covariance", ["full", "spherical"])
def test_condition_and_impute_match_the_reference(covariance):
    rng = np.random.default_rng(0)
    model = random_gmm(rng, covariance=covariance)
    x = with_gaps(rng, points_near(rng, model, 30)[1], 0.5)
    filled = np.asarray(gmm.impute(model, x))
    np.testing.assert_array_equal(filled[~np.isnan(x)], x[~np.isnan(x)])
    for row, found in zip(x, filled, strict=True):
        weights, means, covs = conditional(as_numpy(model), row.astype(float))
        given = as_numpy(gmm.condition(model, row))
        assert_close((given.weights, given.means, found), (weights, means, weights @ means), 1e-5)
        np.testing.assert_allclose(reference.full_covs(given), covs, atol=1e-5)


@pytest.mark.parametrize("covariance", ["full", "spherical"])
def test_a_conditioned_mixture_answers_further_questions(covariance):
    model = random_gmm(np.random.default_rng(0), covariance=covariance)
    first = np.array([NAN, 0.7, NAN])
    given = gmm.condition(model, first)
    x = np.asarray(gmm.sample(jax.random.key(0), given, 30)[1])
    assert (x[:, 1] == np.float32(0.7)).all()

    exact, rest = as_numpy(model), x * [1, NAN, 1]
    densities = reference.log_prob(exact, x) - reference.log_prob(exact, first[None])
    for points in (x, rest):
        assert_close(gmm.log_prob(given, points), densities, 1e-5)
        assert_close(gmm.posterior(given, points), reference.posterior(exact, x), 1e-5)
    assert_close(gmm.impute(given, rest * [1, 1, NAN]), gmm.impute(model, x * [1, 1, NAN]), 1e-5)
    assert_close(gmm.condition(given, [1, NAN, NAN]), gmm.condition(model, [1, 0.7, NAN]), 1e-5)

    assert (gmm.log_prob(given, x + 1) == -np.inf).all()
    with pytest.raises(ValueError, match=r"pinned, but x\[1\] is 2"):
        gmm.condition(given, [NAN, 2, NAN])
    with pytest.raises(ValueError, match="positive definite"):
        gmm.log_prob(given.replace(means=model.means), x)


def test_derivatives_pass_through_a_conditioned_mixture(float64):
    model = random_gmm(np.random.default_rng(0), 2, 2)

    def ours(t):
        given = gmm.condition(model.replace(covs=model.covs * (1 + t)), [0.5 + t, NAN])
        return gmm.log_prob(given, [[NAN, 1]])[0]

    def exact(t):
        scaled = as_numpy(model.replace(covs=model.covs * (1 + t)))
        return np.diff(reference.log_prob(scaled, np.array([[0.5 + t, NAN], [0.5 + t, 1]])))[0]

    np.testing.assert_allclose(derivatives(ours), differences(exact), rtol=1e-5)
