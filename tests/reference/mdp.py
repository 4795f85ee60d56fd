import itertools

import numpy as np


def tables(model, normalize=True):
    """Dense transitions [S, A, S] and expected rewards [S, A]."""
    probs = getattr(model.transitions, "probs", model.transitions)
    if normalize:
        probs = probs / np.maximum(probs.sum(-1, keepdims=True), 0.5)
    rewards = model.rewards
    if rewards.ndim == 3:
        rewards = (probs * np.where(probs != 0, rewards, 0)).sum(-1)
    rewards = np.broadcast_to(rewards.reshape(len(probs), -1), probs.shape[:2])
    if hasattr(model.transitions, "next_states"):
        probs = np.einsum("sab,sabt->sat", probs, np.eye(len(probs))[model.transitions.next_states])
    return probs, rewards


def evaluate(model, policy, normalize=True):
    """The values of action probabilities [S, A]. Absorbing states without reward are worth 0."""
    probs, rewards = tables(model, normalize)
    chain = model.discount * np.einsum("sa,sat->st", policy, probs)
    income = (policy * np.where(policy != 0, rewards, 0)).sum(1)
    chain[(np.diag(chain) > 1 - 1e-12) & (income == 0)] = 0
    return np.linalg.solve(np.eye(len(chain)) - chain, income)


def solve(model):
    """The optimal values by policy iteration, for a discount below 1."""
    probs, rewards = tables(model)
    states, policy = np.arange(len(probs)), rewards.argmax(1)
    while True:
        values = evaluate(model, np.eye(rewards.shape[1])[policy])
        q_values = rewards + model.discount * probs @ values
        better = q_values.max(1) > q_values[states, policy] + 1e-14 * np.abs(values).max()
        if not better.any():
            return values
        policy = np.where(better, q_values.argmax(1), policy)


def search(model):
    """The best total reward over 2^30 steps among all stationary policies."""
    probs, rewards = tables(model)
    states, best = np.arange(len(probs)), np.full(len(probs), -np.inf)
    for policy in itertools.product(range(rewards.shape[1]), repeat=len(probs)):
        chain, total = model.discount * probs[states, policy], rewards[states, policy]
        for _ in range(30):
            chain, total = chain @ chain, total + chain @ total
        best = np.maximum(best, total)
    return best
