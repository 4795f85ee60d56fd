"""Memory, as the compiler plans it. Nothing here is run."""

import re

import jax
import jax.numpy as jnp
import pytest

from probjax import mdp


def abstract_model(num_states, num_actions, width):
    shape = num_states, num_actions, width

    def build():
        return mdp.MDP(
            mdp.Sparse(jnp.zeros(shape, int), jnp.ones(shape)), jnp.ones(shape[:2]), 0.99
        )

    return jax.eval_shape(build)


def test_a_million_states_take_at_most_three_times_the_models_memory():
    sizes = jax.jit(mdp.solve).lower(abstract_model(10**6, 8, 8)).compile().memory_analysis()
    assert sizes.argument_size_in_bytes >= 544e6
    assert sizes.output_size_in_bytes + sizes.temp_size_in_bytes <= 2 * 544e6


POLICY, INITIAL = jnp.full((5003, 3), 1 / 3), jnp.full(5003, 1 / 5003)
RESULTS = {
    "hard": lambda m: mdp.solve(m).values,
    "soft game": lambda m: mdp.solve(m, outcome="worst", temperature=1).values,
    "evaluation": lambda m: mdp.evaluate(m, POLICY),
    "occupancy": lambda m: mdp.occupancy(m, POLICY, INITIAL),
    "finite": lambda m: mdp.solve_finite(m, 10).values,
    "average": lambda m: mdp.solve_average(m).bias,
}


@pytest.mark.parametrize("name", RESULTS)
def test_second_derivatives_of_a_sparse_model_need_no_matrix(name):
    def curvature(model):
        def score(probs):
            return RESULTS[name](
                model.replace(transitions=model.transitions.replace(probs=probs))
            ).sum()

        return jax.jvp(jax.grad(score), *[(model.transitions.probs,)] * 2)

    text = str(jax.make_jaxpr(curvature)(abstract_model(5003, 3, 2)))
    assert "5003,3,2" in text
    assert not re.search(r"5003,(\d+,)?5003", text)
