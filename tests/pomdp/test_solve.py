import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from probjax import ConvergenceWarning, mdp, pomdp
from probjax.pomdp import _controller
from probjax.pomdp._problem import Problem
from probjax.problems import tiger
from tests.pomdp.models import gated_tiger, random_beliefs, random_pomdp, signpost
from tests.reference import pomdp as reference
from tests.support import assert_close, derivatives, differences, seeds

KEY = jax.random.key(0)


def assert_sound(model, plan):
    """The lower bound is attained, and the upper one is as tight as the informed bound."""
    exact, alphas = reference.tables(model), np.asarray(plan.alphas, float)
    beliefs = random_beliefs(np.random.default_rng(0), len(exact.initial))
    assert reference.shortfall(exact, alphas, np.asarray(plan.actions), beliefs).max() <= 0
    assert plan.lower_bound == pytest.approx((alphas @ exact.initial).max(), abs=1e-6, rel=1e-6)
    rounding = 1e-4 * np.abs(alphas).max()
    assert plan.lower_bound <= plan.upper_bound <= reference.informed_bound(exact) + rounding


@pytest.mark.parametrize(
    ("accuracy", "penalty", "discount"),
    [
        pytest.param(0.85, 100, 0.95, marks=pytest.mark.old_jax),
        (0.85, 100, 0.999),
        (0.6, 100, 0.99),
        (0.55, 100, 0.99),
        (0.85, 1e6, 0.95),
        (0.95, 1e12, 0.98),
    ],
)
def test_tigers_reach_their_optimum(accuracy, penalty, discount):
    plan = pomdp.solve(KEY, tiger(accuracy=accuracy, penalty=penalty, discount=discount))
    best = reference.tiger_optimum(accuracy, penalty, discount)
    assert best - 1e-3 * abs(best) < plan.lower_bound <= best <= plan.upper_bound


@settings(max_examples=8)
@given(seeds)
def test_the_bounds_enclose_the_optimum_with_two_states(seed):
    model = random_pomdp(np.random.default_rng(seed), 2, 3, 2)
    plan, best = pomdp.solve(KEY, model), reference.two_state_optimum(reference.tables(model))
    assert_sound(model, plan)
    assert best - 2e-3 < plan.lower_bound <= best
    assert plan.upper_bound > best - 1e-4


@settings(max_examples=6)
@given(seeds)
def test_few_vectors_still_attain_their_bound(seed):
    model = random_pomdp(np.random.default_rng(seed), 12, 4, 3, width=3, reward_axes=3)
    plan = pomdp.solve(KEY, model, max_alphas=3, tol=0, max_iters=4)
    assert (plan.alphas.shape, plan.num_iters, plan.converged) == ((3, 12), 4, False)
    assert_sound(model, plan)
    returns = pomdp.simulate(KEY, model, plan, 120, 2000)
    assert returns.mean() > plan.lower_bound - 4 * returns.std() / 2000**0.5


@pytest.mark.parametrize("penalty", [1e5, 1e9, 1e20])
def test_a_penalty_that_every_blind_policy_meets_is_avoided(penalty):
    plan = pomdp.solve(KEY, gated_tiger(penalty))
    assert plan.lower_bound == pytest.approx(0.95**2 * 19.3714, rel=1e-3)


def test_the_upper_bound_keeps_its_digits_at_a_high_discount():
    discount = float(np.float32(0.9999))
    # Told the state a step late, the agent listens and opens the right door by turns.
    informed = (10 * discount - 1) / (1 - discount**2)
    assert 0.999 * informed < pomdp.solve(KEY, tiger(discount=discount)).upper_bound <= informed


def test_rewards_that_would_overflow_are_refused():
    with pytest.raises(ValueError, match="may overflow float32"):
        pomdp.solve(KEY, tiger(penalty=1e37))


@pytest.mark.parametrize("width", [3, 20])
def test_a_large_dense_model_is_solved_whether_or_not_it_is_mostly_zeros(width):
    model = random_pomdp(np.random.default_rng(0), 200, 2, 2, width, discount=0.5)
    model = model.replace(transitions=reference.tables(model).transitions)
    assert_sound(model, pomdp.solve(KEY, model, max_alphas=32, tol=0, max_iters=2))


