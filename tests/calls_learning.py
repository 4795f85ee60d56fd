"""One small run of each agent and environment. They have their own tests of most promises."""

import jax
import numpy as np

from probjax import bayes, envs, problems, rl
from tests.models import random_lds, random_mdp

DIFFERENTIABLE_RUNS = {envs.from_mdp, envs.from_pomdp, envs.from_lds, envs.DeepSea, bayes.prior}


def runs():
    """Function -> (a function of one tuple of array arguments, that tuple)."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    model, start = random_mdp(rng, 4, 2), np.full(4, 0.25)
    table, policy = envs.from_mdp(model, start, max_steps=9), np.full((4, 2), 0.5)

    def row(function, *arguments, **options):
        return lambda arguments: function(*arguments, **options), arguments

    def stepped(make, action, *arguments):
        def step(*arguments):
            env = make(*arguments)
            return env.step(key, env.reset(key)[1], action)

        return row(step, *arguments)

    networks = {"num_steps": 128, "num_envs": 4, "rollout_length": 16}

    def cart(agent, **more):
        return row(agent, key, envs.CartPole(), **networks, **more)

    return {
        envs.from_mdp: stepped(envs.from_mdp, 0, model, start),
        envs.from_pomdp: stepped(envs.from_pomdp, 0, problems.tiger()),
        envs.from_lds: stepped(
            envs.from_lds, np.ones(1), random_lds(rng, 2, 2, 1), np.eye(2), np.eye(1)
        ),
        envs.DeepSea: stepped(lambda cost: envs.DeepSea(key, 3, move_cost=cost), 0, np.array(0.01)),
        rl.q_learning: row(rl.q_learning, key, table, num_steps=100),
        rl.sarsa: row(rl.sarsa, key, table, num_steps=100),
        rl.td: row(rl.td, key, table, policy, num_steps=100),
        rl.reinforce_gradient: row(rl.reinforce_gradient, key, table, policy, num_episodes=4),
        rl.reinforce: cart(rl.reinforce),
        rl.actor_critic: cart(rl.actor_critic),
        rl.ppo: cart(rl.ppo),
        rl.dqn: cart(rl.dqn, buffer_size=100),
        rl.pathwise: row(rl.pathwise, key, envs.Pendulum(), **networks),
        bayes.prior: row(lambda x: bayes.prior(4, 2, concentration=x), np.array(0.5)),
        bayes.psrl: row(bayes.psrl, key, table, num_steps=100),
        bayes.explore: row(bayes.explore, key, table, num_steps=100, max_reward=4),
    }
