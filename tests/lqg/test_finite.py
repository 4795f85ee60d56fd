import numpy as np
import pytest
from hypothesis import given

from probjax import ConvergenceWarning, lds, lqg
from tests.lqg.problems import in_units, random_control_problem, varying_control_problem
from tests.reference import lqg as reference
from tests.support import as_numpy, assert_close, derivatives, differences, moved, seeds

EYE, ONE, LONG = np.eye(2), np.eye(1), 3000


def solve(system, Q, R, terminal, horizon):
    plan = lqg.solve(system, Q, R, horizon=horizon, terminal_cost=terminal)
    return plan.gain, plan.offset, plan.cost_to_go, plan.expected_cost


def expected(system, Q, R, terminal, horizon):
    gain, offset, P = reference.finite_regulator(as_numpy(system), Q, R, horizon, terminal)
    cost = reference.finite_cost(as_numpy(system), gain, offset, Q, R, horizon, terminal)
    return gain, offset, P, cost


def system(transition, control=((0,), (1,))):
    return lds.LDS([1, 1], EYE, transition, EYE, [[1, 0.5]], ONE, control, [0.5, -1])


@pytest.mark.old_jax
@given(seeds)
def test_time_varying_problems_match_the_textbook_recursion(seed):
    model, Q, R = varying_control_problem(np.random.default_rng(seed), 7, 3, 2, 2)
    assert_close(solve(model, Q, R, Q[0], 7), expected(model, Q, R, Q[0], 7), 1e-5)


def test_any_gain_costs_what_its_moments_say():
    rng = np.random.default_rng(0)
    model, Q, R = varying_control_problem(rng, 7, 3, 2, 2)
    gain = rng.normal(size=(7, 2, 3)) / 3
    want = reference.finite_cost(model, gain, np.zeros(2), Q, R, 7, Q[0])
    assert_close(lqg.expected_cost(model, gain, Q, R, terminal_cost=Q[0]), want, 1e-5)


def test_one_step_costs_the_initial_state_and_needs_no_move():
    model = lds.LDS(3, 4, np.zeros((0, 1, 1)), 1, 1, 1, control=1)
    plan = lqg.solve(model, 2, 0, horizon=1)
    assert_close((plan.gain, plan.cost_to_go, plan.expected_cost), (0, 2, 2 * (9 + 4)), 1e-6)


@pytest.mark.parametrize(
    ("transition", "Q", "R", "terminal"),
    [
        ([[1, 1], [0, 1]], 0 * EYE, ONE, np.diag([1e8, 0])),
        ([[1, 1], [0, 1]], 0 * EYE, ONE, 1e9 * EYE),
        ([[1, 1], [0, 1]], np.diag([1, 0]), 1e10 * ONE, 0 * EYE),
        ([[2, 1], [0, -1.5]], np.ones((2, 2)), 0 * ONE, EYE),
        ([[1.5, 1], [0, 0.5]], np.diag([0, 1]), ONE, 0 * EYE),
    ],
    ids=["hit", "dock", "dear", "free", "unseen growth"],
)
def test_long_horizons_stay_right_and_semidefinite(transition, Q, R, terminal):
    gain, offset, P, cost = solve(system(transition), Q, R, terminal, LONG)
    want = reference.finite_regulator(as_numpy(system(transition)), Q, R, LONG, terminal)
    for t in (0, 1000, LONG - 100, LONG - 5):
        law, wanted_law = np.c_[gain[t], offset[t]], np.c_[want[0][t], want[1][t]]
        assert_close((law, P[t]), (wanted_law, want[2][t]), 1e-4)
    assert np.isfinite(cost)
    variances = np.linalg.eigvalsh(np.asarray(P, float))
    assert (variances[:, 0] >= -1e-6 * variances[:, 1]).all()


def test_a_long_horizon_approaches_the_infinite_one_in_any_units():
    problem = random_control_problem(np.random.default_rng(0), 2, 1, 1)
    s, y, u = np.array([1e-6, 1e5]), np.array([1e4]), np.array([1e-5])
    model, Q, R = in_units(*problem, s, y, u)
    gain, offset, _, cost = solve(model.replace(emission_offset=None), Q, R, Q, LONG)
    want = reference.regulator(*problem)[:2]
    assert_close((gain[0] * s / u, offset[0] / u), want, 1e-5)
    assert_close(cost, reference.expected_cost(problem[0], *want, *problem[1:]), 10 / LONG)


def test_a_cost_that_overflows_is_reported():
    with pytest.warns(ConvergenceWarning, match="overflows"):
        plan = lqg.solve(system(np.diag([1.5, 0.5])), EYE, ONE, horizon=LONG, terminal_cost=EYE)
    assert not plan.converged
    assert plan.expected_cost == np.inf


def test_derivatives_match_differences_from_a_zero_terminal_cost(float64):
    rng = np.random.default_rng(0)
    problem, direction = (random_control_problem(rng, 2, 1, 1) for _ in range(2))

    def score(solve):
        return lambda t: sum((x**2).sum() for x in solve(*moved(problem, direction, t), t * EYE, 4))

    np.testing.assert_allclose(derivatives(score(solve)), differences(score(expected)), rtol=1e-5)
