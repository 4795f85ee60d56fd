import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

from probjax import gmm
from tests.models import points_near, random_gmm
from tests.reference import gmm as reference
from tests.support import (
    as_numpy,
    assert_close,
    derivatives,
    differences,
    each_case,
    seeds,
    shared_file,
    with_gaps,
)

KEYS = jax.random.split(jax.random.key(0), 10)


def problem(seed=0, num_points=150, gaps=0.0, **options):
    rng = np.random.default_rng(seed)
    model = random_gmm(rng, **options)
    labels, x = points_near(rng, model, num_points)
    return model, labels, with_gaps(rng, x, gaps)


def test_iris_reaches_the_published_likelihood_from_any_key():
    x = load_iris().data
    for key in KEYS:
        fit = gmm.fit(key, x, 3)
        assert fit.converged
        assert fit.log_likelihood == pytest.approx(-180.1855, abs=1e-3)


def test_old_faithful_reaches_the_published_fit():
    fit = gmm.fit(KEYS[0], pd.read_csv(shared_file("data/faithful.csv")), 2)
    assert fit.log_likelihood == pytest.approx(-1130.264, abs=1e-3)
    np.testing.assert_allclose(
        np.sort(fit.model.means, 0), [[2.0364, 54.479], [4.2897, 79.968]], 1e-3
    )


@pytest.mark.old_jax
@each_case("gmm_fit_*")
def test_hard_cases(case):
    x, size = case["input"]["points"], case["input"]["num_components"]
    for key in KEYS:
        fit = gmm.fit(key, x, size)
        found = gmm.posterior(fit.model, x).argmax(1).tolist()
        assert (
            len(set(zip(found, case["expect"]["labels"], strict=True))) == len(set(found)) == size
        )
        log_probs = gmm.log_prob(fit.model, x)
        assert log_probs.mean() >= case["expect"]["min_mean_log_prob"]
        assert fit.log_likelihood == pytest.approx(float(log_probs.sum()), rel=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "spherical"])
def test_em_equals_scikit_learn_step_for_step(float64, covariance):
    model, _, x = problem(covariance=covariance)
    x, covs = x.astype(float), np.asarray(model.covs[0] if covariance == "tied" else model.covs)
    peer = GaussianMixture(
        3,
        covariance_type=covariance,
        max_iter=5,
        tol=0,
        reg_covar=0,
        weights_init=model.weights,
        means_init=model.means,
        precisions_init=np.linalg.inv(covs) if covariance in ("full", "tied") else 1 / covs,
    ).fit(x)
    fit = gmm.em(model, x, max_iters=5, tol=0, covariance=covariance)
    want = peer.weights_, peer.means_, np.broadcast_to(peer.covariances_, model.covs.shape)
    assert_close(fit.model, want, 1e-9)
    assert fit.log_likelihood == pytest.approx(peer.score(x) * len(x), rel=1e-10)


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_a_step_with_gaps_weights_and_labels_matches_the_reference(covariance):
    model, labels, x = problem(gaps=0.3, covariance=covariance)
    weights, labels = np.arange(150) % 4, np.where(np.arange(150) % 3, -1, labels)
    shards = (
        gmm.e_step(model, x[part], weights=weights[part], labels=labels[part])
        for part in np.split(np.arange(150), 3)
    )
    *want, covs = reference.em_step(as_numpy(model), x.astype(float), weights, labels)
    want.append(covs if covariance == "full" else np.diagonal(covs, 0, 1, 2))
    assert_close(gmm.m_step(model, sum(shards)), want, 1e-5)


@pytest.mark.parametrize(
    ("dimension", "covariance"), [(2, "full"), (11, "full"), (6, "diag"), (20, "spherical")]
)
def test_large_data_gives_the_statistics_of_its_small_shards(dimension, covariance):
    # Only the whole is large enough to expand the quadratic form, and only where that is safe.
    for separation, spread, gaps in [(2, 1, 0), (3000, 1, 0), (2, 1e-3, 0), (2, 1, 0.01)]:
        model, labels, x = problem(
            0, 12_000, gaps, dimension=dimension, separation=separation, covariance=covariance
        )
        centres = np.asarray(model.means)[labels]
        x, weights = centres + spread * (x - centres), 1.0 + labels
        whole = gmm.e_step(model, x, weights=weights)
        shards = sum(gmm.e_step(model, x[i::2], weights=weights[i::2]) for i in range(2))
        assert_close(gmm.m_step(model, whole), gmm.m_step(model, shards), 5e-5)
        assert whole.log_likelihood == pytest.approx(float(shards.log_likelihood), rel=1e-5)


@given(seeds)
def test_em_never_lowers_the_likelihood_and_units_change_nothing(seed):
    model, _, x = problem(seed, gaps=0.1 * (seed % 2))
    units = 10.0 ** np.random.default_rng(seed).integers(-9, 9, 3)
    fit = gmm.em(model, x, max_iters=10, tol=0)
    assert (np.diff(fit.history) > -1e-3).all()
    assert fit.history[0] == pytest.approx(float(gmm.log_prob(model, x).sum()), rel=1e-5)

    def rescaled(model, units):
        return gmm.GMM(model.weights, model.means * units, model.covs * np.outer(units, units))

    other = gmm.em(rescaled(model, units), x * units, max_iters=10, tol=0)
    assert_close(rescaled(other.model, 1 / units), fit.model, 1e-3)


