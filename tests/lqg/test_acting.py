import jax
import numpy as np
import pytest

from probjax import lds, lqg
from tests.lqg.problems import random_control_problem, varying_control_problem
from tests.reference.lds import kalman_filter
from tests.support import as_numpy, assert_close

KEY, EYE = jax.random.key(0), np.eye(2)
SYSTEM = lds.LDS([0, 0], EYE, EYE / 2, EYE, [1, 0], 1, control=[0, 1])


def step_costs(run, Q, R):
    s, u = run.states[..., None], run.controls[..., None]
    return (s.mT @ Q @ s + u.mT @ R @ u)[..., 0, 0]


def assert_mean(samples, want):
    assert abs(samples.mean() - want) < 4 * samples.std() / len(samples) ** 0.5 < 0.05 * want


def test_a_long_run_costs_what_is_expected():
    system, Q, R = random_control_problem(np.random.default_rng(0), 2, 1, 1)
    plan = lqg.solve(system, Q, R)
    costs = step_costs(as_numpy(lqg.simulate(KEY, system, plan, 100_000)), Q, R)
    assert_mean(costs.reshape(100, -1).mean(1), plan.expected_cost)


def test_time_varying_runs_filter_act_and_cost_as_they_should():
    system, Q, R = varying_control_problem(np.random.default_rng(0), 7, 3, 2, 2)
    plan = lqg.solve(system, Q, R, horizon=7, terminal_cost=Q[0])
    keys = jax.random.split(KEY, 20_000)
    runs = as_numpy(jax.vmap(lambda key: lqg.simulate(key, system, plan, 7))(keys))
    ends = (runs.final_state @ Q[0] * runs.final_state).sum(1)
    assert_mean((step_costs(runs, Q, R).sum(1) + ends) / 7, plan.expected_cost)

    run = jax.tree.map(lambda x: x[0], runs)
    assert_close(run.means, kalman_filter(system, run.observations, run.controls)[0], 1e-5)
    assert_close(run.controls[3], lqg.act(plan, run.means[3], 3), 1e-5)
    assert_close((run.states, run.observations), lds.sample(keys[0], system, 7, run.controls), 1e-5)


def test_a_system_without_its_last_move_has_no_final_state():
    system = lds.LDS(0, 1, np.ones((2, 1, 1)), 1, 1, 1, control=1)
    assert lqg.simulate(KEY, system, 0.5, 3).final_state is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lqg.solve(SYSTEM.replace(control=None), EYE, 1), "system.control must be given"),
        (lambda: lqg.solve(SYSTEM, 1, 1), r"state_cost has shape \(\).*\(2, 2\)"),
        (lambda: lqg.solve(SYSTEM, [[1, 1], [0, 1]], 1), "state_cost must be symmetric"),
        (lambda: lqg.solve(SYSTEM, EYE, -1), "control_cost must be .* positive semi-definite"),
        (lambda: lqg.solve(SYSTEM, EYE, 1, terminal_cost=EYE), "terminal_cost needs a horizon"),
        (lambda: lqg.solve(SYSTEM, EYE, 1, horizon=0), "horizon must be an integer of at least 1"),
        (lambda: lqg.solve(SYSTEM, [EYE] * 3, 1), "state_cost has .* unless a horizon is given"),
        (lambda: lqg.solve(SYSTEM, [EYE] * 3, 1, horizon=4), "state_cost has .* each of 4 steps"),
        (lambda: lqg.solve(SYSTEM.replace(transition=[EYE] * 3), EYE, 1), "system.transition has"),
        (lambda: lqg.expected_cost(SYSTEM, EYE, EYE, 1), r"gain has shape \(2, 2\).*\(1, 2\)"),
        (lambda: lqg.simulate(KEY, SYSTEM, np.ones((3, 1, 2)), 4), "controller has .* 4 steps"),
        (lambda: lqg.act([[np.nan, 1]], [0, 0]), "controller must be finite"),
        (lambda: lqg.act(np.ones((3, 1, 2)), [0, 0]), "step must be given"),
        (lambda: lqg.act(np.ones((3, 1, 2)), [0, 0], 3), "step must hold indices from 0 to 2"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
