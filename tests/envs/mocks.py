"""Small environments in each of the forms that gymnax's interface takes.

A walker moves by its action, is paid its new place, and ends the episode at the goal.
"""

from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Params(NamedTuple):
    goal: float = 3.0
    max_steps_in_episode: int = 4


class Walker(NamedTuple):
    place: float
    time: int


def walk(state, action, params):
    state = Walker(state.place + 1.0 * action, state.time + 1)
    return state, state.place >= params.goal, state.time >= params.max_steps_in_episode


def restarted(done, state):
    state = jax.tree.map(lambda x: jnp.where(done, 0, x), state)
    return state.place, state


class Walk:
    default_params = Params()

    def action_space(self, params):
        return SimpleNamespace(n=2)

    def reset(self, key, params):
        return 0, Walker(0, 0)


class Five(Walk):
    """As in gymnax 0.0.9."""

    def step_env(self, key, state, action, params):
        state, ended, late = walk(state, action, params)
        return state.place, state, state.place, ended | late, {}

    def step(self, key, state, action, params):
        _, state, reward, done, info = self.step_env(key, state, action, params)
        return *restarted(done, state), reward, done, info


class Six(Walk):
    """As in gymnax 1.1."""

    def step_env(self, key, state, action, params):
        state, ended, _ = walk(state, action, params)
        return state.place, state, state.place, ended, {}

    def step(self, key, state, action, params):
        state, ended, late = walk(state, action, params)
        info = {"final_observation": state.place}
        return *restarted(ended | late, state), state.place, ended, late, info


class Public(Walk):
    """Only `reset` and `step`, which returns `values` values and tells `tells` in its info."""

    def __init__(self, values, *tells):
        self.values, self.tells = values, tells

    def step(self, key, state, action, params):
        state, ended, late = walk(state, action, params)
        known = {"final_observation": state.place, "terminated": ended, "truncated": late}
        flags = (ended, late) if self.values == 6 else (ended | late,)
        info = {name: known[name] for name in self.tells}
        return *restarted(ended | late, state), state.place, *flags, info


class Wrapper:
    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)


class Scaled(Wrapper):
    """Multiplies observations by 10 and rewards by -1, and drops the info."""

    def step(self, key, state, action, params):
        observation, state, reward, *flags, _ = self._env.step(key, state, action, params)
        return 10 * observation, state, -reward, *flags, {}


class Restarting(Wrapper):
    """Does its own reset."""

    def step(self, key, state, action, params):
        _, state, reward, done, info = self._env.step_env(key, state, action, params)
        return *restarted(done, state), reward, done, info
