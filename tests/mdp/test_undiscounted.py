import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from hypothesis import given, settings
from scipy.optimize import linprog

from probjax import ConvergenceWarning, mdp, problems
from tests.reference import mdp as reference
from tests.support import as_numpy, assert_close, seeds


def random_walk(size):
    """Leaving on the left pays -1 and on the right +1. The last state is the end."""
    states = np.arange(size + 1)
    successors = np.stack([(states - 1) % (size + 1), states + 1], -1)
    successors[-1] = size
    rewards = np.zeros((size + 1, 1, 2))
    rewards[0, 0, 0], rewards[size - 1, 0, 1] = -1, 1
    return mdp.MDP(mdp.Sparse(successors[:, None], np.full(rewards.shape, 0.5)), rewards, 1)


@pytest.mark.parametrize("solver", [mdp.solve, mdp.value_iteration])
@settings(max_examples=60)
@given(seeds)
def test_small_models_with_free_cycles_equal_a_search_over_policies(solver, seed):
    rng = np.random.default_rng(seed)
    # Action 0 ends the episode and pays anything. The others cost something or nothing.
    successors, chances = rng.integers(5, size=(5, 3, 2)), rng.choice([0, 0.25, 0.5], (5, 3))
    rewards = -0.7 * rng.integers(3, size=(5, 3)) * (rng.random((5, 3)) < 0.5)
    successors[:, 0], rewards[:, 0] = 4, rng.normal(size=5)
    successors[4], rewards[4] = 4, 0
    probs = np.stack([chances, 1 - chances], -1)
    model = mdp.MDP(mdp.Sparse(successors, probs), rewards, 1)

    plan, truth = solver(model), reference.search(as_numpy(model))
    assert plan.converged
    assert np.abs(plan.values - truth).max() <= plan.error_bound + 1e-12 < 1e-4
    assert_close(mdp.evaluate(model, plan.policy), truth, 1e-5)


@pytest.mark.parametrize(("name", "chance"), [("FrozenLake-v1", 14 / 17), ("FrozenLake8x8-v1", 1)])
def test_the_policy_reaches_the_goal_where_waiting_ties_with_it(name, chance):
    model = mdp.from_gymnasium(gymnasium.make(name), 1)
    plan = mdp.solve(model)
    assert abs(plan.values[0] - chance) <= plan.error_bound < 1e-4
    assert mdp.evaluate(model, plan.policy)[0] == pytest.approx(chance, abs=1e-5)


def test_the_gambler_has_the_published_values():
    capital, stake = np.arange(101)[:, None], np.arange(51)
    allowed = stake <= np.minimum(capital, 100 - capital)
    successors = np.clip(np.stack([capital + stake, capital - stake], -1), 0, 100)
    rewards = np.where(allowed, 0.4 * ((capital + stake == 100) & (stake > 0)), -np.inf)
    plan = mdp.solve(mdp.MDP(mdp.Sparse(successors, np.tile([0.4, 0.6], (101, 51, 1))), rewards, 1))
    want = [0.002065625, 0.043463497, 0.16, 0.4, 0.403098437, 0.964332967]
    np.testing.assert_allclose(plan.values[np.array([1, 10, 25, 50, 51, 99])], want, rtol=1e-5)
    assert (plan.policy[1:100] > 0).all()


@pytest.mark.parametrize("size", [19, 399, 1099])
def test_a_random_walk_has_linear_values(size):
    values = mdp.evaluate(random_walk(size), np.zeros(size + 1, int))
    np.testing.assert_allclose(values[:-1], np.linspace(-1, 1, size + 2)[1:-1], atol=1e-6)


def test_the_derivative_in_a_reward_counts_the_visits_even_when_all_rewards_are_zero():
    model = random_walk(19)
    slope = jax.grad(lambda r: mdp.solve(model.replace(rewards=r)).values[9])(
        np.zeros(20, np.float32)
    )
    assert slope.sum() == pytest.approx(100, rel=1e-4)


@pytest.mark.parametrize("rewards", [[[1, 0], [0, 0]], [[-1, -1], [-1, -1]]])
def test_values_that_are_not_finite_are_reported(rewards):
    stay_or_leave = [[[1, 0], [0, 1]], [[0, 1], [0, 1]]]
    model = mdp.MDP(stay_or_leave, rewards, 1)
    with pytest.warns(ConvergenceWarning, match="state 0 is unbounded"):
        plan = mdp.solve(model)
    assert not plan.converged
    assert plan.error_bound == np.inf
    assert np.isnan(plan.values[0])
    with pytest.warns(ConvergenceWarning, match="state 0 is unbounded"):
        assert mdp.evaluate(model, [0, 0])[0] == rewards[0][0] * np.inf


