import numpy as np
import pytest

import probjax as pj
from probjax import decision
from probjax.decision import World
from tests.decision.worlds import VARYING, random_world, sum_free, tables
from tests.reference import decision as reference
from tests.support import as_numpy, assert_close, derivatives, differences, moved

UTILITY = np.random.default_rng(0).normal(size=(3, 2, 3))


@pytest.mark.parametrize(
    ("varying", "utility"),
    [
        pytest.param("constant", UTILITY, marks=pytest.mark.old_jax),
        ("transitions", UTILITY[0, 0]),
        ("emissions", UTILITY[..., 0]),
        ("policy", UTILITY[0, 0]),
        ("all", UTILITY),
    ],
)
def test_expected_utility_equals_a_sum_over_trajectories(varying, utility):
    world, policy = random_world(0, VARYING[varying], steps=4 if varying == "all" else 7)
    options = {"policy": policy, "horizon": 3, "discount": 0.9}
    want = reference.expected_utility(tables(world), utility, [3, 1], [1], **options)
    assert_close(decision.expected_utility(world, utility, [3, 1], [1], **options), want, 1e-5)


@pytest.mark.parametrize("varying", ["constant", "all"])
def test_one_step_choices_and_the_value_of_information(varying):
    for seed in range(5):
        world, _ = random_world(seed, VARYING[varying])
        for seen in ([0], [3], []):
            want = reference.expected_utility(tables(world), UTILITY, seen or [-1], [])
            assert decision.best_action(world, UTILITY, seen) == want.argmax()
        want = reference.value_of_information(tables(world), UTILITY)
        np.testing.assert_allclose(decision.value_of_information(world, UTILITY), want, atol=1e-6)


def test_the_oil_wildcatter():
    readings = np.array([[0.1, 0.3, 0.6], [0.3, 0.4, 0.3], [0.5, 0.4, 0.1]])
    site = World([0.5, 0.3, 0.2], np.stack([np.eye(3)] * 2, 1), readings)
    pay = np.array([[0, -70], [0, 50], [0, 200]])
    drilling = [decision.expected_utility(site, pay, [reading])[1] for reading in range(3)]
    np.testing.assert_allclose(drilling, [87.5, 32.857143, -30.487805], rtol=1e-6)
    assert decision.value_of_information(site, pay) == pytest.approx(12.5)
    assert decision.value_of_information(site.replace(emissions=np.eye(3)), pay) == pytest.approx(
        35
    )

    # As two decisions, to test and to drill, in the states: site unknown, untested, tested.
    moves, utility = np.zeros((9, 2, 9)), np.concatenate([[[0, -10]] * 3, pay, pay])
    for action in range(2):
        moves[range(9), action, [*range(3 + 3 * action, 6 + 3 * action), *range(3, 9)]] = 1
    emissions = np.block([[np.zeros((6, 3)), np.ones((6, 1))], [readings, np.zeros((3, 1))]])
    world, policy = World([0.5, 0.3, 0.2, *[0] * 6], moves, emissions), np.eye(2)[[1, 1, 0, 1]]
    got = decision.expected_utility(world, utility, [3], policy=policy, horizon=2)
    np.testing.assert_allclose(got, [20, 22.5], rtol=1e-6)


@pytest.mark.parametrize("horizon", [3, None])
def test_derivatives_are_right_at_zeros(float64, horizon):
    rng = np.random.default_rng(0)
    world = random_world(1)[0].replace(transitions=np.eye(3)[[[0, 1], [2, 1], [2, 2]]])
    start = as_numpy(world.replace(initial=[0.5, 0.5, 0])), np.eye(2)[[0, 1, 1, 0]]
    direction, change = sum_free(rng, start), rng.normal(size=UTILITY.shape)

    def ours(t):
        world, policy = moved(start, direction, t)
        options = {"policy": policy, "horizon": horizon, "discount": 0.8 + t / 4}
        return decision.expected_utility(world, UTILITY + t * change, [2], **options)[0]

    def theirs(t):
        world, policy = moved(start, direction, t)
        arguments = tables(world), UTILITY + t * change, [2], []
        if horizon is None:
            return reference.utility_for_ever(*arguments, policy, 0.8 + t / 4)[0]
        return reference.expected_utility(*arguments, horizon, policy, 0.8 + t / 4)[0]

    np.testing.assert_allclose(derivatives(ours), differences(theirs), rtol=1e-5)


def test_for_ever():
    def for_ever(world, utility, discount):
        return decision.expected_utility(
            world, utility, [1], policy=policy, horizon=None, discount=discount
        )

    world, policy = random_world(2)
    want = reference.utility_for_ever(tables(world), UTILITY, [1], [], policy, 0.95)
    assert_close(for_ever(world, UTILITY, 0.95), want, 1e-5)

    # State 0 ends with a chance of 1/4 in state 1. State 2 pays for ever.
    moves = np.array([[[0.75, 0.25, 0]] * 2, [[0, 1, 0]] * 2, [[0, 0, 1]] * 2])
    world, policy = World([1, 0, 0], moves, world.emissions), np.eye(2)[[0] * 4]
    utility = np.ones((3, 2, 3)) * np.array([1, 0, 1])[:, None, None]
    assert_close(for_ever(world, utility, 1), np.array([4, 4]), 1e-5)
    moves[0, 1] = [0, 0, 1]
    with pytest.warns(pj.ConvergenceWarning, match="action 1 is unbounded"):
        got = for_ever(world.replace(transitions=moves), utility, 1)
    np.testing.assert_allclose(got, [4, np.inf], rtol=1e-5)
