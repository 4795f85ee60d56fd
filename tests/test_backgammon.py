import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("pgx")


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[1] / "examples" / "backgammon.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


def test_afterstates_are_the_boards_that_pgx_reaches(example):
    def step(state, keys):
        action = jax.random.categorical(keys[0], jnp.where(state.legal_action_mask, 0, -jnp.inf))
        after = example.env.step(state, action, keys[1])
        return after, (state, action, example.afterstate(state.observation, action), after)

    def play(keys):
        return jax.lax.scan(step, example.env.init(keys[0, 0]), keys[1:])[1]

    steps = jax.jit(jax.vmap(play))(jax.random.split(jax.random.key(0), (32, 400, 2)))
    live = ~np.asarray(steps[0].terminated)
    before, actions, predicted, after = jax.tree.map(lambda x: np.asarray(x)[live], steps)

    # When the turn passes, pgx shows the board from the other side, and rolls again.
    passed = before.current_player != after.current_player
    expected = after.observation.copy()
    expected[passed, :28] = -expected[passed][:, [*range(23, -1, -1), 25, 24, 27, 26]]
    expected[passed, 28:] = 0
    np.testing.assert_array_equal(predicted, expected)
    assert before.legal_action_mask.sum(1).max() <= example.MAX_MOVES

    # The games hold passes, entries from the bar, hits and wins.
    hits = predicted[:, example.THEIR_BAR] < before.observation[:, example.THEIR_BAR]
    assert min(x.sum() for x in (actions // 6 == 0, actions // 6 == 1, hits, after.terminated)) > 20


def test_a_little_self_play_beats_random_moves_far_more_often_than_none(example, capsys):
    example.main(updates=250, games=200)
    untrained, trained = map(float, re.findall(r"wins (\S+)%", capsys.readouterr().out))
    assert trained >= 95
    assert trained > untrained + 10
