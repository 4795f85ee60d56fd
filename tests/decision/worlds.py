"""Worlds for the tests."""

import jax
import numpy as np

from probjax.decision import World
from tests.support import as_numpy

FIELDS = ("transitions", "emissions", "policy")
# The tables that have a time axis.
VARYING = {"constant": (), **{name: (name,) for name in FIELDS}, "all": FIELDS}

STAY_OR_FLIP = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]


def random_world(seed, varying=(), states=3, actions=2, symbols=4, steps=7):
    """A world and a policy."""
    rng = np.random.default_rng(seed)

    def table(name, *shape):
        return rng.dirichlet(np.ones(shape[-1]), (steps,) * (name in varying) + shape[:-1])

    world = World(
        table("initial", states),
        table("transitions", states, actions, states),
        table("emissions", states, symbols),
    )
    return world, table("policy", symbols, actions)


def tables(world):
    return jax.tree.leaves(as_numpy(world))


def sum_free(rng, tree):
    """A direction in which probabilities keep their sums, and zeros rise."""
    return jax.tree.map(lambda x: rng.dirichlet(np.ones(x.shape[-1]), x.shape[:-1]) - x, tree)
