"""Models of Gymnasium's tabular environments."""

from typing import Any

import numpy as np
from jax import Array

from probjax.mdp._model import MDP, Sparse


def from_gymnasium(env: Any, discount: float | Array) -> MDP:
    """The sparse MDP of an environment with a table `P`, such as FrozenLake, Taxi or CliffWalking.

    States keep their numbers. Every step that ends an episode leads to one added absorbing
    state, the last. Wrappers, time limits among them, are not part of the model.

    >>> import gymnasium
    >>> from_gymnasium(gymnasium.make("FrozenLake-v1"), 0.99).rewards.shape
    (17, 4, 3)
    """
    table = getattr(getattr(env, "unwrapped", env), "P", None)
    if table is None:
        raise ValueError(f"env must be tabular, with its transitions in `P`, but {env} has none")
    end, num_actions = len(table), len(table[0])
    rows = [[table[state][action] for action in range(num_actions)] for state in range(end)]
    rows.append([[(1.0, end, 0.0, True)]] * num_actions)

    shape = end + 1, num_actions, max(len(outcomes) for row in rows for outcomes in row)
    next_states, probs, rewards = np.full(shape, end), np.zeros(shape), np.zeros(shape)
    for state, action in np.ndindex(shape[:2]):
        for slot, (prob, next_state, reward, terminated) in enumerate(rows[state][action]):
            index = state, action, slot
            next_states[index] = end if terminated else next_state
            probs[index], rewards[index] = prob, reward
    return MDP(Sparse(next_states, probs), rewards, discount)  # pyright: ignore[reportArgumentType]
