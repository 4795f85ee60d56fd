import jax
import jax.numpy as jnp
import numpy as np
import pytest
from statsmodels.api import Logit
from statsmodels.datasets import nile
from statsmodels.tools.numdiff import approx_hess
from statsmodels.tsa.statespace.structural import UnobservedComponents

from probjax import ConvergenceWarning, gmm, lds
from probjax._numerics.maximize import maximize
from tests.support import assert_close, derivatives, differences

X = np.random.default_rng(0).normal(3, 2, 50).astype(np.float32)
each_mode = pytest.mark.parametrize("dense", [True, False])


def gaussian(x):
    def log_likelihood(p):
        return -((x - p["mean"]) ** 2 / p["variance"] + jnp.log(p["variance"])).sum() / 2

    return log_likelihood


def gaussian_answer(x):
    variance = np.var(x, dtype=float)
    errors = [np.sqrt(variance / len(x)), variance * np.sqrt(2 / len(x))]
    return [np.mean(x, dtype=float), variance], errors


def one_of(functions, index):
    """The index is an array, so all the functions share one compilation."""
    index = jnp.array([index])
    return lambda p: jax.lax.switch(index[0], functions, p)


@pytest.mark.old_jax
def test_the_nile_reaches_the_published_variances_from_rough_starts():
    y = nile.load_pandas().data["volume"].to_numpy()
    peer = UnobservedComponents(y, "llevel", loglikelihood_burn=0)
    peer.initialize_known(np.zeros(1), np.full((1, 1), 1e7))
    published = np.array([15099, 1469.1])
    errors = np.sqrt(np.diag(np.linalg.inv(-approx_hess(published, peer.loglike))))

    def fit(start, logs):
        def log_likelihood(p):
            r, q = one_of([lambda p: p, jnp.exp], logs)(p)
            return lds.log_likelihood(lds.LDS(0, 1e7, 1, q, 1, r), y)

        return maximize(log_likelihood, np.array(start, float))

    for start in [(1, 1), (3e4, 3e4), (1e6, 1), (1, 1e6), (1e9, 1e-3), (1e-2, 3e6)]:
        raw, logs = fit(start, 0), fit(np.log(start), 1)
        np.testing.assert_allclose([raw.params, np.exp(logs.params)], [published] * 2, 1e-3)
        found = [raw.standard_errors, logs.standard_errors * published]
        np.testing.assert_allclose(found, [errors] * 2, 5e-3)
        assert raw.log_likelihood == pytest.approx(-641.5856, abs=1e-3)


@each_mode
def test_logistic_regression_in_wild_units_matches_statsmodels(dense):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 20)) + rng.normal(size=(2000, 1))
    y = rng.random(2000) < 1 / (1 + np.exp(-x @ rng.normal(0, 0.3, 20)))
    peer, units = Logit(y, x).fit(disp=False), np.logspace(-9, 9, 20)
    signed = np.where(y[:, None], x, -x) * units
    best = maximize(
        lambda w: jax.nn.log_sigmoid(signed @ w).sum(), np.zeros(20), standard_errors=dense
    )
    assert np.abs((best.params * units - peer.params) / peer.bse).max() < 1e-3
    if dense:
        np.testing.assert_allclose(best.standard_errors * units, peer.bse, 1e-3)
    else:
        assert best.standard_errors is None


@pytest.mark.old_jax
def test_changed_data_is_seen_and_compiles_nothing():
    x, events = X.copy(), []
    function = gaussian(x)

    def listen(event, *_, **__):
        events.append(event)

    maximize(function, {"mean": 0, "variance": 1})
    jax.monitoring.register_event_duration_secs_listener(listen)
    for change in (1e-6 * X, 1e6 * X, X + 1e4):
        x[:] = change
        best = maximize(function, {"mean": 0, "variance": 1})
        assert_close((best.params, best.standard_errors), gaussian_answer(x), 1e-3)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in events if "backend_compile" in event]


def test_a_changed_python_number_is_seen_and_float32_stays(float64):
    def function(p):
        return -((p - target) ** 2)

    for target in (1.0, 2.0):
        best = maximize(function, np.float32(0))
        assert best.params.dtype == best.log_likelihood.dtype == np.float32
        assert best.params == pytest.approx(target)


