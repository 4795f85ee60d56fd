import jax
import numpy as np
import pytest
from hypothesis import given, settings

from probjax import pomdp
from probjax.problems import tiger
from tests.pomdp.models import gated_tiger, random_beliefs, random_pomdp
from tests.reference import pomdp as reference
from tests.support import assert_close, seeds


def errors(model, plan, step=0):
    """How far the plan's values, and those of its actions, are below the best."""
    exact, horizon = reference.tables(model), len(plan.step_alphas)
    beliefs = np.vstack(
        [exact.initial, random_beliefs(np.random.default_rng(0), len(exact.initial), 30)]
    )
    q_values = reference.tree_q_values(exact, beliefs, horizon - step)
    values = beliefs @ np.asarray(plan.step_alphas[step], float).T
    actions = np.asarray(plan.step_actions[step])[values.argmax(1)]
    if step == 0:
        assert plan.lower_bound <= q_values[0].max() <= plan.upper_bound
    return q_values.max(1) - [values.max(1), q_values[np.arange(len(beliefs)), actions]]


@pytest.mark.parametrize("width", [pytest.param(None, marks=pytest.mark.old_jax), 2])
@settings(max_examples=12)
@given(seeds)
def test_values_equal_the_belief_tree_at_every_step(width, seed):
    rng = np.random.default_rng(seed)
    model = random_pomdp(rng, width=width, discount=rng.choice([1, 0.7]), reward_axes=3)
    if seed % 2:  # Ties make the linear programs degenerate.
        model = model.replace(rewards=model.rewards.round())
    plan = pomdp.solve_finite(model, 4)
    assert plan.upper_bound - plan.lower_bound < 1e-4
    for step in range(4):
        assert np.abs(errors(model, plan, step)).max() < 1e-5


def test_a_huge_penalty_does_not_blur_the_other_values():
    model = tiger(accuracy=0.99, penalty=1e7)
    plan = pomdp.solve_finite(model, 6)
    assert np.abs(errors(model, plan)).max() < 1e-4


@pytest.mark.parametrize("penalty", [1e7, 1e12])
def test_nor_do_penalties_in_other_states(penalty):
    model = gated_tiger(penalty)
    exact, plan = reference.tables(model), pomdp.solve_finite(model, 6)
    best = reference.tree_q_values(exact, exact.initial[None], 6).max()
    assert_close([plan.lower_bound, plan.upper_bound], [best, best], 1e-4)


def test_a_tolerance_trades_value_for_vectors():
    model = tiger(accuracy=0.7, penalty=20)
    exact, rough = pomdp.solve_finite(model, 6), pomdp.solve_finite(model, 6, tol=3)
    assert rough.num_alphas < exact.num_alphas
    assert errors(model, rough).max() <= rough.upper_bound - rough.lower_bound <= 3


def test_a_long_horizon_approaches_the_unending_value():
    plan = pomdp.solve_finite(tiger(discount=0.75), 45)
    assert plan.lower_bound == pytest.approx(reference.tiger_optimum(0.85, 100, 0.75), rel=1e-3)
    assert plan.num_alphas < 30


def test_too_many_vectors_are_refused():
    with pytest.raises(ValueError, match="horizon of 3 needs more than max_alphas = 6"):
        pomdp.solve_finite(tiger(discount=1), 5, max_alphas=6)


def test_simulation_and_act_follow_the_steps():
    model = tiger(accuracy=0.99, penalty=20)
    plan = pomdp.solve_finite(model, 6)
    returns = pomdp.simulate(jax.random.key(0), model, plan, 6, 20_000)
    assert abs(returns.mean() - plan.lower_bound) < 4 * returns.std() / 20_000**0.5
    assert [pomdp.act(plan, [0.7, 0.3], step=step) for step in (0, 5)] == [0, 2]
    assert_close(pomdp.value(plan, [0.7, 0.3], step=5), 1, 1e-5)
    with pytest.raises(ValueError, match="step must hold indices from 0 to 5"):
        pomdp.act(plan, [0.7, 0.3], step=6)