def test_a_long_detour_for_information_is_found():
    model, discount = signpost(9), 0.95
    plan = pomdp.solve(KEY, model)
    assert_sound(model, plan)
    assert plan.lower_bound == pytest.approx(discount**16 / (1 - discount**17), rel=1e-4)


def test_a_state_in_plain_sight_gives_the_mdp():
    model = random_pomdp(np.random.default_rng(0), 2, 3, 2)
    sight = np.tile(np.eye(2), (3, 1, 1))
    model = model.replace(initial=[1, 0], emissions=sight, rewards=model.rewards + 3)
    plan, seen = pomdp.solve(KEY, model), mdp.solve(mdp.MDP(model.transitions, model.rewards, 0.9))
    assert_close(plan.alphas.max(0), seen.values, 1e-4)
    assert plan.upper_bound - plan.lower_bound < 1e-4 * np.abs(seen.values).max()
    assert plan.num_iters < 5


@pytest.mark.parametrize(("unit", "offset"), [(2.0**-50, 0), (2.0**50, 0), (1, 1000)])
def test_the_unit_and_origin_of_rewards_do_not_matter(unit, offset):
    plan = pomdp.solve(KEY, tiger().replace(rewards=unit * tiger().rewards + offset))
    assert plan.lower_bound / unit - 20 * offset == pytest.approx(19.371, abs=0.002 + offset / 5000)


def test_discounts_of_zero_and_one():
    plan = pomdp.solve(KEY, tiger(discount=0))
    assert_close([plan.lower_bound, plan.upper_bound], [-1, -1], 1e-5)
    with pytest.raises(ValueError, match="below 1: at 1, use solve_finite"):
        pomdp.solve(KEY, tiger(discount=1))


def test_a_bad_member_of_a_batch_spoils_only_itself():
    def solve(accuracy, discount):
        return pomdp.solve(KEY, tiger(accuracy=accuracy, discount=discount))

    plans = jax.vmap(solve)(jnp.array([0.85, jnp.nan, 7, 0.85]), jnp.array([0.95, 0.95, 0.95, 1]))
    assert plans.converged.tolist() == [True, False, False, False]
    np.testing.assert_allclose(plans.lower_bound, [19.3714, np.nan, np.nan, np.nan], 1e-4)


def test_stopping_early_warns_and_still_bounds(capsys):
    with pytest.warns(ConvergenceWarning, match="max_iters"):
        plan = pomdp.solve(KEY, tiger(), max_iters=1, progress=True)
    assert_sound(tiger(), plan)
    assert "1/1" in capsys.readouterr().err


@pytest.mark.usefixtures("float64")
def test_second_derivatives_are_those_of_the_optimum():
    def ours(t):
        return pomdp.solve(KEY, tiger(accuracy=0.85 + t / 10, discount=0.95 + t / 50)).lower_bound

    want = differences(lambda t: reference.tiger_optimum(0.85 + t / 10, 100, 0.95 + t / 50))
    np.testing.assert_allclose(derivatives(ours), want, 1e-4)


@pytest.mark.parametrize(("states", "signs", "width"), [(5, 2, None), (150, 40, 3)])
def test_grouped_sweeps_equal_the_plain_backup_and_its_transpose(states, signs, width):
    rng = np.random.default_rng(0)
    model = random_pomdp(rng, states, 3, signs, width)
    model = model.replace(rewards=np.zeros((states, 3, 1)))
    nodes = rng.integers(3, size=128), rng.integers(100, size=(128, signs)), 100
    x, y = jnp.asarray(rng.normal(size=(2, 128, states)) * (rng.random((2, 128, states)) < 0.2))

    @jax.jit
    def both(controller):
        problem = Problem.of(model)
        sweeps = _controller.Sweeps.of(problem, controller)
        plain, transpose = jax.vjp(
            lambda x: _controller.backup(problem, x, *controller[:2]).at[100:].set(0), x
        )
        return (sweeps.pull(x), sweeps.push(y)), (plain, *transpose(y))

    assert_close(*both(_controller.Controller(*nodes)), 1e-5)