def test_a_model_can_be_the_parameters():
    best = maximize(lambda m: gmm.log_prob(m.replace(weights=[1]), X).sum(), gmm.GMM([1], [0], [1]))
    found = [(m.means[0], m.covs[0]) for m in (best.params, best.standard_errors)]
    assert_close(found, gaussian_answer(X), 1e-3)
    assert best.standard_errors.weights == np.inf


def test_vmap_covers_starts_and_data_and_a_bad_start_harms_no_other():
    def fit(x, variance):
        return maximize(gaussian(x), {"mean": 0, "variance": variance})

    best = jax.vmap(fit)(jnp.stack([X, 2 * X, X]), jnp.array([1e-3, 1e5, -1]))
    assert best.converged.tolist() == [True, True, False]
    assert_close(best.params["variance"][:2], X.var() * np.array([1, 4]), 1e-3)


AWKWARD = [
    lambda p: p[0] ** 2 - p[1] ** 2 - p[2] ** 2,
    lambda p: p[0] * p[1],
    lambda p: (p[0] - 1) ** 3 - p[1] ** 2,
    lambda p: jnp.log(p[0] + 1),
    lambda p: 1e-9 * p[0],
    lambda p: jnp.log(p[0] - 1),
    lambda p: -(jnp.sqrt(p[0] + 1) ** 2),
    lambda p: p[0] ** 2 - p[0] ** 4 / 2 - p[1] ** 2 - p[2] ** 2,
    lambda p: -50 * (p[0] + 3 * p[1] - 3) ** 2 - (p[2] - 1) ** 2 / 8,
    lambda p: -50 * ((p[0] + 1) * (p[1] + 2) - 3.3) ** 2 - (p[2] - 1) ** 2 / 8,
    lambda p: -jnp.exp(p[0]) - jnp.exp(p[1]) - (p[2] + jnp.exp(p[0]) - 1) ** 2 / 8,
]


@each_mode
def test_only_a_maximum_is_converged(dense):
    for index in range(7):
        with pytest.warns(ConvergenceWarning, match="maximize did not converge"):
            best = maximize(one_of(AWKWARD, index), np.zeros(3), standard_errors=dense)
        assert not best.converged
        assert not dense or np.isnan(best.standard_errors).all()
    escaped = maximize(one_of(AWKWARD, 7), np.zeros(3), standard_errors=dense)
    assert escaped.log_likelihood == pytest.approx(0.5)


def test_only_unidentified_parameters_have_infinite_errors():
    for index in (8, 9):
        for start in np.random.default_rng(0).random((10, 3)):
            errors = maximize(one_of(AWKWARD, index), start).standard_errors
            np.testing.assert_allclose(errors, [np.inf, np.inf, 2], 1e-4)
    errors = maximize(one_of(AWKWARD, 10), np.zeros(3)).standard_errors
    assert errors[:2].min() > 100
    assert errors[2] == pytest.approx(2, rel=1e-4)


def test_a_tolerance_of_zero_makes_every_iteration_silently(capsys):
    best = maximize(lambda p: -jnp.cosh(p[0] - 1), [0], tol=0, max_iters=30, progress=True)
    jax.effects_barrier()
    assert (best.num_iters, best.converged) == (30, False)
    assert best.params == [pytest.approx(1)]
    assert "30/30" in capsys.readouterr().err


def test_bad_input_is_named():
    for message, function, params, options in [
        (r"log_likelihood\(params\) has shape \(2,\)", jnp.sin, np.zeros(2), {}),
        ("params must be finite", jnp.sin, np.nan, {}),
        ("params must hold", jnp.sin, {}, {}),
        ("tol must be", jnp.sin, 0, {"tol": -1}),
    ]:
        with pytest.raises(ValueError, match=message):
            maximize(function, params, **options)


@each_mode
def test_derivatives_in_the_data_match_the_closed_form(float64, dense):
    direction = np.random.default_rng(1).normal(size=50)

    def score(t):
        start = {"mean": 0, "variance": 1}
        best = maximize(gaussian(X + t * direction), start, standard_errors=dense)
        return sum(jax.tree.leaves((best.params, best.standard_errors))) + best.log_likelihood

    def exact(t):
        params, errors = gaussian_answer(X + t * direction)
        return sum(params) + dense * sum(errors) - 25 * (1 + np.log(params[1]))

    np.testing.assert_allclose(derivatives(score), differences(exact), rtol=1e-5)
