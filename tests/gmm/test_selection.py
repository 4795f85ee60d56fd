"""What comparing fits relies on: the criterion, restarts, sweeps, and invariance."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

from probjax import ConvergenceWarning, gmm
from tests.models import points_near, random_gmm
from tests.support import assert_close, seeds, with_gaps

IRIS = load_iris().data
KEYS = jax.random.split(jax.random.key(0), 4)


@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "spherical"])
def test_bic_equals_scikit_learn(covariance):
    peer = GaussianMixture(3, covariance_type=covariance, random_state=0).fit(IRIS)
    covs = [peer.covariances_] * 3 if covariance == "tied" else peer.covariances_
    model, counts = gmm.GMM(peer.weights_, peer.means_, covs), np.arange(150) % 3
    x = np.where(np.arange(150)[:, None] < 9, np.nan, IRIS)
    want = peer.bic(np.repeat(IRIS[9:], counts[9:], 0))
    assert gmm.bic(model, x, weights=counts) == pytest.approx(want, rel=1e-5)
    if covariance == "tied":
        want = peer.bic(IRIS) + 20 * np.log(150)
        assert gmm.bic(model, IRIS, covariance="full") == pytest.approx(want, rel=1e-5)


# From mclust's reference page for mclustLoglik. "full" is in test_learning.py.
@pytest.mark.parametrize(
    ("covariance", "published", "count"),
    [("tied", -256.3547, 24), ("diag", -307.1808, 26), ("spherical", -384.3168, 17)],
)
def test_iris_reaches_the_published_likelihood_or_better(covariance, published, count):
    for key in KEYS:
        fit = gmm.fit(key, IRIS, 3, covariance=covariance)
        assert fit.log_likelihood >= published
    penalty = gmm.bic(fit.model, IRIS, weights=np.ones(150)) + 2 * fit.log_likelihood
    assert penalty / np.log(150) == pytest.approx(count, abs=1e-3)


def test_keys_and_ridges_can_be_vmapped():
    def fit(key, ridge):
        return gmm.fit(key, IRIS, 3, covariance="diag", ridge=ridge).log_likelihood

    ridges = [0.0, 0.01, 0.1, 1.0]
    assert_close(
        list(jax.vmap(fit)(KEYS, jnp.array(ridges))),
        list(map(fit, KEYS, ridges, strict=True)),
        1e-4,
    )


def test_empty_and_collapsed_components_give_no_nan():
    x = np.vstack([IRIS[:147, :3], np.full((3, 3), 50)])
    start = gmm.GMM([0.4, 0.3, 0.3], [x[0], x[-1], np.full(3, -1e4)], [np.eye(3)] * 3)
    fit = gmm.em(start, x, max_iters=10, tol=0)
    np.testing.assert_allclose(fit.model.weights, [0.98, 0.02, 0], 1e-6)
    gaps = with_gaps(np.random.default_rng(0), x[-30:], 0.3)
    given = gmm.condition(fit.model, [50, np.nan, np.nan])
    chex.assert_tree_all_finite(
        (fit, gmm.impute(fit.model, gaps), gmm.posterior(given, gaps * np.nan))
    )


@given(seeds)
def test_units_origins_and_the_order_of_components_change_nothing(seed):
    rng = np.random.default_rng(seed)
    model = random_gmm(rng)
    x = with_gaps(rng, points_near(rng, model, 150)[1], 0.1)
    units, shift, order = 10.0 ** rng.integers(-9, 9, 3), rng.normal(0, 30, 3), rng.permutation(3)

    def changed(model):
        weights, means, covs = (np.asarray(leaf)[order] for leaf in jax.tree.leaves(model))
        return gmm.GMM(weights, (means + shift) * units, covs * np.outer(units, units))

    y = (x + shift) * units
    fit, other = (gmm.em(*pair, max_iters=10, tol=0) for pair in [(model, x), (changed(model), y)])
    jacobian = (~np.isnan(x) @ np.log(units)).sum()
    assert other.log_likelihood == pytest.approx(float(fit.log_likelihood) - jacobian, abs=1e-2)
    x, y = x[:30], y[:30]
    assert_close(gmm.posterior(other.model, y), gmm.posterior(fit.model, x)[:, order], 1e-3)
    assert_close(gmm.impute(other.model, y) / units - shift, gmm.impute(fit.model, x), 1e-3)


def test_bic_never_prefers_a_collapse_onto_a_discrete_column():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=200), rng.random(200) < 0.4, np.full(200, 7)])
    start = gmm.GMM([0.5, 0.5], [[0, 0, 7], [0, 1, 7]], np.full((2, 3), 0.1))
    with pytest.warns(ConvergenceWarning, match="collapsed onto one value of column 1"):
        assert gmm.bic(gmm.em(start, x).model, x) == np.inf
    # A constant column is the same for every model, so it rules none out.
    x[:, 1] += 0.1 * rng.normal(size=200)
    assert np.isfinite(gmm.bic(gmm.em(start, x).model, x))
    assert np.isfinite(gmm.bic(gmm.GMM([0.5, 0.5], [0, 0], [1e-8, 1e8]), [1e-4, 1e4]))


def test_bic_refuses_weights_that_leave_it_no_penalty():
    with pytest.raises(ValueError, match="add up to 1, which leaves BIC no penalty"):
        gmm.bic(gmm.GMM([1], [0], [1]), [-1, 0, 1, 2], weights=np.full(4, 0.25))
