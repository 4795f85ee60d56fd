"""The tiger problem (Kaelbling, Littman and Cassandra, 1998)."""

import jax.numpy as jnp
from jax import Array

from probjax.pomdp import POMDP


def tiger(
    *,
    accuracy: float | Array = 0.85,
    listening_cost: float | Array = 1,
    prize: float | Array = 10,
    penalty: float | Array = 100,
    discount: float | Array = 0.95,
) -> POMDP:
    """A tiger is behind one of two doors, and a prize behind the other.

    The states and the observations are 0 for a tiger on the left and 1 for one on the right. The
    actions are 0 to listen, which tells the side with `accuracy`, 1 to open the left door and 2 the
    right one. Opening a door tells nothing, and places the tiger anew.

    >>> tiger().rewards.tolist()
    [[-1.0, -100.0, 10.0], [-1.0, 10.0, -100.0]]
    """
    same, either = jnp.eye(2), jnp.full((2, 2), 0.5)
    heard = accuracy * same + (1 - accuracy) * (1 - same)
    rewards = [[-listening_cost, -penalty, prize], [-listening_cost, prize, -penalty]]
    transitions, emissions = (
        jnp.stack([same, either, either], 1),
        jnp.stack([heard, either, either]),
    )
    return POMDP(either[0], transitions, emissions, rewards, discount)  # pyright: ignore
