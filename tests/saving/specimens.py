"""A small instance of every class that a file can name.

`python -m tests.saving.specimens` writes the fixture of the current format version. That of a
released version is never written again.
"""

import warnings
from collections import OrderedDict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj
from probjax import bayes, decision, envs, gmm, hmm, lds, lqg, mdp, particle, pomdp, problems, rl
from probjax._saving import names
from probjax._saving.format import VERSION
from probjax.envs._gymnax import Gymnax

SMALL_RUN = {"num_envs": 2, "rollout_length": 2, "num_points": 1}


def fixture_path(version):
    return Path(__file__).with_name(f"version{version}.npz")


def leaves():
    """Every kind of leaf and container."""
    return {
        "python": [None, True, 2**70, -0.0, 0.1, float("nan"), -float("inf"), 1j, "é\n"],
        "numpy": (np.arange(3), np.array([0.1]), np.float32(2), np.array(["a", "bc"])),
        "jax": [jnp.array([1.5, jnp.nan], "float32"), jnp.array([1, 3], jnp.bfloat16)],
        "weak": [jnp.asarray(2.0), jnp.full(2, 3)],
        "keys": [jax.random.key(1), jax.random.key(2, impl="rbg"), jax.random.PRNGKey(3)],
        "containers": OrderedDict({(1, "a"): range(1, 9, 2), 0: [(), {}]}),
        "zero tangent": np.zeros(2, jax.dtypes.float0),
    }


def beliefs(key):
    x, system = np.array([0.0, 1, 3, 4]), lds.LDS(0, 1, 0.5, 1, 1, 1, control=1)
    mixture = gmm.GMM([0.5, 0.5], [[0], [4]], [1, 1])
    chain = hmm.HMM([0.5, 0.5], [[0.75, 0.25], [0.5, 0.5]], hmm.Poisson([1, 3]))
    filtered, controller = lds.filter(system, x, x), lqg.solve(system, 1, 1)
    walk = particle.World(
        jax.random.normal,
        lambda key, state, action: state + action + jax.random.normal(key),
        lambda y, state: -((y - state) ** 2),
    )
    seen, few = (key, walk, x[:2], x[:2]), {"num_particles": 20}
    return {
        "gmm": [gmm.em(mixture, x, max_iters=2, tol=0), gmm.e_step(mixture, x)],
        "hmm": [chain, hmm.filter(chain, x), hmm.e_step(chain, x)],
        "emissions": [
            hmm.Gaussian([[0]], [1]),
            hmm.Categorical([[1]]),
            hmm.Mixture([mixture]),
        ],
        "lds": [system, filtered, lds.smooth(system, x, x), lds.e_step(system, x, x)],
        "ahead": [lds.forecast(system, filtered.last, 1), lds.steady_state(system)],
        "lqg": [controller, lqg.simulate(key, system, controller, 2)],
        "radar": problems.range_bearing_radar(station=(3, 0)),
        "maximum": pj.maximize(lambda p: -((p["a"] - 1) ** 2), {"a": 0.0}),
        "particle": [
            particle.World(jnp.sin, jnp.sin, jnp.sin),
            particle.filter(*seen, **few),
            particle.smooth(*seen, **few),
            particle.next_state_posterior(*seen, **few),
            particle.expected_utility(key, walk, jnp.sin, x[:1], candidates=jnp.arange(2.0), **few),
        ],
    }


def two_states():
    return mdp.MDP(mdp.Sparse([[[0], [1]], [[1], [0]]], np.ones((2, 2, 1))), [0, 1], 0.5)


def decisions(key):
    model, tiger = two_states(), problems.tiger()
    world = decision.World([1], [[[1]]], [[1]])
    return {
        "mdp": [model, mdp.solve(model), mdp.solve_finite(model, 2), mdp.solve_average(model)],
        "values": [mdp.evaluate_finite(model, [1, 0], 2), mdp.evaluate_average(model, [1, 0])],
        "decision": [
            world,
            decision.e_step(world, [0], [0]),
            decision.estimate_utility(key, world, lambda s: 1.0 * s[-1], [0], num_samples=2),
        ],
        "pomdp": [tiger, pomdp.qmdp(tiger), pomdp.solve_finite(tiger, 1)],
        "header": pomdp.Header(("dry",), range(2), None, np.ones(1), 0.9, "cost"),
    }


def learning(key):
    table, policy = envs.from_mdp(two_states(), [1, 0], max_steps=3), np.full((2, 2), 0.5)
    believed = envs.from_pomdp(problems.tiger(), observe="belief")
    linear = {"network": rl.MLP(()), **SMALL_RUN}
    return {
        "envs": [
            envs.CartPole(),
            envs.Pendulum(),
            envs.DeepSea(key, 2, noisy=True),
            envs.from_lds(lds.LDS(0, 1, 0.5, 1, 1, 1, control=1), 1, 1),
            envs.from_pomdp(problems.tiger()),
            believed,
            believed.reset(key),
            Gymnax(None, None, True, 2, None),
        ],
        "table": table,
        "q_learning": rl.q_learning(key, table, 4, num_points=1),
        "td": rl.td(key, table, policy, 4, trace_decay=0.5, num_points=1),
        "gradient": rl.reinforce_gradient(key, table, policy, 2),
        "dqn": rl.dqn(key, table, 4, buffer_size=4, **linear),
        "actor_critic": rl.actor_critic(
            key, envs.Pendulum(), 4, value_network=rl.MLP(()), **linear
        ),
        "bayes": [
            bayes.prior(2, 1),
            bayes.prior(2, 1, max_successors=1),
            bayes.psrl(key, table, 4),
        ],
    }


if __name__ == "__main__":
    key = jax.random.key(0)
    with warnings.catch_warnings(action="ignore"):
        value = {"leaves": leaves(), **beliefs(key), **decisions(key), **learning(key)}
    value |= {"functions": names.FUNCTIONS, "optax": sorted(names.OPTAX_STATES)}
    pj.save(fixture_path(VERSION), value)
