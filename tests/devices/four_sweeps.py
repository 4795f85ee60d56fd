"""Under `vmap`, each device runs its own members."""

import jax
import numpy as np

from probjax import envs, gmm, hmm, lds, mdp, rl
from tests.devices.placing import AUTO, EXPLICIT, assert_as_on_one_device, floats, mesh_of
from tests.models import hmm_sequence, random_hmm, random_mdp
from tests.support import with_gaps

rng, KEY = np.random.default_rng(0), jax.random.key(0)
RATES = floats(np.linspace(0.5, 0.9, 8))


def test_schedules_that_close_over_a_hyper_parameter():
    env = envs.from_mdp(random_mdp(rng, 6, 3), np.full(6, 1 / 6), max_steps=10)
    sweep = jax.vmap(
        lambda rate: rl.sarsa(KEY, env, 200, epsilon=lambda t: rate / (1 + t)).q_values
    )
    assert_as_on_one_device(sweep, (RATES,), mesh_of(AUTO), message=1, tolerance=0)


def test_keys_within_hyper_parameters():
    env = envs.from_mdp(random_mdp(rng, 6, 3), np.full(6, 1 / 6), max_steps=10)

    def seeds(rate):
        run = jax.vmap(lambda key: rl.q_learning(key, env, 200, epsilon=rate).q_values)
        return run(jax.random.split(KEY, 4))

    assert_as_on_one_device(jax.vmap(seeds), (RATES,), mesh_of(EXPLICIT), message=1, tolerance=0)


def test_discounts():
    model = random_mdp(rng, 8, 3, width=2)
    sweep = jax.vmap(lambda discount: mdp.solve(model.replace(discount=discount)).values)
    assert_as_on_one_device(sweep, (RATES,), mesh_of(AUTO), message=1)


def test_data_sets_on_automatic_axes_are_not_split_again():
    model, sets = gmm.GMM([0.5, 0.5], [-1, 1], [1, 2]), floats(rng.normal(size=(8, 400)))
    sweep = jax.vmap(lambda x: gmm.e_step(model, x))
    assert_as_on_one_device(sweep, (sets,), mesh_of(AUTO), message=1)


def test_sequences_of_a_hidden_markov_model():
    model = random_hmm(rng, 2, "gaussian")
    batch = floats([hmm_sequence(rng, model, 40, 0.1) for _ in range(8)])
    sweep = jax.vmap(lambda z: (hmm.smooth(model, z), hmm.viterbi(model, z)))
    mesh = mesh_of(EXPLICIT, (2, 2), ("other", "data"))
    assert_as_on_one_device(sweep, (batch,), mesh, message=1)


def test_each_series_gradient():
    model, batch = (
        lds.LDS(0, 4, 0.8, 1, 1, 1),
        floats(with_gaps(rng, rng.normal(size=(8, 40)), 0.1)),
    )
    sweep = jax.vmap(lambda y: jax.grad(lds.log_likelihood)(model, y))
    assert_as_on_one_device(sweep, (batch,), mesh_of(EXPLICIT), message=1)
