import importlib
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probjax.envs import from_gymnax
from tests.envs.episodes import KEY, episodes, play
from tests.envs.mocks import Five, Params, Public, Restarting, Scaled, Six, Walker, Wrapper

# An early ending, an ending on the last step, and a time limit.
ACTIONS = np.array([[1, 1, 1, 0], [0, 1, 1, 1], [1, 0, 1, 0]])
PLACES = ACTIONS.cumsum(1)
LIVE = np.array([[1, 1, 1, 0], [1, 1, 1, 1], [1, 1, 1, 1]], bool)
FORMS = {
    "five": Five(),
    "six": Six(),
    "public five": Public(5, "final_observation"),
    "public five with flags": Public(5, "final_observation", "terminated", "truncated"),
    "public six": Public(6, "final_observation"),
}


def assert_flags(run):
    np.testing.assert_array_equal(run.terminated[LIVE], PLACES[LIVE] == 3)
    assert not run.truncated[:, :3].any()
    assert run.truncated[2, 3]


@pytest.mark.parametrize("source", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("depth", [0, 2])
def test_each_form_shows_the_last_observation_and_why_it_is_the_last(source, depth):
    env = from_gymnax(Scaled(Scaled(source)) if depth else source)
    run = episodes(env, ACTIONS)
    assert_flags(run)
    np.testing.assert_array_equal(run.observations[:, 1:][LIVE], 10**depth * PLACES[LIVE])
    np.testing.assert_array_equal(run.rewards[LIVE], PLACES[LIVE])
    assert (run.states.time[:, 1:][LIVE] > 0).all()
    assert run.states.time[2, 4] == 4
    assert (env.num_actions, env.max_steps, env.action_bounds) == (2, 4, None)


def test_a_wrapper_changes_rewards_and_may_change_nothing():
    assert from_gymnax(Scaled(Five())).step(KEY, Walker(2, 0), 1)[2] == -3
    assert from_gymnax(Wrapper(Five())).step(KEY, Walker(2, 0), 1)[0] == 3


class Overriding(Five):
    def step(self, key, state, action, params):
        return super().step(key, state, 1 - action, params)


@pytest.mark.parametrize("source", [Public(5), Public(6), Restarting(Five()), Overriding()])
def test_a_hidden_last_observation_is_refused_unless_it_is_waived(source):
    with pytest.raises(ValueError, match=r"hides the last observation.*strict=False"):
        from_gymnax(source)
    actions = 1 - ACTIONS if isinstance(source, Overriding) else ACTIONS
    run = episodes(from_gymnax(source, strict=False), actions)
    assert_flags(run)
    np.testing.assert_array_equal(run.observations[2, 1:], PLACES[2])


def test_dynamics_that_read_the_limit_are_not_disturbed():
    class Paced(Five):
        def step_env(self, key, state, action, params):
            state = Walker(state.place + action / params.max_steps_in_episode, state.time + 1)
            return state.place, state, 0, self.is_terminal(state, params), {}

        def is_terminal(self, state, params):
            return (state.place >= 1) | (state.time >= params.max_steps_in_episode)

    run = episodes(from_gymnax(Paced()), [[1, 1, 1, 1, 0], [1, 1, 0, 1, 0]])
    assert run.observations[:, 4].tolist() == [1, 0.75]
    assert run.terminated[:, 3:].tolist() == [[True, True], [False, False]]
    assert run.truncated[:, 3:].all()
    assert run.rewards.dtype == np.float32


def test_parameters_can_be_vmapped_and_replaced():
    stack = Params(np.array([1.0, 9, 9]), np.array([4, 1, 4]))
    envs = jax.vmap(lambda params: from_gymnax(Five(), params))(stack)
    flags = jax.vmap(lambda env: env.step(KEY, env.reset(KEY)[1], 1)[3:])(envs)
    assert np.array(flags).tolist() == [[True, False, False], [False, True, False]]
    assert envs.max_steps is None
    longer = from_gymnax(Five()).replace(params=Params(3, 7))
    assert jax.jit(lambda env: jnp.zeros(env.max_steps))(longer).shape == (7,)


def test_spaces_are_read_and_actions_checked():
    class Boxed(Six):
        def action_space(self, params):
            return SimpleNamespace(low=-params.goal, high=params.goal, shape=())

        def observation_space(self, params):
            return SimpleNamespace(n=9)

    env = from_gymnax(Boxed())
    assert np.array(env.action_bounds).tolist() == [[-3], [3]]
    assert (env.num_actions, env.num_observations) == (None, 9)
    assert jax.grad(lambda push: env.step(KEY, Walker(0, 0), 2 * push)[2])(0.5) == 2
    with pytest.raises(ValueError, match="action must hold indices from 0 to 1"):
        from_gymnax(Six()).step(KEY, Walker(0, 0), 2)
    with pytest.raises(TypeError, match="env must have reset and step"):
        from_gymnax("CartPole-v1")
    with pytest.raises(ValueError, match="must be Discrete or a Box"):
        from_gymnax(SimpleNamespace(reset=None, step=None))


@pytest.fixture
def gymnax():
    return pytest.importorskip("gymnax")


@pytest.mark.old_jax
@pytest.mark.filterwarnings("ignore:scatter inputs:FutureWarning")  # From gymnax 0.0.9's MinAtar.
@pytest.mark.parametrize(
    ("name", "limit", "ends"),
    [
        ("Pendulum-v1", 5, False),
        ("BernoulliBandit-misc", 5.0, False),
        ("Breakout-MinAtar", 2, False),
        ("DeepSea-bsuite", 8, True),
    ],
)
def test_gymnaxs_environments_keep_their_episodes(gymnax, name, limit, ends):
    source, params = gymnax.make(name)
    params = params.replace(max_steps_in_episode=limit)
    env, steps = from_gymnax(source, params), int(limit)
    actions = jnp.ones(steps, int) if env.num_actions else jnp.ones((steps, 1))
    run, keys = play(env, KEY, actions), jax.random.split(KEY, steps + 1)
    assert run.terminated.tolist() == [False] * (steps - 1) + [ends]
    assert run.truncated.tolist() == [False] * (steps - 1) + [True]
    assert env.max_steps == steps

    observation, state = source.reset(keys[0], params)
    step = jax.jit(source.step_env)
    for t, key in enumerate(keys[1:]):
        np.testing.assert_allclose(run.observations[t], observation, rtol=1e-5, atol=1e-6)
        observation, state, reward, *_ = step(jax.random.split(key)[0], state, actions[t], params)
        np.testing.assert_allclose(run.rewards[t], reward, rtol=1e-5)
    np.testing.assert_allclose(run.observations[-1], observation, rtol=1e-5, atol=1e-6)


@pytest.mark.old_jax
def test_gymnaxs_wrappers_apply_to_the_last_observation_too(gymnax):
    wrappers = importlib.import_module("gymnax.wrappers.purerl")
    source, params = gymnax.make("Catch-bsuite")
    params, actions = params.replace(max_steps_in_episode=9), jnp.ones(9, int)
    bare = play(from_gymnax(source, params), KEY, actions)
    wrapped = wrappers.LogWrapper(wrappers.FlattenObservationWrapper(source))
    run = play(from_gymnax(wrapped, params), KEY, actions)
    np.testing.assert_array_equal(run.observations, bare.observations.reshape(10, -1))
    chex.assert_trees_all_equal(run[2:], bare[2:])
    assert run.states.returned_episode_returns[-1] == bare.rewards.sum() != 0


@pytest.mark.old_jax
def test_actions_take_the_type_of_gymnaxs_space(gymnax, float64):
    env = from_gymnax(*gymnax.make("FourRooms-misc"))
    assert env.step(KEY, env.reset(KEY)[1], 1)[1].time == 1
