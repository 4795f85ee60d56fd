"""Planning under each criterion that a peer has, every library at its default tolerance."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

import probjax as pj
from benchmarks.harness import Run, Workload

DISCOUNT = 0.99
HORIZON = 100
solve_finite = partial(pj.mdp.solve_finite, horizon=HORIZON)


class Tables(NamedTuple):
    """A model in float64. `successors` is None if it is dense."""

    successors: np.ndarray | None
    probs: np.ndarray
    rewards: np.ndarray

    def ours(self):
        dense = self.successors is None
        transitions = self.probs if dense else pj.mdp.Sparse(self.successors, self.probs)
        return pj.mdp.MDP(transitions, self.rewards, DISCOUNT)

    def quantecon(self):
        from quantecon.markov import DiscreteDP
        from scipy.sparse import csr_matrix

        if self.successors is None:
            return DiscreteDP(self.rewards, self.probs, DISCOUNT)
        (num_states, num_actions, width), size = self.probs.shape, self.rewards.size
        entries = self.probs.ravel(), self.successors.ravel(), width * np.arange(size + 1)
        pairs = np.divmod(np.arange(size), num_actions)
        matrix = csr_matrix(entries, (size, num_states))
        return DiscreteDP(self.rewards.ravel(), matrix, DISCOUNT, *pairs)

    def mdpsolver(self, criterion, answer):
        from mdpsolver import model

        peer = model()
        lists = {"tranMatProbs": self.probs.tolist(), "tranMatColumns": self.successors.tolist()}

        def reset():
            # A second solve would start from the first one's answer.
            peer.initialize()
            peer.mdp(discount=DISCOUNT, rewards=self.rewards.tolist(), **lists)

        solve = partial(peer.solve, criterion=criterion)
        return Run(solve, lambda _: answer(np.array(peer.getValueVector())), reset)


def random_probs(rng, shape):
    weights = rng.random(shape)
    return weights / weights.sum(-1, keepdims=True)


def random_sparse(num_states, num_actions, width):
    rng, shape = np.random.default_rng(0), (num_states, num_actions, width)
    successors = rng.integers(num_states, size=shape)
    return Tables(successors, random_probs(rng, shape), rng.random(shape[:2]))


def slippery_grid(side):
    text = "\n".join(["." * side] * (side - 1) + ["." * (side - 1) + "G"])
    model = pj.problems.grid_world(text, step_reward=-1, rewards={"G": 0})
    probs = np.array(model.transitions.probs, float)
    rewards = np.array(model.rewards, float)[:, None].repeat(4, axis=1)
    successors = np.asarray(model.transitions.next_states)
    return Tables(successors, probs / probs.sum(-1, keepdims=True), rewards)


def dense(num_states, num_actions, cancelling=False):
    rng = np.random.default_rng(0)
    probs = random_probs(rng, (num_states, num_actions, num_states))
    rewards = rng.random((num_states, num_actions))
    if cancelling:
        rewards = rng.normal(size=(num_states, 1)).repeat(num_actions, axis=1)
    return Tables(None, probs, rewards)


def discounted(build, target=2):
    tables = build()

    def quantecon():
        peer = tables.quantecon()
        return Run(lambda: peer.solve("mpi", max_iter=10_000), lambda result: result.v)

    peers = {"quantecon": quantecon}
    # mdpsolver takes Python lists, which a million states would make too large.
    if tables.successors is not None and len(tables.probs) < 10**6:
        peers["mdpsolver"] = partial(tables.mdpsolver, "discounted", lambda values: values)
    return Workload(pj.mdp.solve, (tables.ours(),), lambda plan: plan.values, peers, target)


def evaluation(build):
    tables = build()
    policy = np.random.default_rng(1).integers(tables.probs.shape[1], size=len(tables.probs))

    def quantecon():
        return Run(partial(tables.quantecon().evaluate_policy, policy), np.asarray)

    arguments = tables.ours(), jax.numpy.asarray(policy)
    return Workload(pj.mdp.evaluate, arguments, np.asarray, {"quantecon": quantecon}, 2)


def finite(build):
    tables = build()

    def quantecon():
        from quantecon.markov import backward_induction

        return Run(partial(backward_induction, tables.quantecon(), HORIZON), lambda x: x[0][0])

    peers = {"quantecon": quantecon}
    return Workload(solve_finite, (tables.ours(),), lambda plan: plan.values, peers, 2)


def average(build):
    tables = build()

    def mdptoolbox():
        from mdptoolbox.mdp import RelativeValueIteration

        # Its default tolerance, 0.01, would not give an answer that agrees.
        probs = np.ascontiguousarray(tables.probs.swapaxes(0, 1))
        peer = RelativeValueIteration(probs, tables.rewards, epsilon=1e-4)

        def reset():
            peer.V, peer.gain, peer.iter = np.zeros(peer.S), 0, 0

        return Run(peer.run, lambda _: peer.average_reward, reset)

    def centred(values):
        return values - values.mean()

    solve, ours = pj.mdp.solve_average, (tables.ours(),)
    if tables.successors is None:
        return Workload(solve, ours, lambda plan: plan.gain[0], {"mdptoolbox": mdptoolbox}, 2)
    # mdpsolver returns no gain, and a bias that is good to its own tolerance.
    peers = {"mdpsolver": partial(tables.mdpsolver, "average", centred)}
    return Workload(solve, ours, lambda plan: centred(plan.bias), peers, 2, tolerance=1e-2)


def gradient(build, solve=pj.mdp.solve, whole=False):
    """In the rewards, or in the `whole` model, beside our own solve. 0.33x is three solves."""
    model = build().ours()

    def score(plan):
        return (plan.values if hasattr(plan, "values") else plan.gain).mean()

    def slopes(model):
        found = jax.grad(lambda model: score(solve(model)), allow_int=True)(model)
        return found if whole else found.replace(transitions=None, discount=None)

    def answer(slopes):
        """Under its policy, the score is linear in the rewards."""
        return np.vdot(np.asarray(slopes.rewards, float), model.rewards)

    peers = {"probjax": lambda: Run(lambda: solve(model), score)}
    return Workload(jax.jit(slopes), (model,), answer, peers, 0.33)


def batch(num_models, num_states, num_actions):
    rng = np.random.default_rng(0)
    probs = random_probs(rng, (num_models, num_states, num_actions, num_states))
    rewards = rng.random((num_models, num_states, num_actions))

    def quantecon():
        # At these sizes policy iteration is its fastest method.
        peers = [Tables(None, *pair).quantecon() for pair in zip(probs, rewards, strict=True)]
        return Run(lambda: [peer.solve("pi").v for peer in peers], np.stack)

    ours = pj.mdp.MDP(probs, rewards, np.full(num_models, DISCOUNT))
    solve = jax.jit(jax.vmap(pj.mdp.solve))
    return Workload(solve, (ours,), lambda plan: plan.values, {"quantecon": quantecon}, 10)


NARROW = partial(random_sparse, 100_000, 4, 4)
WIDE = partial(random_sparse, 100_000, 8, 8)
GRID = partial(slippery_grid, 316)
DENSE = partial(dense, 1000, 20)

WORKLOADS = {
    "MDP, sparse random, S=100k, A=4, B=4": partial(discounted, NARROW),
    "MDP, sparse random, S=100k, A=8, B=8": partial(discounted, WIDE),
    "MDP, sparse random, S=1M, A=8, B=8": partial(discounted, partial(random_sparse, 10**6, 8, 8)),
    "MDP, sparse grid, 316 x 316": partial(discounted, GRID, target=3),
    "MDP, dense, S=1,000, A=20": partial(discounted, DENSE),
    "MDP, dense, S=1,000, A=20, rewards that cancel": partial(discounted, partial(DENSE, True)),
    "MDP, dense, S=30, A=4": partial(discounted, partial(dense, 30, 4)),
    "MDP, vmap over 1,000 with S=10, A=4": partial(batch, 1000, 10, 4),
    "MDP, vmap over 1,000 with S=20, A=4": partial(batch, 1000, 20, 4),
    "MDP, vmap over 1,000 with S=50, A=5": partial(batch, 1000, 50, 5),
    "MDP evaluation, sparse grid": partial(evaluation, GRID),
    "MDP evaluation, dense": partial(evaluation, DENSE),
    "MDP over 100 steps, sparse random, A=4, B=4": partial(finite, NARROW),
    "MDP over 100 steps, sparse grid": partial(finite, GRID),
    "MDP over 100 steps, dense": partial(finite, DENSE),
    "MDP average, sparse random, A=4, B=4": partial(average, NARROW),
    "MDP average, sparse random, A=8, B=8": partial(average, WIDE),
    "MDP average, dense": partial(average, DENSE),
    "MDP gradient in rewards, sparse random, A=4, B=4": partial(gradient, NARROW),
    "MDP gradient in rewards, sparse grid": partial(gradient, GRID),
    "MDP gradient in rewards, dense": partial(gradient, DENSE),
    "MDP gradient in all, sparse random, A=4, B=4": partial(gradient, NARROW, whole=True),
    "MDP gradient in all, dense": partial(gradient, DENSE, whole=True),
    "MDP gradient in rewards, 100 steps, sparse grid": partial(gradient, GRID, solve_finite),
    "MDP gradient in all, 100 steps, dense": partial(gradient, DENSE, solve_finite, whole=True),
    "MDP gradient in all, average, sparse random, A=4, B=4": partial(
        gradient, NARROW, pj.mdp.solve_average, whole=True
    ),
}
