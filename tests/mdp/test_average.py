import jax
import numpy as np
import pytest
from hypothesis import given, settings

from probjax import ConvergenceWarning, mdp, problems
from tests.models import patchy_mdp, random_mdp
from tests.reference import mdp as reference
from tests.support import (
    as_numpy,
    assert_close,
    assert_expected,
    derivatives,
    differences,
    each_case,
    moved,
    seeds,
)


def birth_and_death(probs, rewards):
    """`probs[s, a]` are the chances of going down, staying and going up."""
    states = np.arange(len(probs))
    successors = np.clip(
        states[:, None, None] + np.zeros(probs.shape, int) + [-1, 0, 1], 0, states[-1]
    )
    return mdp.MDP(mdp.Sparse(successors, probs), rewards, 1)


def river_swim(size):
    probs, rewards = np.tile([[1, 0, 0], [0.05, 0.6, 0.35]], (size, 1, 1)), np.zeros((size, 2))
    probs[0, 1], probs[-1, 1] = [0, 0.4, 0.6], [0.4, 0.6, 0]
    rewards[0, 0], rewards[-1, 1] = 0.005, 1
    return birth_and_death(probs, rewards)


@pytest.mark.old_jax
@each_case("mdp_average*")
def test_hard_cases(case):
    plan = mdp.solve_average(mdp.MDP(case["input"]["transitions"], case["input"]["rewards"], 1))
    assert plan.converged
    assert_expected(case, gain=plan.gain)


@pytest.mark.parametrize("dense", [False, True])
@settings(max_examples=100)
@given(seeds)
def test_small_models_with_cycles_and_several_classes_equal_a_search(dense, seed):
    rng = np.random.default_rng(seed)
    model, scale = patchy_mdp(rng, 6, 2, 0.5, dense), 10.0 ** rng.integers(-9, 9)
    model = model.replace(rewards=(model.rewards + rng.choice([0, 100])) * scale)
    plan, exact = mdp.solve_average(model), as_numpy(model)
    gain, bias = reference.long_run(exact, np.eye(2)[plan.policy])
    best = reference.search_average(exact)
    size = max(np.abs(best).max(), np.abs(bias).max(), scale)
    assert plan.converged
    np.testing.assert_allclose(
        [plan.gain, gain], [best, best], atol=1e-5 * max(abs(best).max(), scale)
    )
    np.testing.assert_allclose(plan.bias, bias, atol=1e-4 * size)
    probs, rewards = reference.tables(exact)
    conserving = probs @ best >= best[:, None] - 1e-9 * size
    backed_up = np.where(conserving, rewards + probs @ bias, -np.inf).max(1)
    np.testing.assert_allclose(backed_up, gain + bias, atol=1e-4 * size)


@settings(max_examples=40)
@given(seeds)
def test_stochastic_policies_match_the_reference(seed):
    rng = np.random.default_rng(seed)
    model = patchy_mdp(rng, 6, 2)
    policy = rng.dirichlet([1, 1], 6) * np.isfinite(model.rewards[..., 0])
    policy /= policy.sum(1, keepdims=True)
    got, (gain, bias) = (
        mdp.evaluate_average(model, policy),
        reference.long_run(as_numpy(model), policy),
    )
    np.testing.assert_allclose(got.gain, gain, atol=1e-5)
    np.testing.assert_allclose(got.bias, bias, atol=1e-4 * max(np.abs(bias).max(), 1))


@pytest.mark.parametrize(("size", "gain"), [(6, 0.428622), (1100, 3 / 7)])
def test_river_swim_is_solved_though_most_policies_never_mix(size, gain):
    plan = mdp.solve_average(river_swim(size))
    np.testing.assert_allclose(plan.gain, gain, atol=1e-6)
    assert plan.policy.all()


def test_a_queues_gain_survives_a_bias_ten_thousand_times_as_large():
    rates, prices = np.array([0.2, 0.35, 0.6]), np.array([0, 10, 60])
    probs = np.tile(np.stack([rates, 0.7 - rates, [0.3] * 3], -1), (300, 1, 1))
    model = birth_and_death(probs, -np.arange(300)[:, None] - prices)
    plan = mdp.solve_average(model)
    gain, bias = reference.long_run(as_numpy(model), np.eye(3)[plan.policy])
    assert_close((plan.gain, plan.bias), (gain, bias), 1e-6)
    probs, rewards = reference.tables(as_numpy(model))
    np.testing.assert_allclose((rewards + probs @ bias).max(1), gain + bias, atol=1e-4)