def test_em_stops_early_and_pads_its_history():
    model, _, x = problem()
    fit = gmm.em(model, x)
    assert fit.converged
    assert 1 < fit.num_iters < 200
    assert (fit.history[fit.num_iters :] == fit.log_likelihood).all()
    assert fit.log_likelihood == pytest.approx(float(gmm.log_prob(fit.model, x).sum()), rel=1e-6)


def test_a_start_with_free_covariances_is_tied_before_the_first_iteration():
    x = load_iris().data
    result = gmm.em(gmm.fit_labeled(x, load_iris().target, 3), x, covariance="tied")
    assert (result.model.covs == result.model.covs[0]).all()
    assert float(result.log_likelihood) == pytest.approx(-256.354, abs=2e-3)


def test_fields_that_are_not_learned_stay_as_given():
    model, _, x = problem(size=1)
    learned = gmm.em(model, x, learn="covs").model
    chex.assert_trees_all_equal(learned.means, model.means)
    deviations = x - np.asarray(model.means)
    assert_close(learned.covs[0], deviations.T @ deviations / len(x), 1e-5)


def test_a_component_without_data_keeps_its_shape_and_gets_no_weight():
    model, _, x = problem()
    model = model.replace(means=model.means.at[2].set(1e4))
    fit = gmm.em(model, x)
    assert fit.converged
    assert fit.model.weights[2] == 0
    chex.assert_trees_all_close(fit.model.covs[2], model.covs[2])


def test_a_start_far_from_tight_data_recovers():
    model, _, x = problem(size=1)
    fit = gmm.em(model.replace(means=model.means + 1e5), x)
    assert_close(fit.model.covs[0], np.cov(x.T, bias=True), 1e-4)


def test_more_components_than_distinct_points_gives_a_valid_model():
    x = np.tile([[0.0, 1, 0], [5, 1, 0]], (120, 1))
    chex.assert_tree_all_finite(gmm.log_prob(gmm.fit(KEYS[0], x, 3).model, x))


def test_fit_labeled_gives_each_class_its_moments():
    _, labels, x = problem()
    x = x + np.float32(1e4)
    model = gmm.fit_labeled(x, labels, 4)
    assert model.weights[3] == 0
    chex.assert_tree_all_finite(gmm.log_prob(model, x))
    for k in range(3):
        members = x[labels == k].astype(float)
        want = len(members) / len(x), members.mean(0), np.cov(members.T, bias=True)
        assert_close([leaf[k] for leaf in jax.tree.leaves(model)], want, 1e-5)


def test_fit_labeled_with_gaps_is_a_fixed_point_of_the_reference():
    _, labels, x = problem(gaps=0.2)
    model = gmm.fit_labeled(x, labels, 3)
    assert_close(
        model, reference.em_step(as_numpy(model), x.astype(float), np.ones(150), labels), 1e-6
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_fine_tolerance_goes_on_where_the_likelihood_has_turned_flat(seed):
    model, _, x = problem(seed, gaps=0.2)
    fit = gmm.em(model, x, tol=1e-9)
    assert fit.converged
    want = reference.em_step(as_numpy(fit.model), x.astype(float), np.ones(150), np.full(150, -1))
    # Judged by the likelihood alone, these runs would end with steps of 2e-4 or more.
    assert_close(fit.model, want, 2e-5)


def test_the_ridge_is_a_share_of_each_columns_variance_and_can_be_vmapped():
    model, _, x = problem(size=1)
    stats = gmm.e_step(model, x)
    covs = jax.vmap(lambda ridge: gmm.m_step(model, stats, ridge=ridge).covs[0])(
        jnp.array([0, 0.5])
    )
    assert_close(covs[1] - covs[0], np.diag(x.var(0) / 2), 1e-5)


@pytest.mark.parametrize(
    ("options", "num_steps"), [({"tol": 1e-15}, 2000), ({"tol": 0, "max_iters": 2}, 2)]
)
def test_em_has_first_and_second_derivatives(float64, options, num_steps):
    model, _, x = problem(size=2, dimension=2, covariance="diag", gaps=0.1, separation=3)
    direction = np.random.default_rng(1).normal(size=x.shape)

    def score(t, **options):
        fit = gmm.em(model, x + t * direction, **options)
        return fit.model.means[0, 0] + fit.model.covs[1, 1] + fit.log_likelihood / 100

    want = differences(lambda t: score(t, tol=0, max_iters=num_steps))
    np.testing.assert_allclose(derivatives(lambda t: score(t, **options)), want, rtol=1e-4)


def test_a_distant_outlier_leaves_the_other_components_alone():
    labels = np.arange(300) % 2
    x = np.random.default_rng(0).normal(size=300) + 8 * labels
    x[0], labels[0] = 1e8, 2
    for unit in (1, 1e-15):
        covs = gmm.fit_labeled(x * unit, labels, 3).covs.ravel()[:2] / unit**2
        assert_close(covs, np.array([x[labels == k].var() for k in (0, 1)]), 1e-5)
