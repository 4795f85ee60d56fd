"""Small worlds with known answers."""

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj

KEY = jax.random.key(0)


def random_task(seed, states=6, actions=3, max_steps=None, discount=0.9):
    """A model in which the first action is forbidden in every other state, its environment, and a
    policy."""
    rng = np.random.default_rng(seed)
    rewards = rng.random((states, actions))
    rewards[::2, 0] = -np.inf
    model = pj.mdp.MDP(rng.dirichlet(np.full(states, 0.5), rewards.shape), rewards, discount)
    weights = (0.2 + rng.random(rewards.shape)) * np.isfinite(rewards)
    env = pj.envs.from_mdp(model, np.full(states, 1 / states), max_steps=max_steps)
    return model, env, weights / weights.sum(1, keepdims=True)


def random_walk():
    """Sutton and Barto's 19 states, between two ends."""
    states = np.arange(21)
    successors = np.stack([states - 1, states + 1], 1)
    successors[[0, 20]] = [[0], [20]]
    rewards = np.zeros((21, 1, 2))
    rewards[1, 0, 0], rewards[19, 0, 1] = -1, 1
    moves = pj.mdp.Sparse(successors[:, None], np.full((21, 1, 2), 0.5))
    return pj.envs.from_mdp(pj.mdp.MDP(moves, rewards, 1), states == 10)


class Corridor(pj.envs.Env):
    """Two steps to a cut or an end. Past a cut, the last place would pay `prize` for ever.

    Some episodes start there, so that its value can be learned.
    """

    prize: float
    ends: float
    num_actions = 2

    def reset(self, key):
        place = 2 * jax.random.bernoulli(key)
        return self.seen(place), (place, 0)

    def step(self, key, state, action):
        place, time = jnp.minimum(state[0] + 1, 2), state[1] + 1
        ends = (self.ends > 0) & (state[0] == 1)
        return self.seen(place), (place, time), self.prize * (state[0] == 2), ends, time == 2

    def seen(self, place):
        return jax.nn.one_hot(place, 3)
