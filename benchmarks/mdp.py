"""Solving MDPs at discount 0.99, every library at its default tolerance."""

from functools import partial

import jax
import numpy as np

import probjax as pj
from benchmarks.harness import Run, Workload

DISCOUNT = 0.99


def random_probs(rng, shape):
    weights = rng.random(shape)
    return weights / weights.sum(-1, keepdims=True)


def random_sparse(num_states, num_actions, width):
    rng, shape = np.random.default_rng(0), (num_states, num_actions, width)
    successors = rng.integers(num_states, size=shape)
    return sparse(successors, random_probs(rng, shape), rng.random(shape[:2]), target=2)


def slippery_grid(side):
    text = "\n".join(["." * side] * (side - 1) + ["." * (side - 1) + "G"])
    model = pj.problems.grid_world(text, step_reward=-1, rewards={"G": 0}, discount=DISCOUNT)
    successors, probs = (
        np.asarray(model.transitions.next_states),
        np.array(model.transitions.probs, float),
    )
    rewards = np.array(model.rewards, float)[:, None].repeat(4, axis=1)
    return sparse(successors, probs / probs.sum(-1, keepdims=True), rewards, target=3)


def sparse(successors, probs, rewards, target):
    num_states, num_actions, width = probs.shape

    def quantecon():
        from quantecon.markov import DiscreteDP
        from scipy.sparse import csr_matrix

        starts = width * np.arange(rewards.size + 1)
        matrix = csr_matrix((probs.ravel(), successors.ravel(), starts), (rewards.size, num_states))
        states, actions = np.divmod(np.arange(rewards.size), num_actions)
        peer = DiscreteDP(rewards.ravel(), matrix, DISCOUNT, states, actions)
        return Run(lambda: peer.solve("mpi", max_iter=10_000), lambda result: result.v)

    def mdpsolver():
        from mdpsolver import model

        peer = model()
        lists = {"tranMatProbs": probs.tolist(), "tranMatColumns": successors.tolist()}

        def reset():
            # A second solve would start from the first one's answer.
            peer.initialize()
            peer.mdp(discount=DISCOUNT, rewards=rewards.tolist(), **lists)

        return Run(peer.solve, lambda _: peer.getValueVector(), reset)

    ours = pj.mdp.MDP(pj.mdp.Sparse(successors, probs), rewards, DISCOUNT)
    peers = {"quantecon": quantecon, "mdpsolver": mdpsolver}
    return Workload(pj.mdp.solve, (ours,), lambda plan: plan.values, peers, target)


def dense(num_states, num_actions, cancelling=False):
    rng = np.random.default_rng(0)
    probs = random_probs(rng, (num_states, num_actions, num_states))
    rewards = rng.random((num_states, num_actions))
    if cancelling:
        rewards = rng.normal(size=(num_states, 1)).repeat(num_actions, axis=1)

    def quantecon():
        from quantecon.markov import DiscreteDP

        peer = DiscreteDP(rewards, probs, DISCOUNT)
        return Run(lambda: peer.solve("mpi"), lambda result: result.v)

    ours = pj.mdp.MDP(probs, rewards, DISCOUNT)
    return Workload(pj.mdp.solve, (ours,), lambda plan: plan.values, {"quantecon": quantecon}, 2)


def batch(num_models, num_states, num_actions):
    rng = np.random.default_rng(0)
    probs = random_probs(rng, (num_models, num_states, num_actions, num_states))
    rewards = rng.random((num_models, num_states, num_actions))

    def quantecon():
        from quantecon.markov import DiscreteDP

        # At these sizes policy iteration is its fastest method.
        peers = [DiscreteDP(r, p, DISCOUNT) for r, p in zip(rewards, probs, strict=True)]
        return Run(lambda: [peer.solve("pi").v for peer in peers], np.stack)

    ours = pj.mdp.MDP(probs, rewards, np.full(num_models, DISCOUNT))
    solve = jax.jit(jax.vmap(pj.mdp.solve))
    return Workload(solve, (ours,), lambda plan: plan.values, {"quantecon": quantecon}, 10)


WORKLOADS = {
    "MDP, sparse random, S=100k, A=4, B=4": partial(random_sparse, 100_000, 4, 4),
    "MDP, sparse random, S=100k, A=8, B=8": partial(random_sparse, 100_000, 8, 8),
    "MDP, sparse grid, 316 x 316": partial(slippery_grid, 316),
    "MDP, dense, S=1,000, A=20": partial(dense, 1000, 20),
    "MDP, dense, S=1,000, A=20, rewards that cancel": partial(dense, 1000, 20, cancelling=True),
    "MDP, vmap over 1,000 with S=10, A=4": partial(batch, 1000, 10, 4),
    "MDP, vmap over 1,000 with S=20, A=4": partial(batch, 1000, 20, 4),
    "MDP, vmap over 1,000 with S=50, A=5": partial(batch, 1000, 50, 5),
}
