"""The ways of calling a kernel on a mesh."""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from probjax import envs, gmm, rl
from tests.devices.placing import (
    AUTO,
    EXPLICIT,
    assert_as_on_one_device,
    floats,
    largest_message,
    mesh_of,
    rows_per_device,
    split,
)
from tests.models import points_near, random_gmm, random_mdp
from tests.support import assert_close

rng = np.random.default_rng(0)
MODEL = random_gmm(rng, 2, 3, separation=3)
MODEL = MODEL.replace(covs=np.diagonal(MODEL.covs, axis1=1, axis2=2))
X, WEIGHTS = floats(rng.normal(size=(400, 3))), floats(rng.random(400))


def total(model, x):
    return gmm.e_step(model, x).log_likelihood


def test_the_measure_of_messages_sees_a_gather():
    sort = jax.jit(lambda x: jax.numpy.sort(x, 0)).lower(split(X, mesh_of(AUTO))).compile()
    assert largest_message(sort) >= X.size // 4


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
@pytest.mark.parametrize("is_set", [False, True])
def test_plain_jit_and_grad(kind, is_set):
    mesh = mesh_of(kind)
    x, bad = split((X, np.where(X[301, 2] == X, np.inf, X)), mesh)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        stats, slopes = gmm.e_step(MODEL, x, weights=WEIGHTS), jax.grad(total)(MODEL, x)
        assert rows_per_device(gmm.posterior(MODEL, x)) == {100}
        assert np.isnan(jax.jit(total)(MODEL, bad))
        for call in (total, jax.grad(total)):
            with pytest.raises(ValueError, match=r"x\[301, 2\] is inf"):
                call(MODEL, bad)
        assert_as_on_one_device(lambda x: gmm.e_step(MODEL, x), (X,), mesh, message=6)
    assert_close(stats, gmm.e_step(MODEL, X, weights=WEIGHTS), 1e-6)
    assert_close(slopes, jax.grad(total)(MODEL, X), 1e-6)


@pytest.mark.parametrize(
    ("kind", "shape", "axes"),
    [
        (EXPLICIT, (2, 2), "b"),
        (EXPLICIT, (2, 2), ("b", "a")),
        (AUTO, (2, 2), "a"),
        (EXPLICIT, (1, 1), "a"),
    ],
)
def test_meshes_with_two_axes(kind, shape, axes):
    def function(x):
        return gmm.log_prob(MODEL, x), jax.grad(total)(MODEL, x)

    assert_as_on_one_device(function, (X,), mesh_of(kind, shape, ("a", "b")), message=6, axes=axes)


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_a_users_shard_map(check_vma):
    mesh, model = mesh_of(AUTO), random_gmm(rng, 2, 3, separation=3)
    x = floats(points_near(rng, model, 400)[1])

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=check_vma)
    def shared(model, x):
        return jax.lax.psum(total(model, x), "data")

    got = jax.jit(jax.value_and_grad(shared))(model, split(x, mesh))
    assert_close(got, jax.value_and_grad(total)(model, x), 1e-5)


def test_other_types_of_data_are_converted_in_place():
    mesh, counts, labels = mesh_of(EXPLICIT), (9 * X).astype(np.int32), floats(X[:, 0] > 0)
    got = gmm.e_step(MODEL, split(counts, mesh), labels=split(labels, mesh))
    assert_close(got, gmm.e_step(MODEL, counts, labels=labels), 1e-6)
    with pytest.raises(ValueError, match=r"labels must hold integer indices, but has 0\.5"):
        gmm.e_step(MODEL, X, labels=split(labels / 2, mesh))
    with pytest.raises(ValueError, match="detail that float32 would erase"):
        gmm.e_step(MODEL, split(counts + 2**30, mesh))


def test_a_sweep_over_keys():
    env = envs.from_mdp(random_mdp(rng, 6, 3), np.full(6, 1 / 6), max_steps=10)
    sweep = jax.vmap(lambda key: rl.q_learning(key, env, 200).q_values)
    keys = jax.random.split(jax.random.key(0), 8)
    tables = assert_as_on_one_device(sweep, (keys,), mesh_of(EXPLICIT), message=1, tolerance=0)
    assert rows_per_device(tables) == {2}
