"""Rust's (1987) estimate of the cost of replacing bus engines, from the choices observed."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import probjax as pj
from tests.reference import mdp as reference
from tests.support import as_numpy, assert_close, shared_file

STATES = np.arange(90)
STEPS = np.array([1682, 2555, 55]) / 4292
PUBLISHED = np.array([10.075, 2.293])


def engine(costs):
    origins = np.stack([STATES, 0 * STATES], 1)
    successors = np.minimum(origins[..., None] + np.arange(3), 89)
    rewards = jnp.stack([-0.001 * costs[1] * STATES, jnp.full(90, -costs[0])], 1)
    return pj.mdp.MDP(pj.mdp.Sparse(successors, np.tile(STEPS, (90, 2, 1))), rewards, 0.9999)


def exact_q_values(costs):
    model = as_numpy(engine(PUBLISHED))
    vars(model)["rewards"] = np.stack([-0.001 * costs[1] * STATES, np.full(90, -costs[0])], 1)
    return reference.backup(model, reference.solve(model, temperature=1))


@pytest.mark.parametrize("through", ["log_probs", "q_values"])
def test_the_published_estimate_is_found_in_float32(through):
    rows = pd.read_csv(shared_file("data/rust_bus_group4.csv")).query("period > 0")
    counts = np.zeros((90, 2))
    np.add.at(counts, (rows.state, rows.decision), 1)

    def log_likelihood(costs):
        plan = pj.mdp.solve(engine(costs), temperature=1)
        return (counts * jax.nn.log_softmax(getattr(plan, through))).sum()

    fit = pj.maximize(log_likelihood, jnp.array([2.0, 10.0]))
    assert fit.converged
    np.testing.assert_allclose(fit.params, PUBLISHED, rtol=1e-3)
    assert fit.log_likelihood == pytest.approx(-163.584, abs=2e-3)


def test_the_gradient_and_hessian_match_differences_in_float32():
    counts = np.random.default_rng(0).poisson([50, 0.4], (90, 2))

    def ours(costs):
        plan = pj.mdp.solve(engine(costs), temperature=1)
        return jnp.stack([plan.values[0], (counts * plan.log_probs).sum()])

    def exact(costs):
        q_values = exact_q_values(costs)
        values = np.logaddexp.reduce(q_values, 1)
        return np.array([values[0], (counts * (q_values - values[:, None])).sum()])

    def slopes(function):
        steps = 0.005 * np.eye(2)
        return lambda x: np.stack([function(x + d) - function(x - d) for d in steps], -1) / 0.01

    jacobian = jax.jacrev(ours)
    first, second = jax.jit(lambda x: (jacobian(x), jax.jacfwd(jacobian)(x)))(PUBLISHED)
    assert_close(list(first), list(slopes(exact)(PUBLISHED)), 1e-4)
    assert_close(list(second), list(slopes(slopes(exact))(PUBLISHED)), 1e-3)
