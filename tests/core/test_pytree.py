import copy
import dataclasses
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import probjax as pj
from probjax._core.pytree import STATIC, Model
from tests.models import random_gmm, random_mdp


def test_models_are_frozen_and_replace_converts():
    model = pj.gmm.GMM([1], [0], [1])
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.means = 1
    chex.assert_trees_all_equal(model.replace(means=[3]).means, jnp.array([3.0]))
    assert model.means[0] == 0


def test_a_model_does_not_share_memory_with_its_input():
    means = np.zeros((1, 4096), np.float32)
    model = pj.gmm.GMM([1], means, [1])
    means += 1
    assert not model.means.any()


def test_models_print_briefly_and_can_be_copied():
    model = random_mdp(np.random.default_rng(0), 100, 4)
    assert (
        repr(model)
        == "MDP(transitions=float32[100, 4, 100], rewards=float32[100, 4], discount=0.9)"
    )
    chex.assert_trees_all_equal(model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))


def test_a_model_can_name_the_axes_of_vmap():
    model = pj.mdp.MDP([[[1]]], [1], [0.5, 0.75])
    values = jax.vmap(pj.mdp.backup, (pj.mdp.MDP(None, None, 0), None))(model, jnp.array([4.0]))
    np.testing.assert_allclose(values.ravel(), [3, 4])


def test_optax_trains_a_model():
    model, optimizer = random_gmm(np.random.default_rng(0)), optax.sgd(0.01)

    def loss(model):
        return -pj.gmm.log_prob(model, np.zeros((1, 3))).sum()

    gradient = jax.grad(loss)(model).replace(weights=np.zeros(3))
    updates, _ = optimizer.update(gradient, optimizer.init(model))
    assert loss(optax.apply_updates(model, updates)) < loss(model)


def test_a_static_field_is_compiled_in_and_not_converted():
    class Repeated(Model):
        times: int = dataclasses.field(metadata=STATIC)
        value: float

    traced = []

    @jax.jit
    def spread(tree):
        traced.append(tree.times)
        return jnp.full(tree.times, tree.value)

    tree = Repeated(2, 5)
    assert [path[0].name for path, _ in jax.tree.leaves_with_path(tree)] == ["value"]
    trees = tree, tree.replace(value=1), tree.replace(times=3)
    assert [spread(each).tolist() for each in trees] == [[5, 5], [1, 1], [5, 5, 5]]
    assert traced == [2, 3]
    slope = jax.grad(lambda tree: spread(tree).sum())(tree)
    assert (type(slope.times), slope.times, slope.value) == (int, 2, 2)
