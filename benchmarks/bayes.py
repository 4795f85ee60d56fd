"""Beliefs over MDPs. No peer has them, so the contenders are what users write by hand."""

import bisect
import functools
import warnings

import jax
import numpy as np

import probjax as pj
from benchmarks.harness import Run, Workload


def random_model(states, actions):
    rng = np.random.default_rng(0)
    probs = rng.dirichlet(np.full(states, 2 / states), (states, actions))
    return pj.mdp.MDP(probs, rng.random((states, actions)), 0.95)


def random_log(states, actions, length):
    rng = np.random.default_rng(0)
    here, taken, there = (
        rng.integers(n, size=length, dtype=np.int32) for n in (states, actions, states)
    )
    return here, taken, rng.normal(1, 1, length).astype(np.float32), there


def numpy_draw(rng, counts, visits, sums, squares, centre=0.0, scale=1.0):
    """From the posterior of `prior`'s defaults."""
    weights = rng.standard_gamma(counts + 1 / len(counts)) + 1e-300
    total = visits + 1 / 9
    mean = (sums + centre / 9) / total
    rate = 2 * (scale / 3) ** 2 + (squares + centre**2 / 9 - total * mean**2) / 2
    variance = rate / rng.standard_gamma(2 + visits / 2)
    rewards = mean + np.sqrt(variance / total) * rng.standard_normal(mean.shape)
    return weights / weights.sum(-1, keepdims=True), rewards


def numpy_update(states, actions, log):
    pairs, size = log[0] * actions + log[1], states * actions
    counts = np.bincount(pairs * states + log[3], minlength=size * states)
    sums = (np.bincount(pairs, x, size).reshape(states, actions) for x in (log[2], log[2] ** 2))
    counts = counts.reshape(states, actions, states)
    return counts, counts.sum(-1), *sums


