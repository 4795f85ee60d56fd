"""Running environments, and judging what they draw."""

from typing import NamedTuple

import jax
import numpy as np

KEY = jax.random.key(0)


class Run(NamedTuple):
    """`observations` and `states` start with those of the reset."""

    observations: np.ndarray
    states: object
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def keys(number):
    return jax.random.split(KEY, number)


@jax.jit
def play(env, key, actions):
    def step(state, inputs):
        outcome = env.step(inputs[0], state, inputs[1])
        return outcome[1], outcome

    keys = jax.random.split(key, len(actions) + 1)
    first = env.reset(keys[0])
    steps = jax.lax.scan(step, first[1], (keys[1:], actions))[1]
    joined = jax.tree.map(lambda a, b: jax.numpy.concatenate([a[None], b]), first, steps[:2])
    return Run(*joined, *steps[2:])


def episodes(env, actions):
    """One run for each row of `actions`, in NumPy."""
    runs = jax.vmap(play, (None, 0, 0))(env, keys(len(actions)), np.asarray(actions))
    return jax.tree.map(np.asarray, runs)


def assert_frequencies(draws, probs):
    """Within five standard errors, so exactly where a probability is 0 or 1."""
    shares = np.bincount(draws, minlength=len(probs)) / len(draws)
    probs = np.asarray(probs, float) / np.sum(probs, dtype=float)
    assert (np.abs(shares - probs) <= 5 * np.sqrt(probs * (1 - probs) / len(draws))).all()


def assert_moments(draws, mean, cov):
    """Within five standard errors, for normal draws."""
    variances = np.diag(cov)
    assert (np.abs(draws.mean(0) - mean) <= 5 * np.sqrt(variances / len(draws))).all()
    errors = np.sqrt((cov**2 + np.outer(variances, variances)) / len(draws))
    assert (np.abs(np.cov(draws.T) - cov) <= 5 * errors).all()
