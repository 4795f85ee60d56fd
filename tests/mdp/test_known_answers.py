"""Textbook problems in float32: Russell and Norvig's, then Sutton and Barto's.

The tables were computed in float64 from the books' definitions. The third edition's 4x3 world,
with its policy, is in tests/problems, and the gambler in test_undiscounted.py.
"""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import poisson

from probjax import mdp, problems

WORLD = "...+ \n .#.- \n ...."
FREE = np.array([0, 1, 2, 4, 5, 7, 8, 9, 10])


def assert_table(got, want, decimals=6):
    """To the table's rounding, and 1e-5 of its largest value: the accuracy aimed at by default."""
    assert got.dtype == np.float32
    tolerance = 0.5 * 10.0**-decimals + 1e-5 * np.abs(want).max()
    np.testing.assert_allclose(got, np.ravel(want), rtol=0, atol=tolerance)


def test_the_4x3_world_at_discount_09():
    want = [0.509416, 0.649586, 0.795362, 0.398511, 0.486440]
    want += [0.296467, 0.253961, 0.344788, 0.129942]
    assert_table(mdp.solve(problems.grid_world(WORLD, discount=0.9)).values[FREE], want)


def test_the_fourth_editions_4x3_world_pays_on_the_transition():
    world = problems.grid_world(WORLD)
    on_arrival = np.asarray(world.rewards)[world.transitions.next_states]
    plan = mdp.solve(world.replace(rewards=on_arrival))
    assert_table(plan.values[np.array([0, 7, 10])], [0.8516, 0.7453, 0.4279], decimals=4)
    assert "".join("^>v<"[action] for action in plan.policy[FREE]) == ">>>^^^<<<"


def five_by_five(state, action):
    move = jnp.array([(-1, 0), (0, 1), (1, 0), (0, -1)])[action]
    row, column = jnp.clip(jnp.array(divmod(state, 5)) + move, 0, 4)
    moved, special = 5 * row + column, [state == 1, state == 3]
    reward = jnp.select([*special, moved == state], [10, 5, -1], 0)
    return jnp.select(special, [21, 13], moved), 1, reward


def test_the_5x5_grid_under_random_and_optimal_policies():
    model = mdp.from_function(five_by_five, 25, 4, 0.9)
    random = [
        [3.308996, 8.789292, 4.427619, 5.322368, 1.492179],
        [1.521588, 2.992318, 2.250140, 1.907572, 0.547403],
        [0.050822, 0.738171, 0.673113, 0.358186, -0.403141],
        [-0.973592, -0.435495, -0.354882, -0.585605, -1.183075],
        [-1.857701, -1.345231, -1.229267, -1.422918, -1.975179],
    ]
    optimal = [
        [21.977485, 24.419428, 21.977485, 19.419428, 17.477485],
        [19.779737, 21.977485, 19.779737, 17.801763, 16.021587],
        [17.801763, 19.779737, 17.801763, 16.021587, 14.419428],
        [16.021587, 17.801763, 16.021587, 14.419428, 12.977485],
        [14.419428, 16.021587, 14.419428, 12.977485, 11.679737],
    ]
    assert_table(mdp.evaluate(model, np.full((25, 4), 0.25)), random)
    assert_table(mdp.solve(model).values, optimal)


def rental_lot(requests, returns):
    """By the cars in the morning: the distribution of cars at night, and the mean rented."""

    def capped(mean, cap):
        return np.append(poisson.pmf(np.arange(cap), mean), poisson.sf(cap - 1, mean))

    probs, rented = np.zeros((21, 21)), np.zeros(21)
    for cars in range(21):
        for taken, chance in enumerate(capped(requests, cars)):
            probs[cars, cars - taken :] += chance * capped(returns, 20 - cars + taken)
            rented[cars] += chance * taken
    return probs, rented


def test_jacks_car_rental():
    (probs_1, rented_1), (probs_2, rented_2) = rental_lot(3, 3), rental_lot(4, 2)
    cars_1, cars_2, moved = np.ogrid[:21, :21, -5:6]
    first, second = np.clip(cars_1 - moved, 0, 20), np.clip(cars_2 + moved, 0, 20)
    transitions = probs_1[first][..., None] * probs_2[second][..., None, :]
    income = 10 * (rented_1[first] + rented_2[second]) - 2 * np.abs(moved)
    rewards = np.where((moved <= cars_1) & (-moved <= cars_2), income, -np.inf)
    plan = mdp.solve(mdp.MDP(transitions.reshape(441, 11, 441), rewards.reshape(441, 11), 0.9))

    values, moves = np.reshape(plan.values, (21, 21)), np.reshape(plan.policy, (21, 21)) - 5
    want = [421.414063, 574.948324, 636.989607, 554.947706, 567.768509]
    assert_table(values[[0, 10, 20, 20, 0], [0, 10, 20, 0, 20]], want)
    assert moves[20].tolist() == [5, 5, 5, 5, 4, 4, 3, 3, 3, 3, 2, 2, 2, 2, 2, 1, 1, 1, 0, 0, 0]
    assert moves[0].tolist() == [0] * 8 + [-1, -1, -2, -2, -2, -3, -3, -3, -3, -3, -4, -4, -4]


START = 36


def cliff(discount):
    return mdp.from_gymnasium(gymnasium.make("CliffWalking-v1"), discount)


@pytest.mark.parametrize(("discount", "want"), [(1, -13), (0.99, -12.247898)])
def test_the_cliff(discount, want):
    assert_table(mdp.solve(cliff(discount)).values[START], want)


def test_the_cliff_with_a_tenth_of_actions_random():
    model, mixing = cliff(1), 0.9 * np.eye(4) + 0.1 / 4
    # The values are whole numbers, so rounding makes ties exact, and they go to the lowest action.
    greedy = np.round(mdp.solve(model).q_values).argmax(1)
    assert_table(mdp.evaluate(model, mixing[greedy])[START], -45.803, decimals=3)

    next_states, probs, rewards = np.broadcast_arrays(
        model.transitions.next_states.swapaxes(1, 2), mixing, model.rewards.swapaxes(1, 2)
    )
    shaky = mdp.MDP(mdp.Sparse(next_states, probs), rewards, 1)
    assert_table(mdp.solve(shaky).values[START], -20.708, decimals=3)
