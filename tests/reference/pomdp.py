"""POMDPs in dense float64 arrays."""

from typing import NamedTuple

import numpy as np


class Tables(NamedTuple):
    initial: np.ndarray
    transitions: np.ndarray
    emissions: np.ndarray
    rewards: np.ndarray
    discount: float


def dense(model):
    """The transitions [S, A, S], and the same times the rewards."""
    is_sparse = hasattr(model.transitions, "probs")
    probs = np.asarray(model.transitions.probs if is_sparse else model.transitions, float)
    rewards = np.asarray(model.rewards, float)
    paid = probs * rewards.reshape(rewards.shape + (1,) * (3 - rewards.ndim))
    if not is_sparse:
        return probs, paid
    leads_to = np.eye(len(probs))[np.asarray(model.transitions.next_states)]
    return tuple(np.einsum("sab,sabt->sat", x, leads_to) for x in (probs, paid))


def tables(model):
    (probs, paid), emissions = dense(model), np.asarray(model.emissions, float)
    emissions = np.broadcast_to(emissions, (probs.shape[1], *emissions.shape[-2:]))
    sums, initial = probs.sum(2), np.asarray(model.initial, float)
    return Tables(
        initial / initial.sum(),
        probs / sums[..., None],
        emissions / emissions.sum(2, keepdims=True),
        paid.sum(2) / sums,
        float(model.discount),
    )


def outcomes(model, beliefs):
    """[N, A, O, S]: the belief after each action and observation, times its probability."""
    return np.einsum("ns,sat,ato->naot", beliefs, model.transitions, model.emissions, optimize=True)


def tree_q_values(model, beliefs, horizon):
    """[N, A], by the whole tree of beliefs, which need not be normalised."""
    if horizon == 1:
        return beliefs @ model.rewards
    after = outcomes(model, beliefs)
    later = tree_q_values(model, after.reshape(-1, after.shape[-1]), horizon - 1).max(1)
    return beliefs @ model.rewards + model.discount * later.reshape(after.shape[:3]).sum(2)


def informed_bound(model):
    q_values = np.zeros_like(model.rewards)
    for _ in range(int(25 / (1 - model.discount))):
        later = np.einsum("sat,ato,tb->saob", model.transitions, model.emissions, q_values)
        q_values = model.rewards + model.discount * later.max(3).sum(2)
    return (model.initial @ q_values).max()


def shortfall(model, alphas, actions, beliefs):
    """How far the best vector's value exceeds its action's reward plus the values that follow.

    Where this is nowhere positive, following the best vector earns at least its value.
    """
    values = beliefs @ alphas.T
    later = (outcomes(model, beliefs) @ alphas.T).max(3).sum(2)
    q_values = beliefs @ model.rewards + model.discount * later
    return values.max(1) - q_values[np.arange(len(beliefs)), actions[values.argmax(1)]]


def two_state_optimum(model, size=2001):
    """Value iteration on a grid of beliefs. Interpolation makes it a slight overestimate."""
    grid = np.linspace(0, 1, size)
    beliefs = np.stack([grid, 1 - grid], 1)
    after, values = outcomes(model, beliefs), np.zeros(size)
    chances = after.sum(3)
    places = after[..., 0] / np.maximum(chances, 1e-300)
    for _ in range(int(20 / (1 - model.discount))):
        later = (chances * np.interp(places, grid, values)).sum(2)
        values = (beliefs @ model.rewards + model.discount * later).max(1)
    return np.interp(model.initial[0], grid, values)


def tiger_optimum(accuracy, penalty, discount):
    """The best rule that opens a door once one side has been heard `lead` times more."""

    def value(lead):
        # With the tiger on the left, the lead of "left" is a random walk from 0.
        size = 2 * lead + 1
        moves = accuracy * np.eye(size, k=1) + (1 - accuracy) * np.eye(size, k=-1)
        moves[[0, -1]] = np.eye(size)[lead]
        rewards = np.r_[-penalty, -np.ones(size - 2), 10]
        return np.linalg.solve(np.eye(size) - discount * moves, rewards)[lead]

    return max(map(value, range(1, 40)))
