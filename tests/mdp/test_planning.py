import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from quantecon.markov import DiscreteDP

from probjax import ConvergenceWarning, mdp, problems
from tests.models import random_mdp
from tests.reference import mdp as reference
from tests.support import (
    as_numpy,
    assert_bounded,
    assert_close,
    assert_expected,
    derivatives,
    differences,
    each_case,
    seeds,
)

each_solver = pytest.mark.parametrize(
    "solver", [mdp.solve, mdp.value_iteration, mdp.policy_iteration]
)


@each_solver
@pytest.mark.old_jax
@each_case("mdp_[deu]*")
def test_hard_cases(case, solver):
    given = case["input"]
    plan = solver(
        mdp.MDP(given["transitions"], np.array(given["rewards"], float), given["discount"])
    )
    assert plan.converged
    assert_expected(case, values=plan.values)
    assert_bounded(plan, case["expect"]["values"])
    assert all(
        map(list.__contains__, case["expect"]["optimal_actions"], plan.policy.tolist(), strict=True)
    )


@pytest.mark.parametrize(
    "name", ["FrozenLake-v1", "FrozenLake8x8-v1", "Taxi-v4", "CliffWalking-v1"]
)
def test_gymnasium_environments_match_quantecon(name):
    table = gymnasium.make(name).unwrapped.P
    size, num_actions = len(table) + 1, len(table[0])
    probs, rewards = np.zeros((size, num_actions, size)), np.zeros((size, num_actions))
    probs[-1, :, -1] = 1
    for state, action in np.ndindex(size - 1, num_actions):
        for prob, next_state, reward, terminated in table[state][action]:
            probs[state, action, -1 if terminated else next_state] += prob
            rewards[state, action] += prob * reward
    want = DiscreteDP(rewards, probs, 0.99).solve("policy_iteration").v

    model = mdp.from_gymnasium(gymnasium.make(name), 0.99)
    plan = mdp.solve(model)
    assert_close((plan.values, mdp.evaluate(model, plan.policy)), (want, want), 1e-5)
    assert plan.values[-1] == 0


def test_an_environment_without_a_table_is_refused():
    with pytest.raises(ValueError, match="tabular"):
        mdp.from_gymnasium(gymnasium.make("CartPole-v1"), 0.99)


@each_solver
@pytest.mark.parametrize("form", [{"reward_axes": 1}, {"width": 2, "reward_axes": 3}])
@settings(max_examples=60)
@given(seeds)
@example(seed=104514)  # Rounding keeps value iteration circling on a periodic chain.
def test_the_error_bound_is_true_at_any_discount_scale_and_tolerance(solver, form, seed):
    rng = np.random.default_rng(seed)
    model = random_mdp(rng, 20, 3, discount=rng.choice([0, 0.3, 0.9, 0.99, 0.999]), **form)
    model = model.replace(
        rewards=(model.rewards + rng.choice([0, 100])) * 10.0 ** rng.integers(-9, 9)
    )
    truth = reference.solve(as_numpy(model))
    tol = np.abs(truth).max() * rng.choice([1e-1, 1e-3, 1e-6])
    plan = solver(model, tol=tol)
    assert_bounded(plan, truth)
    assert plan.converged
    assert plan.error_bound <= np.float32(tol)
    np.testing.assert_array_equal(plan.values, plan.q_values[np.arange(20), plan.policy])


def test_value_iteration_for_a_number_of_steps_is_the_textbooks_and_still_bounded():
    model = random_mdp(np.random.default_rng(0))
    (probs, rewards), values = reference.tables(as_numpy(model)), np.zeros(6)
    for _ in range(7):
        values = (rewards + 0.9 * probs @ values).max(1)
    plan = mdp.value_iteration(model, tol=0, max_iters=7)
    assert_close(plan.values, values, 1e-6)
    assert_bounded(plan, reference.solve(as_numpy(model)))


def test_a_tolerance_below_float32s_reach_is_reported():
    model = random_mdp(np.random.default_rng(0))
    with pytest.warns(ConvergenceWarning):
        plan = mdp.solve(model, tol=1e-12)
    assert plan.num_iters < 100
    assert_bounded(plan, reference.solve(as_numpy(model)))


