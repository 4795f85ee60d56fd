import numpy as np

from probjax import mdp, pomdp
from probjax.problems import tiger
from tests.models import random_mdp


def random_pomdp(rng, states=4, actions=3, signs=3, width=None, discount=0.9, reward_axes=2):
    """Sparse if `width` gives the number of successors. Some observations are impossible."""
    seen = random_mdp(rng, states, actions, width, discount, reward_axes)
    emissions = rng.dirichlet(np.ones(signs), (actions, states))
    emissions *= emissions > 0.5 / signs
    emissions /= emissions.sum(2, keepdims=True)
    initial = rng.dirichlet(np.ones(states))
    return pomdp.POMDP(initial, seen.transitions, emissions, seen.rewards, discount)


def random_beliefs(rng, states, number=200):
    return np.vstack([np.eye(states), rng.dirichlet(np.full(states, 0.5), number)])


def gated_tiger(penalty):
    """The tiger, reached after two steps in which every action is forbidden once."""
    room, transitions = tiger(), np.zeros((4, 3, 4))
    transitions[:2, :, :2], transitions[2], transitions[3] = (
        room.transitions,
        np.eye(4)[3],
        [0.5, 0.5, 0, 0],
    )
    emissions = np.concatenate([room.emissions, np.full((3, 2, 2), 0.5)], 1)
    rewards = np.vstack([room.rewards, -penalty * np.array([[0, 1, 1], [1, 0, 0]])])
    return pomdp.POMDP(np.eye(4)[2], transitions, emissions, rewards, 0.95)


def signpost(length, discount=0.95):
    """A corridor with two doors at one end, and at the other a sign that says which one pays.

    A state is a cell and the side that pays. The actions go back, go on, and open either door.
    """
    cell, side = np.divmod(np.arange(2 * length), 2)
    here, at_doors = 2 * cell + side, cell == 0
    moves = [2 * np.maximum(cell - 1, 0) + side, 2 * np.minimum(cell + 1, length - 1) + side]
    moves = [np.stack([x, x], 1) for x in moves]
    moves += [np.where(at_doors[:, None], [0, 1], here[:, None])] * 2
    rewards = np.outer(at_doors * (1 - 2 * side), [0, 0, 1, -1])
    emissions = np.eye(length + 1)[np.where(cell == length - 1, cell + side, cell)]
    transitions = mdp.Sparse(np.stack(moves, 1), np.full((2 * length, 4, 2), 0.5))
    return pomdp.POMDP(at_doors / 2, transitions, emissions, rewards, discount)
