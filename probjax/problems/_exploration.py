"""Small tasks on which agents' exploration is compared. Each starts in state 0."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._core import checks
from probjax._core.arguments import count
from probjax._core.arrays import as_floats
from probjax.mdp import MDP
from probjax.problems._grid import checked_slip


def chain(
    num_states: int = 5,
    *,
    slip: float | Array = 0.2,
    small_reward: float | Array = 2,
    large_reward: float | Array = 10,
    discount: float | Array = 0.95,
) -> MDP:
    """A row of states with a small reward close at hand, and a large one at the far end.

    Action 0 moves forward and pays nothing, but in the last state it stays and pays `large_reward`.
    Action 1 goes back to state 0 and pays `small_reward`. With probability `slip` the other action
    happens, with its reward.

    >>> from probjax import mdp
    >>> print(f"{mdp.solve(chain()).values[0]:.2f}")
    61.38
    """
    size = count(2).convert("num_states", num_states).value
    for name, reward in ("small_reward", small_reward), ("large_reward", large_reward):
        checks.require_finite(name, checks.with_shape(name, as_floats(name, reward), "", ()))
    states, slip = np.eye(size), checked_slip(slip)
    ahead, back = states[np.minimum(np.arange(size) + 1, size - 1), None], states[0]
    advances = jnp.array([1 - slip, slip])[:, None]
    transitions = advances * ahead + (1 - advances) * back
    rewards = small_reward * back + large_reward * states[-1, :, None, None] * ahead
    return MDP(transitions, jnp.broadcast_to(rewards, transitions.shape), discount)  # pyright: ignore


def double_loop(*, discount: float | Array = 0.95) -> MDP:
    """Two loops of five sure steps from state 0, of which the better is the harder to find.

    Action 0 enters states 1 to 4, where any action moves on, and the last pays 1. Action 1 enters
    states 5 to 8, where only action 1 moves on and action 0 goes back to 0; the last pays 2.

    >>> from probjax import mdp
    >>> float(mdp.solve_finite(double_loop(discount=1), 1000).values[0])
    400.0
    """
    next_states = [[1, 5], [2, 2], [3, 3], [4, 4], [0, 0], [0, 6], [0, 7], [0, 8], [0, 0]]
    return MDP(np.eye(9)[next_states], [0, 0, 0, 0, 1, 0, 0, 0, 2], discount)  # pyright: ignore


def river_swim(num_states: int = 6, *, discount: float | Array = 0.95) -> MDP:
    """A swim against the current, with the numbers of Osband, Russo and Van Roy (2013).

    Action 0 drifts one state left, and pays 0.005 in the first. Action 1 swims right: it gains a
    state with probability 0.35 and loses one with 0.05. In the first state it gains one with 0.6.
    In the last it pays 1, and loses one with 0.4.

    >>> from probjax import mdp
    >>> print(f"{mdp.solve_finite(river_swim(discount=1), 20).values[0]:.4f}")
    3.3973
    """
    size = count(2).convert("num_states", num_states).value
    drift = np.eye(size)[np.maximum(np.arange(size) - 1, 0)]
    swim = 0.05 * np.eye(size, k=-1) + 0.6 * np.eye(size) + 0.35 * np.eye(size, k=1)
    swim[0, :2] = swim[-1, -2:] = 0.4, 0.6
    rewards = np.zeros((size, 2))
    rewards[0, 0], rewards[-1, 1] = 0.005, 1
    return MDP(np.stack([drift, swim], 1), rewards, discount)  # pyright: ignore
