import itertools
import math

import jax
import numpy as np
import pytest

from probjax import mdp, problems
from tests.reference import mdp as reference
from tests.support import as_numpy, differences


def situations(num_floors):
    """(floor, set of calling floors) for each state, in order."""
    floors = range(num_floors)
    sets = [frozenset(f for f in floors if n // 2**f % 2) for n in range(2**num_floors)]
    return list(itertools.product(floors, sets))


def enumerated(chances, discount=0.95):
    states = situations(len(chances))
    numbers = {state: number for number, state in enumerate(states)}
    probs, rewards = np.zeros((len(states), 3, len(states))), np.zeros((len(states), 3))
    for (floor, calls), number in numbers.items():
        rewards[number] = -len(calls)
        down, up = max(floor - 1, 0), min(floor + 1, len(chances) - 1)
        for action, (to, left) in enumerate([(down, calls), (floor, calls - {floor}), (up, calls)]):
            for _, new in states[: 2 ** len(chances)]:
                chance = math.prod(p if f in new else 1 - p for f, p in enumerate(chances))
                probs[number, action, numbers[to, left | new]] += chance
    with jax.enable_x64():
        return as_numpy(mdp.MDP(probs, rewards, np.float64(discount)))


@pytest.mark.parametrize(
    ("given", "chances"),
    [(None, [0.3] + [0.05] * 4), (0.2, [0.2] * 3), ([0, 0.4, 1], [0, 0.4, 1]), (0.5, [0.5])],
)
def test_the_model_matches_an_enumeration(given, chances):
    model = problems.elevator(len(chances), arrival_probs=given)
    probs, rewards = reference.tables(as_numpy(model), normalize=False)
    want = enumerated(chances)
    np.testing.assert_allclose(probs, want.transitions, rtol=1e-6)
    np.testing.assert_array_equal(rewards, want.rewards)


def test_nearest_call_follows_its_rule():
    def action(floor, calls):
        target = min(sorted(calls), key=lambda call: abs(call - floor), default=floor)
        return 0 if target < floor else 2 if target > floor else 1

    assert problems.nearest_call().tolist() == [action(*state) for state in situations(5)]


def test_the_optimal_policy_beats_nearest_call():
    plan, exact = mdp.solve(problems.elevator()), enumerated([0.3] + [0.05] * 4)
    assert np.abs(plan.values - reference.solve(exact)).max() < 1e-4 * np.abs(plan.values).max()
    best, nearest = (
        reference.evaluate(exact, np.eye(3)[policy])
        for policy in (plan.policy, problems.nearest_call())
    )
    assert (best >= nearest).all()
    assert -best.mean() < 0.92 * -nearest.mean()


def test_arrival_probabilities_are_differentiated_even_at_zero():
    chances, direction = np.array([0.3, 0, 0.1]), np.array([1.0, 2, -1])
    policy = problems.nearest_call(3)

    def value(chances):
        return mdp.evaluate(problems.elevator(3, arrival_probs=chances), policy).mean()

    def exact(t):
        return reference.evaluate(enumerated(chances + t * direction), np.eye(3)[policy]).mean()

    slope = jax.jit(jax.grad(value))(chances) @ direction
    assert slope == pytest.approx(differences(exact, 1e-6)[0], rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_floors": 0}, "num_floors must be an integer of at least 1, but is 0"),
        ({"num_floors": 11}, "num_floors must be from 1 to 10, but is 11"),
        ({"arrival_probs": [0.1, 0.2]}, r"arrival_probs has shape \(2,\).*\(5,\)"),
        ({"arrival_probs": 1.5}, "arrival_probs must be from 0 to 1.* is 1.5"),
        ({"arrival_probs": [0, 0, np.nan, 0, 0]}, r"arrival_probs\[2\] is nan"),
    ],
)
def test_bad_parameters_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        problems.elevator(**options)
