"""`rollout`, `evaluate` and `reinforce_gradient`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import probjax as pj
from probjax import rl
from tests.rl.problems import KEY, Corridor, random_task
from tests.support import assert_close


def test_a_rollout_keeps_the_true_last_observation():
    steps = jax.tree.map(np.asarray, rl.rollout(KEY, Corridor(1.0, 0.0), lambda *_: 0, 2001))
    assert steps.truncated.tolist() == [False, True] * 1000 + [False]
    assert (steps.next_observations[1::2].argmax(1) == 2).all()
    assert (steps.next_observations[:-1:2] == steps.observations[1::2]).all()
    assert (steps.observations[::2].argmax(1) == 0).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.old_jax
@pytest.mark.parametrize("form", ["actions", "probabilities", "function"])
def test_returns_average_to_the_exact_value(form):
    model, env, probs = random_task(0)
    table = probs.argmax(1) if form == "actions" else probs

    def function(key, state):
        return jax.random.categorical(key, jnp.log(probs)[state])

    returns = rl.evaluate(KEY, env, function if form == "function" else table, 4000, discount=0.9)
    error = returns.mean() - pj.mdp.evaluate(model, table).mean()
    assert abs(error) < 3 * returns.std() / 4000**0.5 < 0.05


def test_a_function_is_never_stale():
    chosen = [0]
    for chosen[0] in 0, 1:
        steps = rl.rollout(KEY, pj.envs.CartPole(), lambda *_: chosen[0], 3)
        assert steps.actions.tolist() == chosen * 3


@pytest.mark.parametrize("has_baseline", [False, True])
def test_the_reinforce_estimate_is_the_gradient_of_evaluate(has_baseline):
    model, env, policy = random_task(1, discount=0.8)
    want = jax.grad(lambda policy: pj.mdp.evaluate(model, policy).mean())(policy)
    baseline = pj.mdp.evaluate(model, policy) if has_baseline else None
    estimate = rl.reinforce_gradient(KEY, env, policy, 30_000, baseline=baseline)
    scores = (estimate.mean - want)[policy > 0] / estimate.standard_error[policy > 0]
    assert np.abs(scores).max() < 3.5
    assert 0.5 < np.sqrt(np.mean(scores**2)) < 1.5
    assert (estimate.standard_error / want.max()).max() < (0.01 if has_baseline else 0.03)


def test_so_is_that_for_a_learned_policys_weights():
    model, env, _ = random_task(2, discount=0.8)
    table = lambda key, x: jax.random.normal(key, (6, 3)), lambda logits, x: x @ logits
    run = rl.reinforce(KEY, env, 100, network=table)
    estimate = rl.reinforce_gradient(KEY, env, run.policy, 20_000, baseline=run.value_function)

    def value(logits):
        return pj.mdp.evaluate(model, jax.nn.softmax(logits, where=env.allowed)).mean()

    want = jax.grad(value)(run.policy.network.params)
    assert (np.abs(estimate.mean - want) <= 3.5 * estimate.standard_error).all()
    assert_close(estimate.mean, want, 0.3)


class Plain:
    reset, step = Corridor.reset, Corridor.step


@pytest.mark.parametrize(
    ("env", "policy", "error", "message"),
    [
        (None, [0] * 6, ValueError, "takes action 0 in state 0"),
        (None, [1] * 5, ValueError, r"policy has shape \(5,\)"),
        (None, lambda *_: 0, ValueError, "must take allowed actions"),
        (None, lambda *_: 3, ValueError, "must take allowed actions"),
        (None, [1] * 6, ValueError, "did not end in 100,000 steps"),
        (pj.envs.CartPole(), [0, 1], ValueError, "no num_observations"),
        (pj.envs.Pendulum(), lambda key, x: x, ValueError, r"action has shape \(3,\)"),
        (pj.envs.CartPole, [0], TypeError, "must be an environment"),
        (Plain(), [0], TypeError, "must be a pytree"),
    ],
)
def test_bad_input_is_named(env, policy, error, message):
    with pytest.raises(error, match=message):
        rl.evaluate(KEY, env or random_task(0)[1], policy, 2)
