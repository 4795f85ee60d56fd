import itertools
from types import SimpleNamespace

import numpy as np
from scipy.special import logsumexp, xlogy

SIGNS = {"worst": -1, "best": 1}


def per_successor(model, normalize=True):
    """Next states, probabilities and rewards, each [S, A, B]."""
    probs = getattr(model.transitions, "probs", model.transitions)
    if normalize:
        probs = probs / np.maximum(probs.sum(-1, keepdims=True), 0.5)
    successors = getattr(model.transitions, "next_states", np.arange(len(probs)))
    rewards = model.rewards.reshape(model.rewards.shape + (1,) * (3 - model.rewards.ndim))
    return np.broadcast_arrays(successors, probs, rewards)


def tables(model, normalize=True):
    """Dense transitions [S, A, S] and expected rewards [S, A]."""
    successors, probs, rewards = per_successor(model, normalize)
    if model.rewards.ndim == 3:
        rewards = (probs * np.where(probs != 0, rewards, 0)).sum(-1, keepdims=True)
    if hasattr(model.transitions, "next_states"):
        probs = np.einsum("sab,sabt->sat", probs, np.eye(len(probs))[successors])
    return probs, rewards[..., 0]


def replied(model, replies):
    """The `tables` in which each action leads to its successor number `replies[s, a]`."""
    successors, _, rewards = (
        np.take_along_axis(x, replies[..., None], 2)[..., 0] for x in per_successor(model)
    )
    return np.eye(len(replies))[successors], rewards


def facing(model, values, outcome, normalize=True):
    """The `tables` that hold when nature knows that `values` will follow."""
    if outcome == "expected":
        return tables(model, normalize)
    successors, probs, rewards = per_successor(model)
    scores = SIGNS[outcome] * (rewards + model.discount * values[successors])
    return replied(model, np.where(probs > 0, scores, -np.inf).argmax(-1))


def backup(model, values, outcome="expected", normalize=True):
    probs, rewards = facing(model, values, outcome, normalize)
    return rewards + model.discount * probs @ values


def choose(q_values, temperature):
    """The probabilities of the actions."""
    if temperature == 0:
        return np.eye(q_values.shape[1])[q_values.argmax(1)]
    logits = (q_values - q_values.max(1, keepdims=True)) / temperature
    return np.exp(logits - logsumexp(logits, 1, keepdims=True))


def mixed(policy, table, temperature=0):
    """The mean of a table [S, A], plus the policy's entropy."""
    return (
        policy * np.where(policy != 0, table, 0) - temperature * xlogy(policy, abs(policy))
    ).sum(1)


def linear_values(probs, rewards, policy, discount, temperature=0):
    """Absorbing states without reward are worth 0."""
    chain = discount * np.einsum("sa,sat->st", policy, probs)
    over = (np.diag(chain) > 1 - 1e-12) & (mixed(policy, rewards) == 0)
    chain[over] = 0
    income = np.where(over, 0, mixed(policy, rewards, temperature))
    return np.linalg.solve(np.eye(len(chain)) - chain, income)


def until_stable(step, values):
    for _ in range(200):
        values, old = step(values), values
        if np.abs(values - old).max() <= 1e-11 * np.abs(values).max():
            return values
    raise AssertionError("the reference did not converge")


def evaluate(model, policy, normalize=True, outcome="expected", temperature=0):
    """The values of action probabilities [S, A]."""

    def step(values):
        faced = facing(model, values, outcome, normalize)
        return linear_values(*faced, policy, model.discount, temperature)

    zeros = np.zeros(len(policy))
    return step(zeros) if outcome == "expected" else until_stable(step, zeros)


def solve(model, outcome="expected", temperature=0, normalize=True):
    """The optimal values by policy iteration, for a discount below 1."""

    def step(values):
        policy = choose(backup(model, values, outcome, normalize), temperature)
        return evaluate(model, policy, normalize, outcome, temperature)

    return until_stable(step, np.zeros(len(model.rewards)))


def policies(rewards):
    """Every choice of one allowed action per state."""
    return map(np.array, itertools.product(*map(np.flatnonzero, rewards > -np.inf)))


def search(model):
    """The best total reward over 2^30 steps among all stationary policies."""
    probs, rewards = tables(model)
    states, best = np.arange(len(probs)), np.full(len(probs), -np.inf)
    for policy in policies(rewards):
        chain, total = model.discount * probs[states, policy], rewards[states, policy]
        for _ in range(30):
            chain, total = chain @ chain, total + chain @ total
        best = np.maximum(best, total)
    return best


def search_game(model, outcome):
    """The same over all of nature's stationary replies too, for a discount below 1."""
    successors, probs, rewards = per_successor(model)
    states, identity = np.arange(len(probs)), np.eye(len(probs))

    def value(policy):
        replies = np.array(list(itertools.product(*map(np.flatnonzero, probs[states, policy]))))
        chains, paid = (
            identity[successors[states, policy, replies]],
            rewards[states, policy, replies],
        )
        values = np.linalg.solve(identity - model.discount * chains, paid[..., None])[..., 0]
        return values.min(0) if outcome == "worst" else values.max(0)

    return np.max([value(policy) for policy in policies(tables(model)[1])], axis=0)


def induct(models, terminal, outcome="expected", temperature=0, given=None, normalize=True):
    """Values, mean rewards and action probabilities, for one model and given policy per step."""
    values, sums, chosen = terminal, np.zeros_like(terminal), []
    for step, model in reversed(list(enumerate(models))):
        q_values = backup(model, values, outcome, normalize)
        policy = choose(q_values, temperature) if given is None else given[step]
        values = mixed(policy, q_values, temperature)
        undiscounted = SimpleNamespace(**vars(model) | {"discount": 1})
        sums = mixed(policy, backup(undiscounted, sums, outcome, normalize))
        chosen.insert(0, policy)
    return values, sums / len(models), np.array(chosen)


def long_run(model, policy):
    """The gain and bias of action probabilities [S, A], from the chain's limiting matrix."""
    probs, rewards = tables(model)
    chain, income = np.einsum("sa,sat->st", policy, probs), mixed(policy, rewards)
    identity = np.eye(len(chain))
    limit = (identity + chain) / 2
    for _ in range(60):
        limit = limit @ limit
        limit /= limit.sum(1, keepdims=True)
    gain = limit @ income
    return gain, np.linalg.solve(identity - chain + limit, income - gain)


def search_average(model):
    """The best gain among all stationary policies."""
    rewards = tables(model)[1]
    choices = np.eye(rewards.shape[1])
    return np.max([long_run(model, choices[policy])[0] for policy in policies(rewards)], axis=0)
