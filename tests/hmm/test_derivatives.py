"""Derivatives of posteriors on chains long enough for the tame pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probjax import hmm
from probjax._numerics.chain import tame, wide
from probjax._numerics.chain.inference import run_smoother
from probjax.decision import World
from probjax.decision._history import as_chain as chain_of_world
from probjax.hmm._model import as_chain
from tests.models import hmm_sequence, random_hmm
from tests.reference.hmm import forward_backward
from tests.support import as_numpy, assert_close, derivatives, differences, moved

SLOPES = frozenset(
    {"probs", "terms", "tally", "initial_slope", "transition_slope", "factor_slopes"}
)


@pytest.mark.old_jax
def test_two_derivatives_match_differences_of_numpy(float64):
    rng = np.random.default_rng(0)
    model = as_numpy(random_hmm(rng, 3, "categorical"))
    y, weights = hmm_sequence(rng, model, 150, 0.1), rng.normal(size=(2, 150, 3))
    direction = jax.tree.map(np.subtract, as_numpy(random_hmm(rng, 3, "categorical")), model)
    assert tame.is_tame(as_chain(jax.device_put(model), y, "auto"))

    def ours(t):
        at = moved(model, direction, t)
        return (jnp.stack([hmm.filter(at, y).probs, hmm.smooth(at, y).probs]) * weights).sum()

    def theirs(t):
        return (np.stack(forward_backward(moved(model, direction, t), y)[:2]) * weights).sum()

    np.testing.assert_allclose(derivatives(ours), differences(theirs), rtol=1e-4)


def test_actions_cuts_weights_and_zeros_give_the_same_derivatives_as_the_wide_pass():
    rng = np.random.default_rng(1)
    moves = rng.dirichlet(np.ones(9), (9, 3)) * (rng.random((9, 3, 9)) > 0.2)
    sensors = rng.dirichlet(np.ones(4), 9)
    world = World(np.r_[0, np.full(8, 1 / 8)], moves / moves.sum(-1, keepdims=True), sensors)
    history, steps = (rng.integers(-1, 4, 300), rng.integers(3, size=300)), np.arange(300)
    weights = jnp.select([steps < 100, steps < 280], [1.0, 2.5], 0.0)
    cuts = jnp.asarray(np.isin(steps, [0, 99, 279]) | (steps > 279))

    def chain(world):
        return chain_of_world(world, *map(jnp.int32, history))._replace(weights=weights, cuts=cuts)

    def slopes(run):
        def score(world):
            leaves = jax.tree.leaves(run(chain(world), SLOPES))
            return sum((x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in leaves)

        return jax.jit(jax.value_and_grad(score))(world)

    assert jax.jit(lambda world: tame.is_tame(chain(world)))(world)
    assert_close(slopes(run_smoother), slopes(lambda *given: wide.smooth_wide(*given)[0]), 1e-4)


def test_a_state_that_falls_far_behind_keeps_its_derivative_beside_a_tame_member():
    y = np.r_[np.zeros(100), np.full(100, 2.0)] + 0.001

    def last_share(leak, mean):
        moves = (1 - leak) * jnp.eye(2) + leak / 2
        model = hmm.HMM([0.5, 0.5], moves, hmm.Gaussian(jnp.stack([0 * mean, mean]), [1, 1]))
        return hmm.filter(model, y).probs[-1, 1]

    def exact(leak, mean):
        model = hmm.HMM([0.5, 0.5], np.eye(2), hmm.Gaussian([[0], [0]], np.ones((2, 1, 1))))
        model = as_numpy(model)
        vars(model)["transition"] = (1 - leak) * np.eye(2) + leak / 2
        model.emission.means[1] = mean
        return forward_backward(model, y[:, None])[0][-1, 1]

    leaks = np.array([0, 0.3])
    got = jax.jit(jax.vmap(jax.grad(last_share, 1), (0, None)))(leaks, 2.0)
    want = [differences(lambda t, leak=leak: exact(leak, 2 + t), 1e-6)[0] for leak in leaks]
    np.testing.assert_allclose(got, want, rtol=5e-3)


def test_an_outlier_leaves_no_rounding_in_derivatives():
    def share(spread, outlier, length):
        y = jnp.sin(jnp.arange(64.0)).at[30].set(outlier).at[63].set(jnp.nan)[:length]
        emission = hmm.Gaussian([0, 1], jnp.full(2, jnp.exp(spread)))
        model = hmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emission)
        return hmm.smooth(model, y).probs[25:35, 1].sum()

    # The same observations, in a chain that is too short for the tame pass.
    want = derivatives(lambda t: share(t, 100.0, 63))
    np.testing.assert_allclose(derivatives(lambda t: share(t, 9999.0, 64)), want, rtol=1e-3)
