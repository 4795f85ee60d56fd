import jax
import numpy as np
import pytest
from hypothesis import given
from scipy.linalg import solve_discrete_are

from probjax import ConvergenceWarning, lds, lqg
from tests.lqg.problems import in_units, random_control_problem
from tests.reference import lqg as reference
from tests.support import as_numpy, assert_close, derivatives, differences, moved, seeds

EYE, ONE, MOVING = np.eye(2), np.eye(1), [[1, 1], [0, 1]]
TURNING = np.array([[np.cos(0.5), np.sin(0.5)], [-np.sin(0.5), np.cos(0.5)]])


def system(transition, control=(0, 1), emission=(1, 0.5), offset=(0.5, -1)):
    """All of one shape, so that they share a compilation."""
    control = np.reshape(control, (2, 1))
    return lds.LDS([1, 1], EYE, transition, EYE, [emission], ONE, control, offset, [3])


def answer(plan):
    return plan.gain, plan.offset, plan.cost_to_go, plan.expected_cost


def expected(system, Q, R):
    gain, offset, P = reference.regulator(as_numpy(system), Q, R)
    return gain, offset, P, reference.expected_cost(as_numpy(system), gain, offset, Q, R)


@pytest.mark.old_jax
@pytest.mark.parametrize(
    ("transition", "Q", "R"),
    [
        (MOVING, np.diag([1, 0]), ONE),
        (MOVING, np.ones((2, 2)), 0 * ONE),
        (MOVING, EYE, 1e-10 * ONE),
        (TURNING, EYE, 1e8 * ONE),
        ([[1.5, 1], [0, 0.5]], np.diag([0, 1]), ONE),
        ([[2, 1], [0, -1.5]], 0 * EYE, ONE),
    ],
    ids=["singular Q", "zero R", "cheap", "dear", "unseen growth", "zero Q"],
)
def test_awkward_costs_match_scipy(transition, Q, R):
    problem = system(transition), Q, R
    assert_close(answer(lqg.solve(*problem)), expected(*problem), 1e-5)


CART_POLE = np.eye(4) + 1e-3 * np.array([[0, 1, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1], [0, 0, 20, 0]])


@pytest.mark.parametrize("weight", [1, 0])
@pytest.mark.parametrize(
    ("A", "B"),
    [
        (CART_POLE, 1e-3 * np.array([[0], [1], [0], [-2]])),
        (np.diag([1.0001, 1.0002, 0.5, 0.5]), np.full((4, 1), 1e-3)),
        (0.5 * np.eye(40) + 1.5 / 40, np.eye(40)),
    ],
    ids=["a cart-pole at 1 kHz", "slow twins", "forty states"],
)
def test_slow_and_large_systems_are_stabilised(A, B, weight):
    eye, R = np.eye(len(A)), np.eye(B.shape[1])
    plant = lds.LDS(0 * eye[0], eye, A, eye, eye, eye, B)
    A, B = as_numpy((plant.transition, plant.control))
    P = solve_discrete_are(A, B, weight * eye, R)
    want = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
    assert_close(lqg.solve(plant, weight * eye, R).gain, want, 1e-4)


@given(seeds)
def test_random_problems_match_scipy_in_any_units(seed):
    rng = np.random.default_rng(seed)
    problem = random_control_problem(rng, 2, 1, 1)
    s, y, u = (10.0 ** rng.integers(-6, 7, size) for size in (2, 1, 1))
    scaled = in_units(*problem, s, y, u)
    plan = lqg.solve(*scaled)
    found = plan.gain * s / u, plan.offset / u, plan.cost_to_go * np.outer(s, s), plan.expected_cost
    want = expected(*problem)
    # The gain comes from the rounded cost to go, and so shares its condition number.
    assert_close(found, want, 1e-5 + 2e-7 * np.linalg.cond(want[2]))
    assert_close(lqg.expected_cost(scaled[0], plan, *scaled[1:]), plan.expected_cost, 1e-5)


