"""Finite worlds in plain NumPy, by summing over every trajectory. Tables are (initial,
transitions, emissions), and probabilities are used as given."""

import itertools

import numpy as np


def at(table, rank, step):
    return table if table.ndim == rank else table[step]


def trajectories(tables, observations, actions, length, policy=None):
    """Each (states, all actions, probability jointly with the observations given the actions).

    The observations and actions that are not given are enumerated too.
    """
    initial, transitions, emissions = tables
    size, num_actions, num_symbols = len(initial), transitions.shape[-2], emissions.shape[-1]
    known = len(actions)
    choices = list(itertools.product(range(num_symbols), range(num_actions)))
    for states in itertools.product(range(size), repeat=length):
        past = initial[states[0]]
        for t, symbol in enumerate(observations):
            past *= 1 if symbol < 0 else at(emissions, 2, t)[states[t], symbol]
        for later in itertools.product(choices, repeat=max(length - 1 - known, 0)):
            prob, taken = past, [*actions, *(action for _, action in later)]
            for t, (symbol, action) in enumerate(later, known):
                prob *= at(emissions, 2, t)[states[t], symbol] * at(policy, 2, t)[symbol, action]
            for t in range(length - 1):
                prob *= at(transitions, 3, t)[states[t], taken[t], states[t + 1]]
            yield states, taken, prob


def likelihood(tables, observations, actions):
    if len(observations) == 0:
        return 1.0
    return sum(prob for *_, prob in trajectories(tables, observations, actions, len(observations)))


def posterior(tables, observations, actions, length, policy=None):
    """The probability of each trajectory, with an axis for each step."""
    joint = np.zeros((len(tables[0]),) * length)
    for states, _, prob in trajectories(tables, observations, actions, length, policy):
        joint[states] += prob
    return joint / likelihood(tables, observations, actions)


def marginals(joint):
    return np.array(
        [np.moveaxis(joint, t, 0).reshape(len(joint), -1).sum(1) for t in range(joint.ndim)]
    )


def expectations(tables, function, observations, actions, horizon, policy=None):
    """The mean of function(states, actions) for each next action."""
    means = []
    for action in range(tables[1].shape[-2]):
        length = len(observations) + horizon
        paths = trajectories(tables, observations, [*actions, action], length, policy)
        means.append(sum(prob * function(states, taken) for states, taken, prob in paths))
    return np.array(means) / likelihood(tables, observations, actions)


def expected_utility(tables, utility, observations, actions, horizon=1, policy=None, discount=1):
    utility = utility[:, :, None] if utility.ndim == 2 else utility
    utility, now = np.broadcast_to(utility, tables[1].shape[-3:]), len(actions)

    def total(states, taken):
        moves = zip(states[now:], taken[now:], states[now + 1 :], strict=False)
        return sum(discount**k * utility[move] for k, move in enumerate(moves))

    return expectations(tables, total, observations, actions, horizon, policy)


def utility_for_ever(tables, utility, observations, actions, policy, discount):
    """For a utility [S, A, S], by a linear solve."""
    _, transitions, emissions = tables
    weights, rewards = emissions @ policy, (transitions * utility).sum(2)
    moves = np.einsum("sa,sat->st", weights, transitions)
    values = np.linalg.solve(np.eye(len(moves)) - discount * moves, (weights * rewards).sum(1))
    return expected_utility(tables, utility + discount * values, observations, actions)


def value_of_information(tables, utility):
    informed = sum(
        likelihood(tables, [symbol], []) * expected_utility(tables, utility, [symbol], []).max()
        for symbol in range(tables[2].shape[-1])
    )
    return informed - expected_utility(tables, utility, [-1], []).max()


def counts(tables, observations, actions):
    """The expected counts of one episode, in the shapes of the tables, and its log-likelihood."""
    starts, moves, sightings = map(np.zeros_like, tables)
    total = likelihood(tables, observations, actions)
    for states, _, prob in trajectories(tables, observations, actions, len(observations)):
        starts[states[0]] += prob / total
        for t, symbol in enumerate(observations):
            at(sightings, 2, t)[states[t], symbol] += (symbol >= 0) * prob / total
        for t in range(len(states) - 1):
            at(moves, 3, t)[states[t], actions[t], states[t + 1]] += prob / total
    return starts, moves, sightings, np.log(total)


def frequencies(counts, given):
    totals = counts.sum(-1, keepdims=True)
    return np.where(totals > 0, counts / np.where(totals > 0, totals, 1), given)


def long_history(tables, observations, actions):
    """For a history too long to enumerate, in log space: the smoothed probabilities, the expected
    moves [S, A, S] and the log-likelihood."""
    with np.errstate(divide="ignore"):
        initial, transitions, emissions = map(np.log, tables)
    evidence = np.where(observations[:, None] < 0, 0, emissions.T[observations])
    ahead, behind = np.zeros_like(evidence), np.zeros_like(evidence)
    ahead[0] = initial + evidence[0]
    for t in range(1, len(evidence)):
        paths = ahead[t - 1, :, None] + transitions[:, actions[t - 1]]
        ahead[t] = np.logaddexp.reduce(paths) + evidence[t]
    total, moves = np.logaddexp.reduce(ahead[-1]), np.zeros_like(transitions)
    for t in reversed(range(len(evidence) - 1)):
        paths = transitions[:, actions[t]] + evidence[t + 1] + behind[t + 1]
        behind[t] = np.logaddexp.reduce(paths, 1)
        moves[:, actions[t]] += np.exp(ahead[t, :, None] + paths - total)
    return np.exp(ahead + behind - total), moves, total
