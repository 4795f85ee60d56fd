import jax
import numpy as np
import pytest

from probjax import pomdp
from probjax.envs import from_pomdp
from probjax.problems import tiger
from tests.envs.episodes import KEY, assert_frequencies, episodes
from tests.pomdp.models import random_pomdp
from tests.reference.pomdp import tables


@pytest.mark.parametrize(("width", "shared"), [(None, False), (2, True)])
def test_symbols_and_beliefs_follow_the_model(width, shared):
    rng = np.random.default_rng(0)
    model = random_pomdp(rng, states=4, actions=2, signs=3, width=width)
    model = model.replace(emissions=model.emissions[0]) if shared else model
    truth, actions = tables(model), rng.integers(2, size=(4000, 6))
    env, believed = from_pomdp(model), from_pomdp(model, observe="belief")
    assert (env.num_observations, believed.num_observations) == (4, None)
    assert (env.num_actions, env.discount) == (2, model.discount)
    assert not hasattr(env, "allowed")

    run = episodes(env, actions)
    states, symbols = run.states.value, run.observations[:, 1:]
    assert (run.observations[:, 0] == 3).all()
    assert_frequencies(states[:, 0], truth.initial)
    np.testing.assert_array_equal(run.rewards, model.rewards[states[:, :-1], actions])
    for before, action, after in np.argwhere(truth.transitions > 0.1):
        left = (states[:, :-1] == before) & (actions == action)
        assert_frequencies(states[:, 1:][left], truth.transitions[before, action])
        moved = left & (states[:, 1:] == after)
        assert_frequencies(symbols[moved], truth.emissions[action, after])

    # The same keys draw the same symbols, whether or not they are shown.
    beliefs, belief = episodes(believed, actions).observations, np.tile(truth.initial, (4000, 1))
    np.testing.assert_allclose(beliefs[:, 0], belief, rtol=1e-6)
    for t, (action, symbol) in enumerate(zip(actions.T, symbols.T, strict=True)):
        belief = np.einsum("ns,snt->nt", belief, truth.transitions[:, action])
        belief *= truth.emissions[action, :, symbol]
        belief /= belief.sum(1, keepdims=True)
        np.testing.assert_allclose(beliefs[:, t + 1], belief, rtol=1e-5)


def test_a_hidden_ending_terminates():
    # Action 1 ends the game from state 0, and nothing is ever seen.
    transitions = [[[1, 0], [0, 1]], [[0, 1], [0, 1]]]
    model = pomdp.POMDP([1, 0], transitions, [[1], [1]], [[0, 5], [0, 0]], 0.9)
    run = episodes(from_pomdp(model, max_steps=2), [[0, 0], [0, 1], [1, 0]])
    assert run.terminated.tolist() == [[False, False], [False, True], [True, True]]
    assert run.truncated.tolist() == [[False, True]] * 3
    assert run.rewards.tolist() == [[0, 0], [0, 5], [5, 0]]


def test_long_listening_rules_no_state_out():
    beliefs = episodes(from_pomdp(tiger(), observe="belief"), np.zeros((3, 200), int)).observations
    assert (beliefs > 0).all()
    assert (beliefs[:, -1].max(1) == 1).all()


def test_bad_input_is_refused_or_spoils_the_result():
    with pytest.raises(ValueError, match="observe must be one of"):
        from_pomdp(tiger(), observe="state")
    with pytest.raises(ValueError, match=r"model\.emissions must be probabilities"):
        from_pomdp(tiger(accuracy=2))
    starts = jax.vmap(lambda accuracy: from_pomdp(tiger(accuracy=accuracy)).reset(KEY)[0])
    assert starts(np.array([0.9, 2])).tolist() == [2, -1]
