import jax
import numpy as np
import pytest
from hypothesis import given, settings

from probjax import ConvergenceWarning, mdp, problems
from tests.models import patchy_mdp, random_mdp
from tests.reference import mdp as reference
from tests.support import as_numpy, assert_close, derivatives, differences, moved, seeds


def visits(model, policy, initial, normalize=True):
    chain = np.einsum("sa,sat->st", policy, reference.tables(model, normalize)[0])
    return np.linalg.solve(np.eye(len(chain)) - model.discount * chain.T, initial)[:, None] * policy


@pytest.mark.parametrize("dense", [False, True])
@settings(max_examples=40)
@given(seeds)
def test_occupancy_matches_the_reference(dense, seed):
    rng = np.random.default_rng(seed)
    model = patchy_mdp(rng, 6, 2, rng.choice([0, 0.5, 0.99]), dense)
    policy = rng.dirichlet([1, 1], 6) * np.isfinite(reference.tables(as_numpy(model))[1])
    policy, initial = policy / policy.sum(1, keepdims=True), np.eye(6)[rng.integers(6)]
    got = mdp.occupancy(model, policy, initial)
    assert (got >= 0).all()
    assert_close(got, visits(as_numpy(model), policy, initial), 2e-5)


@pytest.mark.old_jax
def test_at_discount_one_it_counts_the_steps_of_an_episode():
    world = problems.grid_world("...+\n.#.-\n....")
    counts = mdp.occupancy(world, mdp.solve(world).policy, np.eye(12)[7])
    assert counts.sum(1) @ world.rewards == pytest.approx(0.705308, abs=1e-6)
    assert counts[3].sum() + counts[6].sum() == pytest.approx(1, abs=1e-6)
    assert counts[11].sum() == 0
    with pytest.warns(ConvergenceWarning, match="state 7"):
        assert np.isnan(mdp.occupancy(world, np.full(12, 3), np.eye(12)[7])).all()


def test_first_and_second_derivatives_match_the_reference(float64):
    rng = np.random.default_rng(0)
    point = [random_mdp(rng), rng.dirichlet(np.ones(3), 6), rng.dirichlet(np.ones(6))]
    direction = jax.tree.map(lambda x: 0.05 * x * rng.normal(size=x.shape), point)
    weights = rng.normal(size=(6, 3))

    def ours(t):
        return (weights * mdp.occupancy(*moved(point, direction, t))).sum()

    def exact(t):
        return (weights * visits(*as_numpy(moved(point, direction, t)), False)).sum()

    np.testing.assert_allclose(derivatives(ours), differences(exact, 1e-3), rtol=1e-4)