def test_rare_moves_decide_the_gain():
    def two_states(leave):
        probs = np.stack([1 - leave, leave], -1)
        return mdp.MDP(mdp.Sparse([[[0, 1]] * 2, [[1, 0]] * 2], probs), [[0, -0.01], [1, 1.01]], 1)

    plan = mdp.solve_average(two_states(1e-6 * np.array([[1, 1.1], [2, 2.1]])))
    np.testing.assert_allclose(plan.gain, (2 * -0.01 + 1.1) / 3.1, rtol=1e-6)
    plan = mdp.solve_average(two_states(np.array([[0, 1e-7], [0, 0]])))
    np.testing.assert_allclose(plan.gain, 1.01, rtol=1e-6)


def test_with_a_goal_the_bias_is_the_total_reward():
    world = problems.grid_world("\n".join(["." * 20] * 19 + ["." * 19 + "+"]))
    plan = mdp.solve_average(world)
    assert plan.num_iters < 50
    np.testing.assert_allclose(plan.gain, 0, atol=1e-7)
    assert_close(plan.bias, mdp.solve(world).values, 1e-5)


def test_a_long_period_is_solved_and_differentiated_without_a_matrix():
    size = 1200
    ring = mdp.Sparse((np.arange(size)[:, None, None] + 1) % size, np.ones((size, 1, 1)))

    def gain(rewards):
        return mdp.solve_average(mdp.MDP(ring, rewards, 1)).gain[7]

    value, slopes = jax.value_and_grad(gain)(np.eye(1, size, dtype=np.float32)[0])
    np.testing.assert_allclose([value, *slopes], 1 / size, rtol=1e-4)


def test_running_out_of_iterations_is_reported():
    with pytest.warns(ConvergenceWarning, match="max_iters"):
        assert not mdp.solve_average(river_swim(6), max_iters=2).converged


def test_first_and_second_derivatives_match_the_reference_with_two_classes(float64):
    rng = np.random.default_rng(0)
    model, policy = random_mdp(rng, 6, 2), rng.dirichlet([1, 1], 6)
    blocks = np.array([0, 0, 1, 1, 2, 2])
    possible = ((blocks[:, None] == blocks) | (blocks[:, None] == 2))[:, None]
    point = [(model.transitions + 0.1) * possible, model.rewards, policy]
    direction = [0.1 * x * rng.normal(size=x.shape) for x in point]
    weights = rng.normal(size=(2, 6))

    def at(t):
        probs, rewards, policy = moved(point, direction, t)
        probs, policy = (x / x.sum(-1, keepdims=True) for x in (probs, policy))
        return mdp.MDP(probs, rewards, 1), policy

    def ours(t):
        model, policy = at(t)
        found = mdp.solve_average(model), mdp.evaluate_average(model, policy)
        return sum(weights[0] @ x.gain + weights[1] @ x.bias for x in found)

    def exact(t):
        model, policy = at(t)
        return sum((weights * reference.long_run(as_numpy(model), p)).sum() for p in (best, policy))

    best = np.eye(2)[mdp.solve_average(at(0)[0]).policy]
    np.testing.assert_allclose(derivatives(ours), differences(exact, 1e-3), rtol=1e-4)


@settings(max_examples=30)
@given(seeds)
def test_a_huge_penalty_in_one_class_or_on_the_way_does_not_drown_the_others(seed):
    rng = np.random.default_rng(seed)
    # State 0 is a trap that action 0 never enters, and state 1 is only ever a start.
    successors, rewards = rng.integers(2, 6, (6, 2, 2)), rng.random((6, 2, 2))
    successors[0], successors[2, 1], rewards[:2] = 0, 0, -10
    mild = mdp.MDP(mdp.Sparse(successors, np.full((6, 2, 2), 0.5)), rewards, 1)
    plan = mdp.solve_average(mild.replace(rewards=mild.rewards.at[:2].set(-1e9)))
    bias = reference.long_run(as_numpy(mild), np.eye(2)[plan.policy])[1]
    np.testing.assert_allclose(plan.gain[1:], reference.search_average(as_numpy(mild))[1:], 1e-5)
    np.testing.assert_allclose(plan.bias[2:], bias[2:], atol=1e-4)


def test_the_better_of_two_distant_wells_is_found():
    down = np.array([0.1, 0.2, 0.5])
    probs, rewards = (
        np.tile(np.stack([down, 0.7 - down, [0.3] * 3], -1), (300, 1, 1)),
        np.zeros((300, 3)),
    )
    rewards[0], rewards[-1] = 0.5, 1
    np.testing.assert_allclose(mdp.solve_average(birth_and_death(probs, rewards)).gain, 2 / 3, 1e-5)


def test_the_long_run_shares_of_many_states_add_up():
    size = 100_000
    successors = np.random.default_rng(0).integers(size, size=(size, 1, 4))
    chain = mdp.Sparse(successors, np.full(successors.shape, 0.25))
    shares = jax.grad(lambda r: mdp.solve_average(mdp.MDP(chain, r, 1)).gain.mean())(np.ones(size))
    assert np.asarray(shares, float).sum() == pytest.approx(1, rel=1e-5)
