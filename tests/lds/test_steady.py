import jax
import numpy as np
import pytest
from hypothesis import given
from scipy.linalg import solve_discrete_are

from probjax import ConvergenceWarning, lds
from probjax.lds import steady_state
from tests.models import random_lds
from tests.support import as_numpy, assert_close, derivatives, differences, each_case, moved, seeds

FIELDS = "transition", "transition_cov", "emission", "emission_cov"
EYE, FIRST, MOVING = np.eye(2), [[1, 0]], [[1, 1], [0, 1]]
TURNING = [[np.cos(0.5), np.sin(0.5)], [-np.sin(0.5), np.cos(0.5)]]


def system(*matrices):
    size = len(np.atleast_2d(matrices[0]))
    return lds.LDS(np.zeros(size), np.eye(size), *map(np.atleast_2d, matrices))


def reference(model):
    F, Q, H, R = (np.asarray(getattr(model, name), float) for name in FIELDS)
    P = solve_discrete_are(F.T, H.T, Q, R)
    gain = np.linalg.solve(H @ P @ H.T + R, H @ P).T
    return gain, P - gain @ H @ P, P


def answer(steady):
    return steady.gain, steady.cov, steady.predicted_cov


@pytest.mark.parametrize(
    "matrices",
    [
        (np.diag([1, 0.5]), np.diag([1e-8, 0]), FIRST, 1),
        (MOVING, np.diag([0, 1e-8]), FIRST, 1),
        (TURNING, 1e-8 * EYE, FIRST, 1),
        (MOVING, np.diag([0, 1]), FIRST, 0),
        (MOVING, np.diag([1, 0]), FIRST, 1),
        ([[2, 1], [0, -1.5]], 0 * EYE, FIRST, 1),
        ([[0.5, 1], [0, 0]], [[1, 2], [2, 4]], FIRST, 0),
        (np.diag([1.5, 0.9]), EYE, FIRST, 1),
    ],
    ids=["slow", "track", "cycle", "exact", "fixed slope", "unstable", "arma", "unseen"],
)
def test_awkward_models_match_scipy(matrices):
    model = system(*matrices)
    assert_close(answer(steady_state(model)), reference(model), 1e-5)


@given(seeds)
def test_random_models_match_scipy_in_any_units(seed):
    rng = np.random.default_rng(seed)
    model = as_numpy(random_lds(rng, 2, 2))
    model = model.replace(transition=model.transition * rng.uniform(0, 2))
    F, Q, H, R = (np.asarray(getattr(model, name), float) for name in FIELDS)
    s, y = 10.0 ** rng.integers(-7, 8, (2, 2, 1))
    steady = steady_state(system(F * s / s.T, Q * s * s.T, H * y / s.T, R * y * y.T))
    found = steady.gain / s * y.T, steady.cov / s / s.T, steady.predicted_cov / s / s.T
    assert_close(found, reference(model), 1e-5)


@pytest.mark.old_jax
@each_case("lds_[zm]*")
def test_hard_cases_are_the_limit_of_the_filter(case):
    model = system(*(case["input"][name] for name in FIELDS))
    steady, covs = steady_state(model), lds.filter(model, np.zeros((99, len(model.emission)))).covs
    sizes = np.sqrt(np.diag(steady.predicted_cov))
    assert (np.abs(steady.cov - covs[-1]) <= 1e-5 * np.outer(sizes, sizes)).all()


def test_precise_sensors_that_repeat_each_other_share_the_gain():
    steady = steady_state(system(0.5 * EYE, EYE, [[1, 0], [1, 0]], 1e-8 * EYE))
    assert_close((steady.gain[0], steady.cov[0, 0]), (np.full(2, 0.5), 5e-9), 1e-5)


@pytest.mark.parametrize(
    ("transition", "emission"),
    [(np.diag([0.5, 1.1]), FIRST), (EYE, FIRST), (EYE, [[0.3, 0.7]]), (MOVING, [[0, 1]])],
)
def test_a_hidden_state_that_grows_is_reported(transition, emission):
    with pytest.warns(ConvergenceWarning, match="no steady state"):
        assert not steady_state(system(transition, EYE, emission, 1)).converged


def test_derivatives_match_differences_of_scipy(float64):
    rng = np.random.default_rng(0)
    direction = random_lds(rng, 2, 1).replace(emission_cov=[[0]])
    direction = direction.replace(transition_cov=[[1, 0], [0, 0]])
    models = [random_lds(rng, 2, 1), system([[1.25, -0.5], [1, 0]], np.diag([1, 0]), [[1, 2]], 0)]

    def score(solve, model):
        return lambda t: sum((x**2).sum() for x in solve(moved(model, direction, t)))

    ours = jax.jit(lambda model: derivatives(score(lambda m: answer(steady_state(m)), model)))
    for model in models:
        np.testing.assert_allclose(ours(model), differences(score(reference, model)), rtol=1e-5)
