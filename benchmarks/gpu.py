"""The workloads that have targets for one H100, beside the JAX peers' own parallel paths."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj
from benchmarks import hmm, lds, rl
from benchmarks.harness import Run, Workload

# An H100's memory moves this many bytes a second, by its data sheet.
BANDWIDTH = 3.35e12


def plain_jax(function, *arguments, answer=lambda result: result):
    compiled = jax.jit(function)
    return lambda: Run(lambda: compiled(*arguments), answer)


def e_step(num_points, size, dimension):
    """The peer is the usual two products, which hold an [N, K] array."""
    keys = jax.random.split(jax.random.key(0))
    means = jax.random.normal(keys[0], (size, dimension))
    model = pj.gmm.GMM(jnp.full(size, 1 / size), means, jnp.ones(size))
    x = pj.gmm.sample(keys[1], model, num_points)[1]

    def dense(model, x):
        distances = (x**2).sum(1)[:, None] - 2 * x @ model.means.T + (model.means**2).sum(1)
        logs = (
            jnp.log(model.weights) - (distances / model.covs + dimension * jnp.log(model.covs)) / 2
        )
        shares = jax.nn.softmax(logs)
        return shares.sum(0), shares.T @ x, shares.T @ x**2

    peers = {"jax": plain_jax(dense, model, x, answer=lambda result: result[0])}
    return Workload(pj.gmm.e_step, (model, x), lambda r: r.counts, peers, None, 1e-3, goal=40e-3)


def kalman(num_steps, goal):
    fields = lds.random_fields(4, 2)
    y = jnp.asarray(lds.readings(fields, num_steps))

    def dynamax():
        from dynamax.linear_gaussian_ssm import parallel_lgssm_smoother

        params = lds.dynamax_params(fields)
        return plain_jax(parallel_lgssm_smoother, params, y, answer=lambda r: r.smoothed_means)()

    arguments = pj.lds.LDS(*fields), y
    return Workload(pj.lds.smooth, arguments, lambda r: r.means, {"dynamax": dynamax}, 2, goal=goal)


def hmm_smoother(size, num_steps):
    model, y = hmm.problem(size, num_steps, "gaussian")

    def dynamax():
        call = hmm.dynamax_run("parallel_hmm_smoother", model, y, lambda r: r.smoothed_probs)
        return Run(call, lambda probs: probs)

    # The peer's parallel pass is about 2e-4 off at this length.
    peers = {"dynamax": dynamax}
    return Workload(pj.hmm.smooth, (model, y), lambda r: r.probs, peers, 2, 1e-3, goal=1.5e-3)


def backup(num_states, num_actions, width):
    """The goal is to read the model once at half the bandwidth."""
    keys, shape = jax.random.split(jax.random.key(0), 4), (num_states, num_actions, width)
    probs = jax.random.uniform(keys[0], shape, minval=0.1)
    successors = jax.random.randint(keys[1], shape, 0, num_states)
    transitions = pj.mdp.Sparse(successors, probs / probs.sum(-1, keepdims=True))
    model = pj.mdp.MDP(transitions, jax.random.uniform(keys[2], shape[:2]), 0.99)
    values = jax.random.uniform(keys[3], shape[:1])

    def unchecked(model, values):
        ahead = model.transitions.probs * values[model.transitions.next_states]
        return model.rewards + model.discount * ahead.sum(-1)

    moved = sum(x.nbytes for x in jax.tree.leaves((model, values, model.rewards)))
    peers = {"jax": plain_jax(unchecked, model, values)}
    goal = moved / (BANDWIDTH / 2)
    return Workload(pj.mdp.backup, (model, values), np.asarray, peers, None, goal=goal)


def ppo(num_agents, num_steps):
    """PureJaxRL's sizes. The goal is 30M steps a second."""
    workload = rl.ppo(4, 128, 4, 4, 64, num_steps, num_agents)
    return workload._replace(goal=num_agents * num_steps / 30e6)


WORKLOADS = {
    "GPU mixture E-step, spherical, D=128, K=1,024, 1M points": partial(e_step, 10**6, 1024, 128),
    "GPU Kalman smoother, n=4, m=2, 10,000 steps": partial(kalman, 10_000, 2e-3),
    "GPU Kalman smoother, n=4, m=2, 1M steps": partial(kalman, 10**6, 20e-3),
    "GPU HMM smoother, K=4, gaussian, 100,000 steps": partial(hmm_smoother, 4, 100_000),
    "GPU Bellman backup, sparse, S=10M, A=4, B=4": partial(backup, 10**7, 4, 4),
    "GPU PPO, CartPole, 2,048 agents of 16k steps": partial(ppo, 2048, 2**14),
}
