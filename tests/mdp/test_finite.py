import re

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from quantecon.markov import DiscreteDP, backward_induction

from probjax import mdp
from tests.models import patchy_mdp, random_mdp
from tests.reference import mdp as reference
from tests.support import as_numpy, assert_close, derivatives, differences, moved, seeds


def stacked(models):
    return jax.tree.map(lambda *fields: np.stack(fields), *models)


@pytest.mark.parametrize("outcome", ["expected", "worst", "best"])
@pytest.mark.parametrize(("temperature", "dense"), [(0, False), (0.5, True)])
@settings(max_examples=15)
@given(seeds)
def test_constant_models_match_the_reference(outcome, temperature, dense, seed):
    rng = np.random.default_rng(seed)
    model = patchy_mdp(rng, 6, 3, rng.choice([0, 0.9, 1]), dense)
    terminal = rng.integers(-5, 5, 6) * rng.choice([0.0, 1])
    options = {"outcome": outcome, "temperature": temperature, "terminal_values": terminal}
    plan = mdp.solve_finite(model, 80, **options)
    policy = np.exp(plan.log_probs) if temperature else plan.policy
    weights = np.asarray(policy, float) if temperature else np.eye(3)[policy]
    models = [as_numpy(model)] * 80
    best = reference.induct(models, terminal, outcome, temperature)[0]
    values, mean, _ = reference.induct(models, terminal, outcome, temperature, weights)
    for found in plan, mdp.evaluate_finite(model, policy, 80, **options):
        assert_close([found.values] * 2, [best, values], 1e-5)
        np.testing.assert_allclose(found.mean_reward, mean, atol=2e-5)


@pytest.mark.old_jax
def test_a_random_model_matches_quantecon_at_every_step():
    model = random_mdp(np.random.default_rng(0), 30, 4, discount=0.95)
    probs, rewards = reference.tables(as_numpy(model))
    values, policies = backward_induction(DiscreteDP(rewards, probs, 0.95), 200)
    plan = mdp.solve_finite(model, 200)
    assert_close(plan.values, values[0], 1e-6)
    np.testing.assert_array_equal(plan.policy, policies)


@pytest.mark.parametrize("width", [None, 2])
def test_time_varying_models_match_the_reference(width):
    rng = np.random.default_rng(0)
    models = [random_mdp(rng, 5, 3, width, rng.random(), reward_axes=3) for _ in range(7)]
    plan = mdp.solve_finite(stacked(models), 7)
    values, mean, policy = reference.induct(as_numpy(models), np.zeros(5))
    assert_close((plan.values, plan.mean_reward), (values, mean), 1e-5)
    np.testing.assert_array_equal(plan.policy, policy.argmax(2))


@pytest.mark.parametrize("reward_axes", [1, 2])
def test_rewards_alone_can_vary_under_a_constant_policy(reward_axes):
    rng = np.random.default_rng(0)
    model, rewards = random_mdp(rng, 5, 3), rng.normal(size=(7, 5, 3)[: reward_axes + 1])
    policy = rng.dirichlet(np.ones(3), 5)
    got = mdp.evaluate_finite(model.replace(rewards=rewards), policy, 7)
    models = [as_numpy(model.replace(rewards=entry)) for entry in rewards]
    want = reference.induct(models, np.zeros(5), given=[policy] * 7)[:2]
    assert_close((got.values, got.mean_reward), want, 1e-5)


def test_a_long_horizon_keeps_the_digits_of_its_totals():
    model = mdp.MDP(np.eye(3)[[1, 2, 0], None], [100.1, 100.2, 100.6], 1)
    plan = mdp.solve_finite(model, 300_000)
    np.testing.assert_allclose(plan.mean_reward, 100.3, rtol=2e-7)


def test_a_rare_event_is_not_lost_beside_large_totals():
    model = mdp.MDP([[[1, 1e-12]], [[0, 1]]], [0, 1], 1)
    np.testing.assert_allclose(mdp.solve_finite(model, 1000).values, [1e-12 * 499_500, 1000], 1e-5)


@pytest.mark.parametrize(
    ("outcome", "soft"), [("expected", False), ("expected", True), ("worst", True)]
)
def test_first_and_second_derivatives_match_the_reference(float64, outcome, soft):
    rng = np.random.default_rng(0)
    model = random_mdp(rng, 5, 3)
    point = [model, 0.7, rng.normal(size=5), rng.dirichlet(np.ones(3), (6, 5))]
    direction = jax.tree.map(lambda x: 0.05 * x * rng.normal(size=np.shape(x)), point)

    def ours(t):
        model, temperature, terminal, policy = moved(point, direction, t)
        options = {"temperature": temperature if soft else 0, "terminal_values": terminal}
        plan = mdp.solve_finite(model, 6, outcome=outcome, **options)
        earned = mdp.evaluate_finite(model, policy, 6, outcome=outcome, **options)
        return sum(x.values[0] + x.mean_reward[1] for x in (plan, earned))

    def exact(t):
        model, temperature, terminal, policy = moved(point, direction, t)
        problem = [as_numpy(model)] * 6, terminal, outcome, temperature * soft
        results = (reference.induct(*problem, given, False) for given in (None, policy))
        return sum(values[0] + mean[1] for values, mean, _ in results)

    np.testing.assert_allclose(derivatives(ours), differences(exact, 1e-3), rtol=1e-4)


def test_a_shape_that_fits_a_constant_model_is_read_as_one():
    model = random_mdp(np.random.default_rng(0), 2, 2, reward_axes=3)
    want = reference.induct([as_numpy(model)] * 2, np.zeros(2))[0]
    plan = mdp.solve_finite(model, 2)
    chex.assert_shape(plan.policy, (2, 2))
    assert_close([plan.values, mdp.evaluate_finite(model, plan.policy, 2).values], [want] * 2, 1e-6)


STAY = np.tile(np.eye(2)[:, None], (2, 1, 2, 1))
MISTAKES = {
    "horizon must be an integer of at least 1": (mdp.MDP(STAY[0], [0, 1], 1), 0),
    "perhaps after a time axis of 3 steps": (mdp.MDP(STAY, [0, 1], 1), 3),
    "could be per step, state and action": (mdp.MDP(STAY, np.ones((2, 2, 2)), 1), 2),
    "all are -inf in state 0 at step 2": (mdp.MDP(STAY[0], [[0, 0], [0, 0], [-np.inf, 0]], 1), 3),
    "model.transitions[1, 0, 0] is [2. 0.]": (mdp.MDP(STAY * [[[[1]]], [[[2]]]], [0, 1], 1), 2),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        mdp.solve_finite(*MISTAKES[message])


def test_a_derivative_keeps_its_digits_over_a_long_horizon():
    model = random_mdp(np.random.default_rng(0), discount=1)

    def ours(temperature):
        shifted = model.replace(rewards=model.rewards + 100)
        return mdp.solve_finite(shifted, 20_000, temperature=temperature).mean_reward[0]

    def exact(t):
        """Once the chain has mixed, each further step adds the same."""
        runs = (
            reference.induct([as_numpy(model)] * n, np.zeros(6), temperature=0.5 + t)
            for n in (100, 200)
        )
        short, long = (mean[0] for _, mean, _ in runs)
        return (200 * long + 198 * (200 * long - 100 * short)) / 20_000

    assert jax.grad(ours)(0.5) == pytest.approx(differences(exact)[0], rel=1e-3)
