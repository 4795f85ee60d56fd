import itertools

import jax
import numpy as np
import pytest

from probjax.envs import DeepSea, State
from tests.envs.episodes import KEY, assert_frequencies, assert_moments, episodes, keys


def rights(env):
    """In each cell, the action that costs or pays."""

    def paid(cell):
        return env.step(KEY, State(cell, 0), 1)[2] != 0

    return jax.vmap(paid)(np.arange(env.num_observations - 1)).astype(int)


@pytest.mark.parametrize("size", [1, 5])
def test_every_path_earns_what_bsuites_rules_say(size):
    env, actions = DeepSea(KEY, size), np.array([*itertools.product([0, 1], repeat=size)])
    run, right = episodes(env, actions), np.asarray(rights(env))
    column = np.zeros(len(actions), int)
    for row, action in enumerate(actions.T):
        np.testing.assert_array_equal(run.observations[:, row], row * size + column)
        goes = action == right[row * size + column]
        paid = goes * ((column == size - 1) - 0.01 / size)
        np.testing.assert_allclose(run.rewards[:, row], paid, rtol=1e-6)
        column = np.clip(column + 2 * goes - 1, 0, size - 1)
    assert (run.observations[:, -1] == size**2).all()
    assert (run.terminated == (np.arange(size) == size - 1)).all()
    assert not run.truncated.any()
    returns = run.rewards.sum(1)
    assert returns[returns > 0].tolist() == [pytest.approx(0.99)]


def test_each_cell_draws_its_own_right():
    right = np.asarray(jax.jit(jax.vmap(lambda key: rights(DeepSea(key, 3))))(keys(20_000)))
    assert_frequencies(right @ 2 ** np.arange(9), np.ones(512))


def test_the_noisy_version_slips_and_blurs_the_corners():
    env, right = DeepSea(KEY, 4, noisy=True), np.asarray(rights(DeepSea(KEY, 4)))
    actions = np.random.default_rng(0).integers(2, size=(20_000, 4))
    run = episodes(env, actions)
    cells = run.observations[:, :-1]
    goes, columns = actions == right[cells], cells % 4
    assert_frequencies(np.diff(columns)[goes[:, :-1]], [0.25, 0.75])
    assert (columns[:, 1:] == np.maximum(columns[:, :-1] - 1, 0))[~goes[:, :-1]].all()
    noise = run.rewards - goes * ((columns == 3) - 0.0025)
    assert np.abs(noise[~np.isin(cells, [12, 15])]).max() < 1e-7
    for corner in (12, 15):
        assert_moments(noise[cells == corner][:, None], 0, np.eye(1))
    assert (run.terminated == [False, False, False, True]).all()


def test_the_time_limit_can_be_replaced_and_the_size_is_checked():
    assert DeepSea(KEY, 5).replace(max_steps=1).step(KEY, State(0, 0), 0)[4]
    with pytest.raises(ValueError, match="size must be an integer of at least 1"):
        DeepSea(KEY, 0)
