"""Run by two processes at once, each of which holds half of the data on two devices."""

import os

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from probjax import gmm, hmm, mdp
from tests.devices.placing import EXPLICIT, floats, mesh_of
from tests.models import hmm_sequence, points_near, random_gmm, random_hmm, random_mdp
from tests.support import assert_close

STEPS = {"tol": 0, "max_iters": 3}


@pytest.fixture(scope="module")
def share():
    """A function that makes one array out of each process's half of it."""
    address, rank = f"127.0.0.1:{os.environ['PORT']}", int(os.environ["RANK"])
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    rows = NamedSharding(mesh_of(EXPLICIT), PartitionSpec("data"))
    yield lambda x: jax.make_array_from_process_local_data(rows, np.split(np.asarray(x), 2)[rank])
    jax.distributed.shutdown()


def test_a_mixture(share):
    rng = np.random.default_rng(0)
    model = random_gmm(rng, 2, 3, separation=3)
    x = floats(points_near(rng, model, 400)[1])
    assert not share(x).is_fully_addressable
    assert_close(gmm.em(model, share(x), **STEPS), gmm.em(model, x, **STEPS), 2e-6)

    with pytest.raises(ValueError, match="detail that float32 would erase"):
        gmm.em(model, share(x.astype(np.int32) + 2**30), **STEPS)
    with pytest.raises(ValueError, match=r"labels must hold integer indices, but has 0\.5"):
        gmm.em(model, share(x), labels=share(floats(np.arange(400) == 399) / 2), **STEPS)
    x[301, 2] = np.inf
    with pytest.raises(ValueError, match=r"x\[301, 2\] is inf"):
        gmm.em(model, share(x), **STEPS)


def test_symbols_are_counted_across_processes(share):
    symbols, lengths = np.random.default_rng(0).integers(0, 2, (8, 20)), np.int32([20] * 7 + [9])
    symbols[7, 3], symbols[7, 15] = 2, 7

    def fit(symbols, lengths):
        options = {"emission": "categorical", "restarts": 1, "lengths": lengths, **STEPS}
        return hmm.fit(jax.random.key(0), symbols, 1, **options)

    got = fit(share(symbols), share(lengths))
    assert got.model.emission.probs.shape == (1, 3)
    assert_close(got, fit(symbols, lengths), 2e-6)


def test_sequences(share):
    rng = np.random.default_rng(0)
    model, lengths = random_hmm(rng, 2), np.int32([20, 3, 20, 0, 11, 20, 20, 9])
    y = floats(np.stack([hmm_sequence(rng, model, 20, 0.1) for _ in lengths]))
    got = hmm.em(model, share(y), lengths=share(lengths), **STEPS)
    assert_close(got, hmm.em(model, y, lengths=lengths, **STEPS), 2e-6)


def test_states(share):
    model = random_mdp(np.random.default_rng(0), 2048, 3, width=4)
    parts = jax.tree.map(share, (model.transitions, model.rewards))
    assert_close(mdp.solve(mdp.MDP(*parts, model.discount)).values, mdp.solve(model).values, 2e-6)