@pytest.mark.parametrize("discount", [0.99, 0.9999])
def test_a_large_periodic_ring_is_solved_and_differentiated_without_a_matrix(discount):
    size, discount = 3000, np.float32(discount)
    ring = mdp.Sparse((np.arange(size)[:, None, None] + 1) % size, np.ones((size, 1, 1)))
    visits = float(discount) ** np.arange(size) / (1 - float(discount) ** size)
    rewards = np.eye(1, size)[0]
    plan = mdp.solve(mdp.MDP(ring, rewards, discount))
    assert_bounded(plan, np.roll(visits[::-1], 1))
    slope = jax.grad(lambda r: mdp.solve(mdp.MDP(ring, r, discount)).values[0])(rewards)
    assert_close(slope, visits, 1e-3)


@pytest.mark.parametrize("width", [None, 3])
@pytest.mark.parametrize("reward_axes", [1, 2, 3])
def test_backup_and_evaluate_match_the_reference(width, reward_axes):
    rng = np.random.default_rng(0)
    model = random_mdp(rng, 7, 4, width, 0.999, reward_axes)
    probs, rewards = reference.tables(as_numpy(model))
    values, policy = rng.normal(size=7), rng.dirichlet(np.ones(4), 7)
    assert_close(mdp.backup(model, values), rewards + 0.999 * probs @ values, 1e-5)
    if reward_axes == 2:
        policy = np.eye(4)[policy.argmax(1)]
    got = mdp.evaluate(model, policy.argmax(1) if reward_axes == 2 else policy)
    assert_close(got, reference.evaluate(as_numpy(model), policy), 2e-5)


def test_forbidden_actions_need_no_transitions_and_give_no_nan():
    probs = np.array([[[0, 1], [0, 0]], [[1, 0], [0, 1]]])
    model = mdp.MDP(probs, [[1, -np.inf], [0, 2]], 0.5)
    plan, slopes = mdp.solve(model), jax.grad(lambda m: mdp.solve(m).values[0])(model)
    np.testing.assert_allclose(plan.q_values, [[3, -np.inf], [1.5, 4]], rtol=1e-5)
    np.testing.assert_allclose(slopes.rewards, [[1, 0], [0, 1]], atol=1e-6)
    assert np.isfinite(slopes.transitions).all()
    slope = jax.grad(lambda p: mdp.evaluate(model, p)[0])(jnp.array([[1.0, 0], [0, 1]]))
    assert np.isfinite(slope).all()


@pytest.mark.parametrize("discount", [0.9, 0.9999])
def test_derivatives_match_the_reference_with_probabilities_as_given(float64, discount):
    rng = np.random.default_rng(0)
    model, policy = random_mdp(rng, discount=discount, reward_axes=3), rng.dirichlet(np.ones(3), 6)
    sizes = mdp.MDP(1 - discount, 1.0, 1 - discount)
    direction = jax.tree.map(lambda x, size: size * rng.normal(size=x.shape), model, sizes)
    push, best = (1 - discount) * rng.normal(size=policy.shape), np.eye(3)[mdp.solve(model).policy]

    def moved(t):
        return jax.tree.map(lambda x, d: x + t * d, model, direction)

    def ours(t):
        return mdp.solve(moved(t)).values[0] + mdp.evaluate(moved(t), policy + t * push)[1]

    def exact(t):
        first, second = (
            reference.evaluate(as_numpy(moved(t)), p, False) for p in (best, policy + t * push)
        )
        return first[0] + second[1]

    np.testing.assert_allclose(derivatives(ours), differences(exact, 1e-3), rtol=1e-3)


def test_a_derivatives_memory_does_not_grow_with_the_iterations():
    model = random_mdp(np.random.default_rng(0), 30)

    def memory(max_iters):
        slope = jax.grad(lambda m: mdp.value_iteration(m, max_iters=max_iters).values[0])
        return jax.jit(slope).lower(model).compile().memory_analysis().temp_size_in_bytes

    assert memory(10) == memory(100_000)


