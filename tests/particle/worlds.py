"""Worlds whose exact answers are known."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jax.tree_util import Partial
from scipy.signal import lfilter

from probjax import lds, particle

# Tests share this length, and so the compiled Kalman filter.
STEPS = 30


def _start(p, key):
    return p["offset"] + jax.random.normal(key)


def _mean(p, state, action):
    return p["offset"] + p["decay"] * (state - p["offset"]) + action


def _move(p, key, state, action=0.0):
    return _mean(p, state, action) + p["noise"] * jax.random.normal(key)


def _link(p, following, state, action=0.0):
    return norm.logpdf(following, _mean(p, state, action), p["noise"])


def _score(p, observation, state):
    return norm.logpdf(observation, state, p["blur"])


def _emit(p, key, state):
    return state + p["blur"] * jax.random.normal(key)


def gaussian(decay=0.9, noise=0.5, blur=1.0, offset=0.0):
    """An autoregression as a world, and as an LDS. Each sensor has its own `blur`."""
    p = {"decay": decay, "noise": noise, "blur": blur, "offset": offset}
    p = {name: jnp.asarray(value, float) for name, value in p.items()}
    world = particle.World(*(Partial(f, p) for f in (_start, _move, _score, _emit, _link)))
    blurs = p["blur"].reshape(-1)
    sensors = jnp.ones((len(blurs), 1)), jnp.diag(blurs**2)
    drift = offset * (1 - decay)
    return world, lds.LDS(offset, 1, decay, noise**2, *sensors, transition_offset=drift)


def varied(t):
    return gaussian(0.7 + 0.2 * t, 0.6 + 0.3 * t, 0.8 - 0.2 * t)


def readings(system, num_steps):
    rng, names = np.random.default_rng(0), ("transition", "transition_cov", "emission_cov")
    decay, noise, blur = (getattr(system, name).item() for name in names)
    shocks = rng.normal(size=num_steps) * np.r_[1, np.full(num_steps - 1, noise**0.5)]
    return lfilter([1], [1, -decay], shocks) + blur**0.5 * rng.normal(size=num_steps)


class Finite:
    """Three states, two actions and two symbols, with tables that vary over five steps."""

    def __init__(self, rng):
        self.initial = rng.dirichlet(np.ones(3))
        self.transitions = rng.dirichlet(np.ones(3), (5, 3, 2))
        self.emissions = rng.dirichlet(2 * np.ones(2), (5, 3))
        self.policy = rng.dirichlet(np.ones(2), (5, 2))
        first, moves, symbols, acts = map(jnp.log, vars(self).values())
        draw = jax.random.categorical
        self.world = particle.World(
            lambda key: draw(key, first),
            lambda key, s, a, *, time: draw(key, moves[time, s, a]),
            lambda y, s, *, time: symbols[time, s, y],
            lambda key, s, *, time: draw(key, symbols[time, s]),
            lambda following, s, a, *, time: moves[time, s, a, following],
        )
        self.act = lambda key, y, *, time: draw(key, acts[time, y])

    def enumerate(self, observations, actions, length):
        """All sequences of states and of actions, each with its joint probability with the data."""
        rows = []
        later = itertools.product(range(2), repeat=length - 1 - len(actions))
        for states, rest in itertools.product(itertools.product(range(3), repeat=length), later):
            acts, chance = [*actions, *rest], self.initial[states[0]]
            for t, y in enumerate(observations):
                chance *= 1 if y == -1 else self.emissions[t, states[t], y]
            for t, action in enumerate(acts):
                chance *= self.transitions[t, states[t], action, states[t + 1]]
                if t >= len(actions):
                    chance *= self.emissions[t, states[t]] @ self.policy[t, :, action]
            rows.append((states, acts, chance))
        return [np.array(column) for column in zip(*rows, strict=True)]


def assert_within_errors(estimates, errors, truth, largest_error):
    assert np.max(errors) < largest_error
    np.testing.assert_array_less(np.abs(estimates - np.asarray(truth)), 4 * errors)
