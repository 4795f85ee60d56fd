"""Conjugate updates, the sparse prior and Bayes-adaptive values, by their definitions."""

import functools
import itertools

import numpy as np
from scipy import special, stats


def counts(shape, states, actions, next_states):
    table = np.zeros((*shape, shape[0]))
    for index in zip(states, actions, next_states, strict=True):
        table[index] += min(index) >= 0
    return table


def normal_gamma(rewards, mean, scale, noise, noise_count):
    """The posteriors of the mean reward and of the variance, one reward at a time."""
    weight, shape, rate = (noise / scale) ** 2, noise_count / 2, noise_count * noise**2 / 2
    for reward in rewards:
        rate += weight * (reward - mean) ** 2 / (2 * (weight + 1))
        mean, weight, shape = (weight * mean + reward) / (weight + 1), weight + 1, shape + 0.5
    means = stats.t(2 * shape, mean, (rate / (shape * weight)) ** 0.5)
    return means, stats.invgamma(shape, scale=rate)


def supports(counts, most, concentration, sparsity):
    """Every set of successors as a mask, and its posterior probability."""
    masks = np.array(list(itertools.product([False, True], repeat=len(counts))))
    masks = masks[(masks.sum(1) >= 1) & (masks.sum(1) <= most) & masks[:, counts > 0].all(1)]
    sizes = masks.sum(1)
    logs = -sparsity * np.log(sizes) - np.log(special.comb(len(counts), sizes))
    logs += special.gammaln(sizes * concentration)
    logs -= special.gammaln(sizes * concentration + counts.sum())
    return masks, special.softmax(logs)


def sparse_mean(counts, most, concentration, sparsity):
    masks, probs = supports(counts, most, concentration, sparsity)
    weights = masks * (counts + concentration)
    return probs @ (weights / weights.sum(1, keepdims=True))


def look_ahead(predict, counts, rewards, terminal, state, horizon, discount):
    """The whole tree. `predict(counts of a row, state, action)` is the posterior mean."""
    q_values = np.zeros(counts.shape[1])
    if horizon == 0 or terminal[state]:
        return q_values
    for action in range(len(q_values)):
        for following, prob in enumerate(predict(counts[state, action], state, action)):
            if prob == 0:
                continue
            after = counts.copy()
            after[state, action, following] += 1
            later = look_ahead(predict, after, rewards, terminal, following, horizon - 1, discount)
            q_values[action] += prob * (rewards[state, action, following] + discount * later.max())
    return q_values


@functools.cache
def bandit(arms, horizon):
    """The value of pulling each arm first. An arm is the (losses, wins) of its Beta belief."""
    if horizon == 0:
        return (0,)

    def value(arm, losses, wins):
        def after(*counts):
            return max(bandit((*arms[:arm], counts, *arms[arm + 1 :]), horizon - 1))

        total = wins * (1 + after(losses, wins + 1)) + losses * after(losses + 1, wins)
        return total / (wins + losses)

    return tuple(value(arm, *counts) for arm, counts in enumerate(arms))