def test_a_cycle_whose_rewards_cancel_gives_the_values_of_ending_without_a_bound():
    model = mdp.MDP(np.eye(3)[[[1, 1], [2, 0], [2, 2]]], [[1, 1], [5, -1], [0, 0]], 1)
    with pytest.warns(ConvergenceWarning):
        plan = mdp.solve(model)
    assert plan.values.tolist() == [6, 5, 0]
    assert plan.error_bound == np.inf


def test_a_policy_keeps_its_values_and_derivatives_where_it_does_end():
    def values(rewards):
        return mdp.evaluate(mdp.MDP(np.eye(4)[[3, 2, 2, 3], None], rewards, 1), [0] * 4)

    rewards = np.array([5, 0, -1, 0], np.float32)
    with pytest.warns(ConvergenceWarning, match="state 1 is unbounded"):
        assert values(rewards).tolist() == [5, -np.inf, -np.inf, 0]
    assert jax.jit(jax.grad(lambda r: values(r)[0]))(rewards).tolist() == [1, 0, 0, 0]


def test_an_episode_of_astronomical_length_is_given_up():
    model = random_walk(399)
    inward = np.where(np.arange(400) < 200, 0.1, 0.9)[:, None, None]
    probs = np.concatenate([inward, 1 - inward], -1)
    model = mdp.MDP(model.transitions.replace(probs=probs), np.eye(400)[-1] - 1, 1)
    with pytest.warns(ConvergenceWarning):
        plan = mdp.solve(model)
    assert plan.num_iters < 100
    assert plan.error_bound == np.inf


def test_a_goal_that_is_sure_to_be_reached_is_reached_soon():
    """Every policy that ends ties, and most of them would take astronomically long."""
    room = "\n".join(["." * 40] * 39 + ["." * 39 + "+"])
    plan = mdp.solve(problems.grid_world(room, step_reward=0))
    assert np.abs(plan.values[:-1] - 1).max() <= plan.error_bound < 1e-5
    steps = mdp.evaluate(problems.grid_world(room, step_reward=1), plan.policy)
    assert steps.max() < 120


def test_a_large_lake_has_the_values_of_a_linear_program():
    desc = generate_random_map(20, 0.9, seed=0)
    model = mdp.from_gymnasium(gymnasium.make("FrozenLake-v1", desc=desc), 1)
    probs, rewards = reference.tables(as_numpy(model))
    constraints = (probs - np.eye(401)[:, None]).reshape(-1, 401)
    accuracy = {"primal_feasibility_tolerance": 1e-10}
    want = linprog(np.ones(401), constraints, -rewards.ravel(), options=accuracy).x
    plan = mdp.solve(model)
    assert np.abs(plan.values - want).max() <= plan.error_bound < 1e-4


def test_a_policy_too_slow_to_end_is_not_taken_to_earn_nothing():
    model = random_walk(399)
    probs = np.broadcast_to([0.9, 0.1], (400, 1, 2))
    inward = model.transitions.next_states.at[0, 0, 0].set(0)
    model = mdp.MDP(mdp.Sparse(inward, probs), np.maximum(model.rewards, 0), 1)
    with pytest.warns(ConvergenceWarning, match="too slow"):
        assert np.isnan(mdp.evaluate(model, np.zeros(400, int))[0])


def test_only_rewards_that_go_on_decide_the_sign_of_an_infinite_value():
    model = mdp.MDP(np.eye(4)[[1, 2, 2, 3], None], [5, 0, -1, 0], 1)
    with pytest.warns(ConvergenceWarning, match="state 0 is unbounded"):
        assert mdp.evaluate(model, [0] * 4).tolist() == [-np.inf] * 3 + [0]


@pytest.mark.parametrize("outcome", ["expected", "worst"])
@pytest.mark.parametrize("options", [{}, {"tol": 0, "max_iters": 50}])
def test_any_cost_of_waiting_for_ever_outweighs_that_of_leaving(outcome, options):
    model = mdp.MDP([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[-1e-9, -1], [0, 0]], 1)
    plan = mdp.solve(model, outcome=outcome, **options)
    assert (plan.values.tolist(), plan.policy[0]) == ([-1, 0], 1)
    assert plan.num_iters == 50 if options else plan.converged
