import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

from probjax import decision, mdp, pomdp
from probjax.problems import tiger
from tests.decision.worlds import random_world
from tests.pomdp.models import random_pomdp
from tests.reference import pomdp as reference
from tests.support import assert_close, seeds

KEY = jax.random.key(0)


@pytest.mark.parametrize("width", [None, 2])
@given(seeds)
def test_update_is_bayes_rule_or_a_refusal(width, seed):
    rng = np.random.default_rng(seed)
    model, action = random_pomdp(rng, width=width), rng.integers(3)
    belief = np.eye(4)[0] if seed % 2 else rng.dirichlet(np.ones(4))
    joint = reference.outcomes(reference.tables(model), belief[None])[0, action]
    for sign, want in [*enumerate(joint), (-1, joint.sum(0)), (np.nan, joint.sum(0))]:
        if want.any():
            assert_close(pomdp.update(model, belief, action, sign), want / want.sum(), 1e-5)
        else:
            with pytest.raises(
                ValueError, match=f"observation {sign} is impossible.*action {action}"
            ):
                pomdp.update(model, belief, action, sign)


@pytest.mark.old_jax
def test_an_impossible_observation_gives_no_belief():
    certain = tiger(accuracy=1)
    with pytest.raises(ValueError, match="observation 1 is impossible"):
        pomdp.update(certain, [1, 0], 0, 1)
    beliefs = jax.vmap(lambda sign: pomdp.update(certain, [1, 0], 0, sign))(jnp.arange(2))
    np.testing.assert_array_equal(beliefs, [[1, 0], [np.nan, np.nan]])


def test_an_observation_too_rare_for_float32_is_still_taken_in():
    model = pomdp.POMDP([1, 1e-30], np.eye(2)[:, None], [[1, 0], [1, 1e-30]], [0, 0], 0.5)
    assert pomdp.update(model, model.initial, 0, 1).tolist() == [0, 1]


def test_underflow_rules_no_state_out():
    emissions = [[0.9, 0.1, 0], [0.001, 0.899, 0.1]]
    model = pomdp.POMDP([0.5, 0.5], np.eye(2)[:, None], emissions, [0, 0], 0.9)
    belief = model.initial
    for sign in [0] * 30 + [2]:
        belief = pomdp.update(model, belief, 0, sign)
    assert belief.tolist() == [0, 1]


def test_a_world_keeps_its_beliefs_as_a_pomdp():
    world, _ = random_world(0)
    model = pomdp.from_world(world, np.arange(3), 0.9)
    belief = pomdp.update(model, model.initial, None, 2)
    belief = pomdp.update(model, pomdp.update(model, belief, 1, 0), 0, -1)
    assert_close(belief, decision.next_state_posterior(world, [2, 0], [1, 0]), 1e-5)
    with pytest.raises(ValueError, match=r"world.emissions has shape .* without time"):
        pomdp.from_world(world.replace(emissions=world.emissions[None]), np.arange(3), 0.9)


def test_the_plan_for_a_world_allows_for_its_first_observation():
    # Only the first state shows which of the two actions pays. Then nothing more happens.
    world = decision.World([0.5, 0.5, 0], np.tile([0, 0, 1], (3, 3, 1)), np.eye(3))
    model = pomdp.from_world(world, [[1, -9, 0], [-9, 1, 0], [0, 0, 0]], 0.9)
    plan = pomdp.solve(KEY, model)
    beliefs = [pomdp.update(model, model.initial, None, sign) for sign in (0, 1, -1)]
    assert [pomdp.act(plan, belief) for belief in beliefs] == [0, 1, 2]


def test_qmdp_has_the_action_values_of_the_mdp():
    model = random_pomdp(np.random.default_rng(0))
    exact, plan = reference.tables(model), pomdp.qmdp(model)
    seen = exact._replace(emissions=np.tile(np.eye(4), (3, 1, 1)))
    assert plan.upper_bound == pytest.approx(reference.informed_bound(seen), abs=2e-3)
    assert plan.lower_bound <= pomdp.simulate(KEY, model, plan, 100, 100).mean()
    assert pomdp.value(plan, model.initial) <= plan.upper_bound


@pytest.mark.parametrize("width", [None, 2])
def test_simulated_returns_have_the_mean_of_the_belief_tree(width):
    model = random_pomdp(np.random.default_rng(1), width=width, reward_axes=3)
    exact, plan = reference.tables(model), pomdp.qmdp(model)
    beliefs, want = exact.initial[None], 0
    for step in range(5):
        actions = (beliefs @ np.asarray(plan.alphas).T).argmax(1)
        want += 0.9**step * (beliefs * exact.rewards.T[actions]).sum()
        beliefs = reference.outcomes(exact, beliefs)[np.arange(len(beliefs)), actions].reshape(
            -1, 4
        )
    returns = np.asarray(pomdp.simulate(KEY, model, plan, 5, 50_001))
    assert abs(returns.mean() - want) < 4 * returns.std() / 50_001**0.5
    assert abs(np.corrcoef(returns[:25_000], returns[25_001:])[0, 1]) < 0.03


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"initial": [1, 0, 0]}, r"model.initial has shape \(3,\).*\(2,\)"),
        ({"initial": [0.5, 0.6]}, "model.initial must be probabilities"),
        ({"emissions": np.ones((2, 3, 1))}, r"model.emissions has shape \(2, 3, 1\).*\(3, 2, O\)"),
        ({"emissions": np.ones((2, 2))}, "model.emissions must be probabilities"),
        ({"rewards": [0, -np.inf]}, r"model.rewards must be finite.*\[1\] is -inf"),
        ({"transitions": mdp.Sparse(np.full((2, 3, 1), 2), np.ones((2, 3, 1)))}, "from 0 to 1"),
        ({"discount": 1.5}, "model.discount must be from 0 to 1"),
    ],
)
def test_bad_models_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        pomdp.update(tiger().replace(**change), [0.5, 0.5], 0, 0)


def test_bad_arguments_are_refused():
    model, plan = tiger(), pomdp.qmdp(tiger())
    calls = {
        "action must hold indices from 0 to 2": lambda: pomdp.update(model, [1, 0], 3, 0),
        "observation must hold indices from -1 to 1": lambda: pomdp.update(model, [1, 0], 0, 2),
        r"\[S, O\] if action is None": lambda: pomdp.update(model, [1, 0], None, 0),
        "belief must be probabilities": lambda: pomdp.act(plan, [1, 1]),
        r"belief has shape \(3,\)": lambda: pomdp.value(plan, [1, 0, 0]),
        "only for a solution from solve_finite": lambda: pomdp.act(plan, [1, 0], step=0),
        r"solution.alphas has shape \(3, 1\)": lambda: pomdp.simulate(
            KEY, model, plan.replace(alphas=plan.alphas[:, :1]), 1, 1
        ),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
