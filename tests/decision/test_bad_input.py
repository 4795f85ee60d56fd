import jax
import numpy as np
import pytest

from probjax import decision as d
from tests.decision.worlds import STAY_OR_FLIP

KEY, EYE = jax.random.key(0), np.eye(2)
WORLD = d.World([0.5, 0.5], STAY_OR_FLIP, EYE)
BRIEF_MOVES = WORLD.replace(transitions=[STAY_OR_FLIP])
BRIEF_SIGHT = WORLD.replace(emissions=[EYE])


def guess(**fields):
    return d.next_state_posterior(WORLD.replace(**fields), [], [])


REFUSALS = {
    r"world.initial has shape \(1, 2\)": lambda: guess(initial=[[1, 0]]),
    r"world.transitions has shape \(2, 2\)": lambda: guess(transitions=EYE),
    r"world.emissions has shape \(3, 3\)": lambda: guess(emissions=np.eye(3)),
    "world.emissions must be probabilities": lambda: guess(emissions=2 * EYE),
    r"observations\[0\] is 2": lambda: d.next_state_posterior(WORLD, [2, 0, 0], [0, 0, 0]),
    r"actions\[1\] is -1": lambda: d.next_state_posterior(WORLD, [0, 0, 0], [0, -1, 0]),
    r"observations\[2\] is 0, which the world rules out": (
        lambda: d.next_state_posterior(WORLD, [0, -1, 0], [0, 1, 0])
    ),
    r"observations\[1\] is 1, which": lambda: d.state_posteriors(WORLD, [0, 1], [0]),
    r"observations\[1\] is 0, which": lambda: d.best_action(WORLD, [0, 1], [0, 0], [1]),
    "integer indices": lambda: d.log_likelihood(WORLD, [0.5], [0]),
    r"observations has shape \(1, 1\)": lambda: d.log_likelihood(WORLD, [[0]], [0]),
    r"actions has shape \(3,\)": lambda: d.log_likelihood(WORLD, [0], [0, 0, 0]),
    "depend on the last action": lambda: d.next_state_posterior(WORLD, [0], []),
    "the one being chosen": lambda: d.expected_utility(WORLD, [0, 1], [0], [0]),
    r"states has shape \(1,\)": lambda: d.trajectory_log_prob(WORLD, [0], [0, 0], [0, 0]),
    "policy must be given to": lambda: d.expected_utility(WORLD, [0, 1], [0], horizon=2),
    "policy must be given, but": lambda: d.sample(KEY, WORLD, None, 2),
    r"policy has shape \(2,\)": lambda: d.sample(KEY, WORLD, [0, 1], 2),
    r"policy has shape \(1, 2, 2\).*step 1": lambda: d.sample(KEY, WORLD, [EYE], 2),
    r"world.transitions .*step 1": lambda: d.expected_utility(BRIEF_MOVES, [0, 1], [0, 0], [0]),
    r"world.emissions .*step 1": lambda: d.e_step(BRIEF_SIGHT, [0, 0], [0]),
    "horizon=None": lambda: d.best_action(BRIEF_SIGHT, [0, 1], [0], policy=EYE, horizon=None),
    "horizon must be an integer": lambda: d.expected_utility(WORLD, [0, 1], [0], horizon=0),
    "discount must be from 0 to 1": lambda: d.best_action(WORLD, [0, 1], [0, 0], [0], discount=2),
    r"utility has shape \(3,\)": lambda: d.value_of_information(WORLD, [0, 1, 2]),
    "utility must be finite": lambda: d.value_of_information(WORLD, [0, np.nan]),
    r"utility_fn\(states\) has shape \(2,\)": lambda: d.estimate_utility(KEY, WORLD, abs, [0]),
    r"actions has shape \(2, 4\)": lambda: d.em(WORLD, [[0, 0]] * 2, [[0] * 4] * 2),
    r"actions\[1, 0\] is -1": lambda: d.e_step(WORLD, [[0, 0]] * 2, [[0], [-1]]),
    "observation 1 of episode 1 is 0": lambda: d.e_step(WORLD, [[0, 0]] * 2, [[0], [1]]),
    "observation 1 of episode 0 is 1": lambda: d.em(WORLD, [0, 1], [0]),
    "learn must name": lambda: d.em(WORLD, [0], [], learn="transition"),
    r"stats.initial has shape \(1,\)": lambda: d.m_step(WORLD, d.Statistics(EYE[0, :1], 0, 0, 0)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
