"""Short forms of learning. The long ones are in `benchmarks.learning`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import probjax as pj
from probjax import rl
from tests.rl.problems import KEY, Corridor, random_task
from tests.support import assert_close


@pytest.mark.parametrize(
    ("agent", "env", "num_steps", "target"),
    [
        pytest.param(rl.ppo, pj.envs.CartPole(), 60_000, 475, marks=pytest.mark.old_jax),
        (rl.actor_critic, pj.envs.CartPole(), 300_000, 475),
        (rl.reinforce, pj.envs.CartPole(), 400_000, 475),
        (rl.dqn, pj.envs.CartPole(), 300_000, 475),
        (rl.ppo, pj.envs.Pendulum(), 200_000, -200),
        (rl.pathwise, pj.envs.Pendulum(), 300_000, -200),
    ],
    ids=lambda x: getattr(x, "__name__", type(x).__name__),
)
def test_default_settings_solve_the_classic_tasks(agent, env, num_steps, target):
    runs = [agent(jax.random.key(seed), env, num_steps) for seed in range(3)]
    assert np.median([rl.evaluate(KEY, env, run.policy, 100).mean() for run in runs]) > target
    assert all(run.returns[0] < run.returns[-1] and run.steps[-1] <= num_steps for run in runs)


@pytest.mark.parametrize("agent", [rl.ppo, rl.dqn])
def test_the_optimum_of_an_mdp_is_reached_through_cuts_and_forbidden_actions(agent):
    model, env, _ = random_task(0, max_steps=3)
    run, best, states = agent(KEY, env, 100_000), pj.mdp.solve(model), np.arange(6)
    probs = jax.vmap(run.policy.probs)(states)
    assert_close(pj.mdp.evaluate(model, probs), best.values, 0.01)
    if agent is rl.dqn:
        taken = run.state.memory.steps
        assert env.allowed[taken.observations, taken.actions].all()
        assert_close(
            jax.vmap(run.q_function)(states)[env.allowed], best.q_values[env.allowed], 0.03
        )
    else:
        assert_close(jax.vmap(run.value_function)(states), best.values, 0.03)


@pytest.mark.parametrize("name", ["actor_critic", "dqn", "td"])
def test_a_cut_bootstraps_from_the_last_observation_and_an_end_does_not(name):
    for ends, first in (0.0, 2.5), (1.0, 0):
        policy = [lambda *_: 0] if name == "td" else []
        run = getattr(rl, name)(KEY, Corridor(5.0, ends), *policy, 60_000, discount=0.5)
        function = getattr(run, {"td": "values", "dqn": "q_function"}.get(name, "value_function"))
        values = jax.vmap(function)(np.eye(3)).reshape(3, -1).max(1)
        np.testing.assert_allclose(values, [first, 2 * first, 10], atol=0.1)


def test_td_with_a_users_features_finds_the_least_squares_fixed_point():
    model, env, policy = random_task(1)
    features = np.random.default_rng(0).normal(size=(6, 3)) + np.array([2, 0, 0])
    chain = np.einsum("sa,sat->st", policy, model.transitions)
    rewards = (policy * model.rewards.clip(0)).sum(1)
    weighted = features.T * np.linalg.matrix_power(chain, 200)[0]
    weights = np.linalg.solve(weighted @ (features - 0.9 * chain @ features), weighted @ rewards)
    linear = lambda key, x: jnp.zeros(3), lambda weights, x: x @ features @ weights
    for optimizer in None, optax.sgd(optax.linear_schedule(0.2, 0, 2000)):
        run = rl.td(KEY, env, policy, 512_000, network=linear, optimizer=optimizer)
        assert_close(run.values, features @ weights, 0.03)
    assert_close(run.state.critic.network.whole(), weights, 0.03)


def test_the_step_of_reinforce_points_along_the_exact_gradient():
    model, *_ = random_task(2)
    moves = np.pad(0.7 * model.transitions, ((0, 1), (0, 0), (0, 1)))
    moves[..., -1] = 1 - moves.sum(-1)
    model = pj.mdp.MDP(moves, np.pad(model.rewards.clip(0), ((0, 1), (0, 0))), 1)
    table = lambda key, x: jnp.zeros((7, 3)), lambda logits, x: x @ logits
    options = {"optimizer": optax.sgd(1.0), "entropy_bonus": 0, "num_envs": 2000}
    env = pj.envs.from_mdp(model, np.eye(7)[0])
    step = rl.reinforce(KEY, env, 1_024_000, network=table, **options).policy.network.params
    slope = jax.grad(lambda logits: pj.mdp.evaluate(model, jax.nn.softmax(logits))[0])(0 * step)
    assert_close(step / jnp.linalg.norm(step), slope / jnp.linalg.norm(slope), 0.05)


@pytest.mark.parametrize("transition", [[[1, 0.1], [0, 1]], [[0.5, 1], [0.5, 0.6]]])
def test_pathwise_recovers_the_gain_of_lqg(transition):
    eye = np.eye(2)
    system = pj.lds.LDS([0, 0], eye, transition, 0.01 * eye, eye, 0 * eye, control=[[0], [0.3]])
    env = pj.envs.from_lds(system, eye, 0.5)
    policy = rl.pathwise(KEY, env, 1_000_000, network=rl.MLP(hidden=())).policy
    gain = np.stack([policy(KEY, 0 * x) - policy(KEY, x) for x in eye], 1)
    assert_close(gain, pj.lqg.solve(system, eye, 0.5).gain, 0.03)


class Reach(pj.envs.Env):
    """Only the last of 24 steps pays, so rollouts always find it in the same place."""

    action_bounds = -np.ones(1), np.ones(1)

    def reset(self, key):
        place = jax.random.uniform(key, (1,), minval=-1)
        return place, (place, 0)

    def step(self, key, state, action):
        place, time = state[0] + 0.1 * action, state[1] + 1
        return place, (place, time), -jnp.square(place).sum() * (time == 24), time == 24, False


def test_pathwise_learns_from_a_reward_at_the_end():
    assert rl.evaluate(KEY, Reach(), rl.pathwise(KEY, Reach(), 50_000).policy, 100).mean() > -0.01


def test_ppo_controls_an_unstable_system():
    system = pj.lds.LDS(0, 1, 1.1, 0.1, 1, 0, control=1)
    env, best = pj.envs.from_lds(system), pj.lqg.solve(system, 1, 1).expected_cost
    cost = -rl.evaluate(KEY, env, rl.ppo(KEY, env, 200_000).policy.greedy(), 200).mean() / 200
    assert best < cost < 1.15 * best


class Stuck(pj.envs.Pendulum):
    def step(self, key, state, action):
        return jax.lax.stop_gradient(super().step(key, state, action))


@pytest.mark.parametrize(
    ("env", "message"), [(pj.envs.CartPole(), "continuous actions"), (Stuck(), "differentiated")]
)
def test_pathwise_refuses_what_it_cannot_differentiate(env, message):
    with pytest.raises(ValueError, match=message):
        rl.pathwise(KEY, env, 8)
