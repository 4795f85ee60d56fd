"""An MDP split over its states exchanges only vectors of values."""

import jax
import numpy as np
import pytest

from probjax import mdp
from tests.devices.placing import AUTO, EXPLICIT, assert_as_on_one_device, mesh_of
from tests.models import random_mdp

SIZE = 2048
MODEL = random_mdp(np.random.default_rng(0), SIZE, 3, width=4, reward_axes=3)
ARRAYS = jax.tree.map(np.asarray, (MODEL.transitions, MODEL.rewards))


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
def test_values_and_their_derivatives(kind):
    def solve(transitions, rewards):
        def first(probs):
            plan = mdp.solve(mdp.MDP(transitions.replace(probs=probs), rewards, 0.95))
            return plan.values[0], (plan.q_values, plan.converged)

        return jax.grad(first, has_aux=True)(transitions.probs)

    assert assert_as_on_one_device(solve, ARRAYS, mesh_of(kind), message=SIZE)[1][1]


def test_a_policy_and_a_finite_horizon():
    def values(*arrays):
        model = mdp.MDP(*arrays, 0.9)
        return mdp.evaluate(model, np.arange(SIZE) % 3), mdp.solve_finite(model, 4)

    assert_as_on_one_device(values, ARRAYS, mesh_of(EXPLICIT), message=SIZE)
