import jax
import numpy as np
import pytest

from probjax.envs import State, from_mdp
from probjax.mdp import MDP, Sparse
from tests.envs.episodes import KEY, assert_frequencies, episodes, keys
from tests.models import random_mdp

GATE = MDP([[[0, 1], [0, 0]], [[1, 0], [0, 1]]], [[1, -np.inf], [2, 3]], 0.9)


@pytest.mark.parametrize(
    ("is_sparse", "reward_axes"), [(False, 1), (False, 3), (True, 2), (True, 3)]
)
def test_draws_and_rewards_follow_the_model(is_sparse, reward_axes):
    rng = np.random.default_rng(reward_axes)
    shape = 5, 2, 3 if is_sparse else 5
    probs = rng.dirichlet(np.ones(shape[2]), shape[:2])
    probs *= probs > 0.15
    probs /= probs.sum(2, keepdims=True)
    successors = np.tile(np.arange(5), (5, 2, 1))
    successors = rng.permuted(successors, axis=2)[..., :3] if is_sparse else successors
    rewards, initial = np.float32(rng.normal(size=shape[:reward_axes])), [0, 0.2, 0.3, 0.5, 0]
    model = MDP(Sparse(successors, probs) if is_sparse else probs, rewards, 0.9)
    actions = rng.integers(2, size=(4000, 10))
    env = from_mdp(model, initial)
    run = episodes(env, actions)

    assert (env.num_observations, env.num_actions, env.discount) == (5, 2, model.discount)
    assert_frequencies(run.observations[:, 0], initial)
    paid = np.broadcast_to(rewards.reshape(rewards.shape + (1,) * (3 - reward_axes)), shape)
    for row in np.ndindex(5, 2):
        here = (run.observations[:, :-1] == row[0]) & (actions == row[1])
        matches = run.observations[:, 1:][here][:, None] == successors[row]
        assert matches.any(1).all()
        assert_frequencies(matches.argmax(1), probs[row])
        np.testing.assert_array_equal(run.rewards[here], paid[row][matches.argmax(1)])


def test_only_an_absorbing_state_without_reward_is_an_ending():
    # State 0 leads to each of the others: one that ends, one that pays, one that can be left, and
    # one whose exit is forbidden.
    successors = [[1, 2, 3, 4], [1, 1, 1, 1], [2, 2, 2, 2], [3, 3, 3, 0], [4, 4, 4, 0]]
    rewards = np.zeros((5, 4))
    rewards[2, 3], rewards[4, 3] = -1e-20, -np.inf
    model = MDP(Sparse(np.array(successors)[..., None], np.ones((5, 4, 1))), rewards, 1)
    run = episodes(from_mdp(model, np.eye(5)[0], max_steps=2), [[a, 0] for a in range(4)])
    assert run.terminated[:, 0].tolist() == [True, False, False, True]
    assert run.truncated.tolist() == [[False, True]] * 4
    assert run.observations[0].tolist() == [0, 1, 1]


def test_bad_input_is_refused():
    env = from_mdp(GATE, [1, 0])
    assert env.allowed.tolist() == [[True, False], [True, True]]
    assert env.step(KEY, State(1, 0), 1)[2] == 3
    with pytest.raises(ValueError, match="action must be allowed"):
        env.step(KEY, State(0, 0), 1)
    with pytest.raises(ValueError, match=r"state\.value must hold indices from 0 to 1"):
        env.step(KEY, State(2, 0), 0)
    with pytest.raises(ValueError, match=r"state\.value must hold"):
        env.step(KEY, State(0.5, 0), 0)
    with pytest.raises(ValueError, match="initial must be probabilities"):
        from_mdp(GATE, [1, 1])
    with pytest.raises(ValueError, match=r"initial has shape \(3,\)"):
        from_mdp(GATE, [1, 0, 0])
    with pytest.raises(ValueError, match="key must be one PRNG key"):
        env.reset(0)


def test_bad_traced_input_spoils_its_own_member():
    def outcome(initial, action):
        env = from_mdp(GATE, initial)
        observation, _, reward, *_ = env.step(KEY, env.reset(KEY)[1], action)
        return observation, reward

    initial = np.array([[1, 0], [1, 0], [1, 0], [1, 1.0]])
    observations, rewards = jax.jit(jax.vmap(outcome))(initial, np.array([0, 1, 2, 0]))
    assert observations.tolist() == [1, -1, -1, -1]
    np.testing.assert_array_equal(rewards, [1, np.nan, np.nan, np.nan])


def test_models_can_be_vmapped():
    models = [random_mdp(np.random.default_rng(seed), 4, 2) for seed in range(3)]
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    envs = jax.vmap(from_mdp, (0, None))(stack, np.eye(4)[2])
    rewards = jax.vmap(lambda env, key: env.step(key, env.reset(key)[1], 1)[2])(envs, keys(3))
    np.testing.assert_array_equal(rewards, stack.rewards[:, 2, 1])
    with pytest.raises(ValueError, match=r"env\.terminal has shape \(3, 4\)"):
        envs.reset(KEY)
