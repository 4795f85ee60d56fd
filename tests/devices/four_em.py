"""EM on shards of points and sequences exchanges only statistics."""

import jax
import numpy as np
import pytest

from probjax import decision, gmm, hmm, lds
from tests.devices.placing import AUTO, EXPLICIT, assert_as_on_one_device, floats, mesh_of, split
from tests.models import hmm_sequence, points_near, random_gmm, random_hmm
from tests.support import with_gaps

rng, KEY = np.random.default_rng(0), jax.random.key(0)
MIXTURE = random_gmm(rng, 2, 3, separation=3)
X = floats(with_gaps(rng, points_near(rng, MIXTURE, 2000)[1].astype(float), 0.05))
STEPS = {"tol": 0, "max_iters": 3}
# The first device has only padding, and the second only weights of 0.
LENGTHS = np.int32([0] * 4 + [*rng.integers(1, 41, 12)])
WEIGHTS = floats(np.where(np.arange(16) // 4 == 1, 0, 1 + rng.random(16)))


def test_a_mixture_from_nothing():
    def fit(x, weights):
        return gmm.fit(KEY, x, 2, weights=weights, restarts=2, **STEPS)

    weights = floats(rng.random(len(X)) * (np.arange(len(X)) >= 500))
    assert_as_on_one_device(fit, (X, weights), mesh_of(EXPLICIT), message=18)


def test_the_derivative_of_a_fixed_point():
    def slopes(x):
        return jax.grad(lambda x: gmm.em(MIXTURE, x, covariance="diag").model.means.sum())(x)

    assert_as_on_one_device(slopes, (X,), mesh_of(AUTO), message=18, tolerance=1e-5)


def test_memory_falls_with_the_number_of_devices():
    def memory(size):
        x = split(np.zeros((2**20, 3), np.float32), mesh_of(EXPLICIT, (size,)))
        run = jax.jit(lambda x: gmm.em(MIXTURE, x, covariance="diag")).lower(x).compile()
        use = run.memory_analysis()
        return use.argument_size_in_bytes + use.temp_size_in_bytes

    assert memory(4) < 0.4 * memory(1)


def test_a_hidden_markov_model():
    model = random_hmm(rng, 2, "gaussian")
    batch = floats([hmm_sequence(rng, model, 40, 0.1) for _ in LENGTHS])

    def em(batch, lengths, weights):
        return hmm.em(model, batch, lengths=lengths, weights=weights, **STEPS)

    assert_as_on_one_device(em, (batch, LENGTHS, WEIGHTS), mesh_of(EXPLICIT), message=18)


def test_a_linear_system():
    def em(batch, weights):
        return lds.em(lds.LDS(0, 4, 0.8, 1, 1, 1), batch, weights=weights, **STEPS)

    batch = floats(rng.normal(size=(16, 40, 1)).cumsum(1))
    assert_as_on_one_device(em, (batch, WEIGHTS), mesh_of(AUTO), message=4)


def test_a_world():
    # The zeros that fill an idle device's windows are a symbol that this world rules out.
    world = decision.World(
        [0.5, 0.5], rng.dirichlet([2, 2], (2, 2)), [[0, 0.3, 0.7], [0, 0.6, 0.4]]
    )
    seen, actions = rng.integers(1, 3, (16, 40), np.int32), rng.integers(0, 2, (16, 40), np.int32)

    def e_step(seen, actions, lengths):
        return decision.e_step(world, seen, actions, lengths=lengths)

    assert_as_on_one_device(e_step, (seen, actions, LENGTHS), mesh_of(EXPLICIT), message=8)
    seen[13, 0] = 0
    with pytest.raises(ValueError, match="observation 0 of episode 13"):
        e_step(*split((seen, actions, LENGTHS), mesh_of(EXPLICIT)))