def quantecon_psrl(seed, sums_of_probs, paid, num_steps, horizon):
    from quantecon.markov import DiscreteDP, backward_induction

    rng, shape = np.random.default_rng(seed), np.shape(paid)
    tables = counts, visits, sums, squares = np.zeros((*shape, shape[0])), *np.zeros((3, *shape))
    low, high, total = np.min(paid), np.max(paid), 0
    for _ in range(num_steps // horizon):
        probs, rewards = numpy_draw(rng, *tables, (low + high) / 2, (high - low) * 2 / 3)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            policy = backward_induction(DiscreteDP(rewards, probs, 1), horizon)[1].tolist()
        state = 0
        for actions, draw in zip(policy, rng.random(horizon).tolist(), strict=True):
            pair = state, actions[state]
            reward = paid[state][pair[1]]
            state = min(bisect.bisect(sums_of_probs[state][pair[1]], draw), shape[0] - 1)
            counts[*pair, state] += 1
            visits[pair] += 1
            sums[pair] += reward
            squares[pair] += reward * reward
            total += reward
    return total


def psrl(model, num_steps, horizon, num_seeds, target=None):
    env = pj.envs.from_mdp(model, np.arange(len(model.rewards)) == 0)
    world = np.cumsum(model.transitions, -1).tolist(), model.rewards.tolist()

    def quantecon():
        def runs():
            return [quantecon_psrl(seed, *world, num_steps, horizon) for seed in range(num_seeds)]

        return Run(runs, np.mean)

    function = functools.partial(pj.bayes.psrl, num_steps=num_steps, episode_length=horizon)
    key = jax.random.key(0)
    if num_seeds > 1:
        function, key = jax.jit(jax.vmap(function, (0, None))), jax.random.split(key, num_seeds)
    peers = {"quantecon": quantecon}
    return Workload(
        function, (key, env), lambda run: run.rewards.sum(-1).mean(), peers, target, 0.1
    )


def update(states, actions, length):
    log = random_log(states, actions, length)

    def numpy():
        return Run(lambda: numpy_update(states, actions, log), lambda x: x[2] / np.maximum(x[1], 1))

    arguments = pj.bayes.prior(states, actions), *jax.device_put(log)
    return Workload(pj.bayes.update, arguments, lambda b: b.observed.mean, {"numpy": numpy}, 2)


def posterior_values(states, actions, num_samples):
    """Draw MDPs, and solve each."""
    log = random_log(states, actions, 10 * states * actions)
    belief = pj.bayes.update(pj.bayes.prior(states, actions), *log)

    def quantecon():
        from quantecon.markov import DiscreteDP

        rng, tables = np.random.default_rng(0), numpy_update(states, actions, log)

        def value():
            return DiscreteDP(*numpy_draw(rng, *tables)[::-1], 0.95).solve("pi").v[0]

        return Run(lambda: [value() for _ in range(num_samples)], np.mean)

    def value(key, belief):
        return pj.mdp.solve(pj.bayes.sample(key, belief, 0.95)).values[0]

    arguments = jax.random.split(jax.random.key(0), num_samples), belief
    function = jax.jit(jax.vmap(value, (0, None)))
    return Workload(function, arguments, np.mean, {"quantecon": quantecon}, 2, 0.03)


def sample(states, actions):
    log = random_log(states, actions, 10 * states * actions)
    belief = pj.bayes.update(pj.bayes.prior(states, actions), *log)

    def numpy():
        rng, tables = np.random.default_rng(0), numpy_update(states, actions, log)
        return Run(lambda: numpy_draw(rng, *tables), lambda world: peak(world[0]))

    def peak(probs):
        return np.max(probs, -1).mean()

    arguments = jax.random.key(0), belief, 0.95
    return Workload(
        pj.bayes.sample, arguments, lambda model: peak(model.transitions), {"numpy": numpy}, 2, 0.1
    )


def plan(horizon):
    """Two Bernoulli arms, beside backward induction on whole arrays."""

    def induction():
        values = np.zeros((horizon + 1,) * 3)
        for pulls in reversed(range(horizon)):
            # The axes are the pulls of the first arm, its wins, and the wins of the second.
            first, wins, others = np.ogrid[: pulls + 1, : pulls + 1, : pulls + 1]
            p, q = (wins + 1) / (first + 2), (others + 1) / (pulls - first + 2)
            q_values = (
                p * (1 + values[1:, 1:, :-1]) + (1 - p) * values[1:, :-1, :-1],
                q * (1 + values[:-1, :-1, 1:]) + (1 - q) * values[:-1, :-1, :-1],
            )
            values = np.maximum(*q_values)
        return np.ravel(q_values)

    paid = np.broadcast_to([0, 1], (2, 2, 2))
    arms = pj.bayes.prior(2, 2, memoryless=True, concentration=1, rewards=paid)
    function = functools.partial(pj.bayes.plan, horizon=horizon)
    return Workload(
        function, (arms, 0), np.asarray, {"numpy": lambda: Run(induction, np.asarray)}, 2
    )


WORKLOADS = {
    "psrl, RiverSwim, 100 seeds of 10k steps": lambda: psrl(
        pj.problems.river_swim(), 10_000, 20, 100, 30
    ),
    "psrl, dense, S=30, A=4, 20k steps": lambda: psrl(random_model(30, 4), 20_000, 50, 1, 2),
    "psrl, dense, S=200, A=4, 20k steps": lambda: psrl(random_model(200, 4), 20_000, 100, 1, 2),
    "belief update, S=50, A=4, 1M steps": lambda: update(50, 4, 10**6),
    "belief update, S=10, A=2, 300 steps": lambda: update(10, 2, 300),
    "belief sample, S=500, A=4": lambda: sample(500, 4),
    "belief samples solved, S=10, A=3, 1,000 of them": lambda: posterior_values(10, 3, 1000),
    "belief samples solved, S=50, A=4, 1,000 of them": lambda: posterior_values(50, 4, 1000),
    "belief plan, two arms, 50 pulls": lambda: plan(50),
}
