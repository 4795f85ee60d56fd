"""Recover what each kind of ground costs a walker, from nothing but the steps that walkers took."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import probjax as pj

GROUNDS = {"r": "road", "g": "grass", "m": "mud"}
TRUE_COSTS = jnp.array([1.5, 2.0, 3.5])
MAP = """
    r r r r r r
    r g m m g r
    r g m m g r
    g g g m g r
    m m g g g +
"""

world = pj.problems.grid_world(MAP.translate(str.maketrans("rgm", "...")))
# The last state comes after the exit, and has no cell.
is_ground = np.array([*MAP.split(), ""])[:, None] == list(GROUNDS)


def behaviour(costs: Array) -> Array:
    """The log probability of each step: walkers prefer cheap routes, but not without fail."""
    return pj.mdp.solve(world.replace(rewards=-(is_ground * costs).sum(1)), temperature=1).log_probs


# Observe 3,000 steps, in the places where walkers who start anywhere spend their time.
start = is_ground.any(1) / is_ground.sum()
visits = pj.mdp.occupancy(world, jnp.exp(behaviour(TRUE_COSTS)), start)
counts = jax.random.multinomial(jax.random.key(0), 3000, visits.ravel() / visits.sum())

fit = pj.maximize(lambda costs: counts @ behaviour(costs).ravel(), jnp.full(3, 3.0))
for row in zip(GROUNDS.values(), fit.params, fit.standard_errors, TRUE_COSTS, strict=True):
    print("{:5} costs {:.2f} +/- {:.2f}, truly {:.2f}".format(*row))
