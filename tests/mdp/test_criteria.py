"""The worst and best outcomes and the soft maximum, over an infinite horizon."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from probjax import ConvergenceWarning, mdp, problems
from tests.models import patchy_mdp, random_mdp
from tests.reference import mdp as reference
from tests.support import (
    as_numpy,
    assert_bounded,
    assert_close,
    derivatives,
    differences,
    moved,
    seeds,
)

OUTCOMES = "worst", "expected", "best"
WORLD = "...+\n.#.-\n...."


def small_model(rng, discount):
    """These all have one shape, so that they share their compilations."""
    if rng.random() < 0.5:
        return patchy_mdp(rng, 5, 2, discount)
    return random_mdp(rng, 5, 2, 2, discount, reward_axes=3)


@pytest.mark.parametrize(
    ("outcome", "soft"), [("expected", True), ("worst", False), ("worst", True), ("best", False)]
)
@settings(max_examples=80)
@given(seeds)
def test_the_error_bound_is_true_at_any_discount_and_scale(outcome, soft, seed):
    rng = np.random.default_rng(seed)
    model = small_model(rng, rng.choice([0, 0.5, 0.9, 0.99, 0.9999, 1 - 2**-16]))
    scale = 10.0 ** rng.integers(-9, 9)
    model = model.replace(rewards=(model.rewards + rng.choice([0, 100])) * scale)
    temperature = np.float32(scale * rng.choice([1e-3, 0.1, 1, 30])) if soft else 0
    plan = mdp.solve(model, outcome=outcome, temperature=temperature)
    truth = reference.solve(as_numpy(model), outcome, float(temperature))
    assert plan.converged
    assert_bounded(plan, truth)
    assert_close(plan.q_values, reference.backup(as_numpy(model), truth, outcome), 1e-4)


@settings(max_examples=40)
@given(seeds)
def test_outcomes_are_ordered_scale_with_the_rewards_and_equal_a_search(seed):
    rng = np.random.default_rng(seed)
    model, factor = small_model(rng, rng.choice([0.5, 0.95])), np.float32(10 ** rng.uniform(-9, 9))
    worst, expected, best = plans = [mdp.solve(model, outcome=outcome) for outcome in OUTCOMES]
    for low, high in (worst, expected), (expected, best):
        assert (low.values - low.error_bound <= high.values + high.error_bound).all()
    for outcome, plan in zip(OUTCOMES, plans, strict=True):
        exact = as_numpy(model)
        search = (
            reference.search_game if outcome != "expected" else lambda m, _: reference.search(m)
        )
        assert_bounded(plan, search(exact, outcome))
        scaled = mdp.solve(model.replace(rewards=model.rewards * factor), outcome=outcome)
        assert_close(scaled.values / factor, plan.values, 1e-4)


@pytest.mark.parametrize("outcome", OUTCOMES)
@settings(max_examples=30)
@given(seeds)
def test_sparse_equals_dense(outcome, seed):
    rng = np.random.default_rng(seed)
    sparse = patchy_mdp(rng, 5, 2, 0.9)
    rewards = sparse.rewards[..., 0]
    dense = mdp.MDP(reference.tables(as_numpy(sparse))[0], rewards, 0.9)
    sparse = sparse.replace(rewards=jnp.stack([rewards] * 2, -1))
    first, second = (mdp.solve(model, outcome=outcome) for model in (sparse, dense))
    assert np.abs(first.values - second.values).max() <= first.error_bound + second.error_bound
    want = reference.backup(as_numpy(dense), np.arange(5.0), outcome)
    assert_close(
        [mdp.backup(m, np.arange(5), outcome=outcome) for m in (sparse, dense)], [want] * 2, 1e-6
    )


@pytest.mark.old_jax
def test_value_iteration_solves_a_game_too():
    model = small_model(np.random.default_rng(1), 0.999)
    plan = mdp.value_iteration(model, outcome="worst", temperature=0.1)
    assert plan.converged
    assert_bounded(plan, reference.solve(as_numpy(model), "worst", float(np.float32(0.1))))


@pytest.mark.parametrize("outcome", OUTCOMES)
@settings(max_examples=20)
@given(seeds)
def test_stochastic_policies_are_evaluated_with_their_entropy(outcome, seed):
    rng = np.random.default_rng(seed)
    model = small_model(rng, rng.choice([0.5, 0.999]))
    policy = rng.dirichlet([1, 1], 5) * np.isfinite(model.rewards[..., 0])
    policy /= policy.sum(1, keepdims=True)
    got = mdp.evaluate(model, policy, outcome=outcome, temperature=0.5)
    want = reference.evaluate(as_numpy(model), policy, outcome=outcome, temperature=0.5)
    assert np.abs(got - want).max() <= 1e-4 * max(np.abs(want).max(), 1 / (1 - model.discount))


def test_the_soft_policy_keeps_its_digits_beside_huge_values():
    model = random_mdp(np.random.default_rng(0), 5, 2, 2, 1 - 2**-16, reward_axes=3)
    model = model.replace(rewards=model.rewards + 10)
    plan, exact = mdp.solve(model, temperature=1.0), as_numpy(model)
    want = reference.choose(reference.backup(exact, reference.solve(exact, temperature=1)), 1)
    assert plan.values.min() > 5e5
    np.testing.assert_allclose(np.exp(plan.log_probs), want, rtol=1e-4)


def test_temperatures_and_discounts_can_be_vmapped_to_their_ends():
    world = problems.grid_world(WORLD)

    def start_value(temperature, discount):
        return mdp.solve(world.replace(discount=discount), temperature=temperature).values[7]

    temperatures, discounts = jnp.array([0, 0.02, 0, 0.02]), jnp.array([0.9, 0.9, 1, 1])
    values, slopes = jax.vmap(jax.value_and_grad(start_value, (0, 1)))(temperatures, discounts)
    probs, rewards = reference.tables(as_numpy(world))
    soft = np.zeros(12)
    for _ in range(2000):
        soft[:11] = 0.02 * np.logaddexp.reduce((rewards + probs @ soft) / 0.02, 1)[:11]
    discounted = reference.solve(as_numpy(world.replace(discount=0.9)), temperature=0.02)
    np.testing.assert_allclose(values, [0.296467, discounted[7], 0.705308, soft[7]], atol=2e-6)
    assert np.isfinite(slopes).all()


@pytest.mark.parametrize("outcome", ["worst", "best"])
@settings(max_examples=150)
@given(seeds)
def test_games_at_discount_one_have_the_limit_of_the_discounted_values(outcome, seed):
    rng, shape = np.random.default_rng(seed), (5, 2, 2)
    successors, chances = rng.integers(5, size=shape), rng.choice([0, 0.25, 0.5], shape[:2])
    rewards = rng.choice([-1, 1]) * rng.random(shape) * (rng.random(shape) < 0.4)
    rewards = np.where(successors == 4, rng.normal(size=shape), rewards)
    successors[4], rewards[4] = 4, 0
    model = mdp.MDP(mdp.Sparse(successors, np.stack([chances, 1 - chances], -1)), rewards, 1)
    exact = as_numpy(model)
    vars(exact)["discount"] = 1 - 1e-9
    truth = reference.search_game(exact, outcome)
    unbounded = np.flatnonzero(np.abs(truth) > 1e3)
    if unbounded.size:
        names = "|".join(map(str, unbounded))
        with pytest.warns(ConvergenceWarning, match=f"state ({names}) is unbounded"):
            assert np.isnan(mdp.solve(model, outcome=outcome).values).all()
    else:
        plan = mdp.solve(model, outcome=outcome)
        assert np.abs(plan.values - truth).max() <= plan.error_bound + 1e-7 < 1e-4


def test_entropy_that_outweighs_the_cost_of_a_step_is_unbounded():
    with pytest.warns(ConvergenceWarning, match="state 0 is unbounded"):
        assert not mdp.solve(problems.grid_world(WORLD), temperature=1.0).converged


@pytest.mark.parametrize(
    ("outcome", "soft", "width"), [("expected", True, None), ("worst", True, 2), ("best", False, 2)]
)
def test_first_and_second_derivatives_match_the_reference(float64, outcome, soft, width):
    rng = np.random.default_rng(0)
    model = random_mdp(rng, 5, 3, width, 0.95, reward_axes=3)
    probs = getattr(model.transitions, "probs", model.transitions)
    point = probs, model.rewards, model.discount, 0.7, rng.dirichlet(np.ones(3), 5)
    direction = [0.05 * x * rng.normal(size=np.shape(x)) for x in point]

    def at(t):
        probs, rewards, discount, temperature, policy = moved(list(point), direction, t)
        transitions = model.transitions.replace(probs=probs) if width else probs
        return mdp.MDP(transitions, rewards, discount), temperature if soft else 0, policy

    def ours(t):
        model, temperature, policy = at(t)
        plan = mdp.solve(model, outcome=outcome, temperature=temperature)
        value = mdp.evaluate(model, policy, outcome=outcome, temperature=temperature)[1]
        return plan.q_values[0, 1] + value + (plan.log_probs[2, 0] if soft else 0)

    def exact(t):
        model, temperature, policy = at(t)
        model = as_numpy(model)
        values = reference.solve(model, outcome, temperature, False)
        q_values = reference.backup(model, values, outcome, False)
        value = reference.evaluate(model, policy, False, outcome, temperature)[1]
        return q_values[0, 1] + value + ((q_values[2, 0] - values[2]) / temperature if soft else 0)

    np.testing.assert_allclose(derivatives(ours), differences(exact, 1e-3), rtol=1e-4)