def test_free_controls_that_repeat_each_other_do_the_work_of_one():
    single, twice = system(MOVING), system(MOVING).replace(control=[[0, 0], [1, 1]])
    plan, (gain, offset, P, cost) = lqg.solve(twice, EYE, 0 * EYE), expected(single, EYE, 0 * ONE)
    found = plan.gain.sum(0), plan.offset.sum(), plan.cost_to_go, plan.expected_cost
    assert_close(found, (gain[0], offset[0], P, cost), 1e-5)


@pytest.mark.parametrize(("transition", "Q"), [(MOVING, np.diag([0, 1])), (TURNING, 0 * EYE)])
def test_a_free_state_on_the_edge_of_stability_is_the_limit_of_small_costs(transition, Q):
    plan = lqg.solve(system(transition), Q, ONE)
    for found, want in zip(
        answer(plan), expected(system(transition), Q + 1e-12 * EYE, ONE), strict=True
    ):
        np.testing.assert_allclose(found, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("transition", "control"),
    [
        (np.diag([1.1, 0.5]), [0, 1]),
        (TURNING @ np.diag([1.1, 0.5]) @ TURNING.T, TURNING[:, 1]),
        (MOVING, [1, 0]),
        (TURNING, [0, 0]),
    ],
)
def test_an_unstabilisable_system_is_reported(transition, control):
    with pytest.warns(ConvergenceWarning, match="not stabilisable"):
        plan = lqg.solve(system(transition, control), EYE, ONE)
    assert not plan.converged
    assert plan.expected_cost == np.inf
    assert all(np.isnan(x).all() for x in answer(plan)[:3])


def test_an_undetectable_system_has_a_gain_but_infinite_cost():
    blind = system(MOVING, emission=[0, 1])
    with pytest.warns(ConvergenceWarning, match="not detectable"):
        plan = lqg.solve(blind, EYE, ONE)
    assert not plan.converged
    assert_close(answer(plan), (*expected(system(MOVING), EYE, ONE)[:3], np.inf), 1e-5)
    with pytest.warns(ConvergenceWarning, match="not detectable"):
        assert lqg.expected_cost(blind, plan, EYE, ONE) == np.inf


def test_a_gain_costs_what_the_lyapunov_equation_says_or_inf():
    model, plan = system(MOVING), lqg.solve(system(MOVING), EYE, ONE)

    def cost(gain):
        return lqg.expected_cost(model, plan.replace(gain=np.array([gain])), EYE, ONE)

    for gain in ([0.1, 1.0], [1e-4, 0.02], [1.0, 2.0]):
        want = reference.expected_cost(as_numpy(model), np.array([gain]), plan.offset, EYE, ONE)
        assert cost(gain) == pytest.approx(float(want), rel=1e-4)
        assert cost(gain) > plan.expected_cost
    assert [cost(gain) for gain in ([0.0, 0.0], [0.0, 1.0], [-0.1, 1.0], [1.0, 3.0])] == [
        np.inf
    ] * 4


def test_gradient_descent_on_the_gain_stops_at_the_optimum():
    model = system(MOVING, offset=None)
    slope = jax.jit(jax.grad(lambda gain: lqg.expected_cost(model, gain, EYE, ONE)))
    gain, best = np.array([0.2, 0.8], np.float32), expected(model, EYE, ONE)[0][0]
    assert np.abs(slope(np.float32(best))).max() < 1e-5 * np.abs(slope(gain)).max()
    for _ in range(1000):
        gain = gain - 0.002 * slope(gain)
    assert_close(gain, best, 1e-4)


def test_derivatives_match_differences_of_scipy(float64):
    rng = np.random.default_rng(0)
    problem, direction = (random_control_problem(rng, 2, 1, 1) for _ in range(2))

    def score(solve):
        return lambda t: sum((x**2).sum() for x in solve(*moved(problem, direction, t)))

    ours = derivatives(score(lambda *problem: answer(lqg.solve(*problem))))
    np.testing.assert_allclose(ours, differences(score(expected)), rtol=1e-5)