def test_discounts_can_be_vmapped_up_to_one():
    model, discounts = problems.grid_world(". . +", slip=0, step_reward=0), jnp.array([0, 0.5, 1])
    plans = jax.vmap(lambda discount: mdp.solve(model.replace(discount=discount)))(discounts)
    assert plans.converged.all()
    np.testing.assert_allclose(plans.values[:, 0], discounts**2, atol=1e-6)


@pytest.mark.parametrize("discount", [0.9999, 1])
def test_a_huge_penalty_acts_like_a_forbidden_action(discount):
    model = mdp.from_gymnasium(gymnasium.make("FrozenLake8x8-v1"), discount)
    penalties = -np.inf, -1e12, np.finfo(np.float32).min
    plans = [mdp.solve(model.replace(rewards=model.rewards.at[0, 0].set(x))) for x in penalties]
    for plan in plans:
        assert plan.error_bound < 1e-4
        assert_close(plan.values, plans[0].values, 1e-5)


@settings(max_examples=10)
@given(seeds)
def test_the_error_bound_is_true_for_long_rows(seed):
    rng = np.random.default_rng(seed)
    model = random_mdp(rng, 400, 2, discount=0.99, reward_axes=1 + seed % 2)
    plan = mdp.solve(model)
    assert_bounded(plan, reference.solve(as_numpy(model)))
    assert plan.error_bound <= 1e-4 * np.abs(plan.values).max()


def test_a_gradient_keeps_the_visits_that_spread_thin():
    size, rng = 200_000, np.random.default_rng(0)
    successors = rng.integers(size - 1, size=(size, 1, 4))
    successors[-1] = size - 1
    chain = mdp.Sparse(successors, np.full(successors.shape, 0.25))
    slopes = jax.grad(lambda r: mdp.evaluate(mdp.MDP(chain, r, 0.9), np.zeros(size, int))[0])
    assert np.asarray(slopes(np.zeros(size, np.float32)), float).sum() == pytest.approx(
        10, rel=1e-5
    )


@pytest.mark.parametrize("discount", [0.99, 1])
@settings(max_examples=20)
@given(seeds)
def test_a_huge_penalty_in_one_state_does_not_drown_the_others(discount, seed):
    """State 0 is a pit, to which only action 2 leads. State 19 is the end."""
    rng = np.random.default_rng(seed)
    successors, rewards = rng.integers(1, 20, (20, 3, 2)), -rng.random((20, 3, 2))
    successors[:, 0, 0], successors[:, 2], successors[[0, 19]] = 19, 0, 19
    rewards[0], rewards[19] = -1e9, 0
    model = mdp.MDP(mdp.Sparse(successors, np.full((20, 3, 2), 0.5)), rewards, discount)
    exact = as_numpy(model)
    vars(exact)["rewards"][0] = -1e3
    vars(exact)["discount"] = min(exact.discount, 1 - 1e-10)
    np.testing.assert_allclose(mdp.solve(model).values[1:], reference.solve(exact)[1:], atol=1e-3)


def test_a_state_that_is_very_rarely_left_is_not_absorbing():
    model = mdp.MDP([[[1, 1e-8, 0]], [[0, 0, 1]], [[0, 0, 1]]], [0, -1e8, 0], 0.99)
    value, slopes = jax.value_and_grad(lambda m: mdp.solve(m).values[0])(model)
    np.testing.assert_allclose([value, slopes.rewards[1]], [-99, 99e-8], rtol=1e-4)


@pytest.mark.parametrize(("discount", "total"), [(0.9, 2.71), (1, 3)])
def test_a_fixed_number_of_backups_is_differentiated_as_made(discount, total):
    def value(rewards):
        return mdp.value_iteration(mdp.MDP([[[1]]], rewards, discount), tol=0, max_iters=3).values[
            0
        ]

    np.testing.assert_allclose(np.hstack(jax.value_and_grad(value)(jnp.ones(1))), total, rtol=1e-6)
