import itertools

import jax
import numpy as np
import pytest

from probjax import decision
from probjax._numerics.chain.scaled import smooth_scaled
from probjax.decision import World
from probjax.decision._history import as_chain
from tests.decision.worlds import STAY_OR_FLIP, VARYING, random_world, sum_free, tables
from tests.reference import decision as reference
from tests.support import as_numpy, assert_close, derivatives, differences, moved

SEEN, TAKEN = [3, -1, 1], [1, 0, 1]


@pytest.mark.parametrize("varying", [pytest.param("constant", marks=pytest.mark.old_jax), "all"])
def test_posteriors_equal_sums_over_trajectories(varying):
    world, policy = random_world(0, VARYING[varying])
    joint = reference.posterior(tables(world), SEEN, TAKEN, 6, policy)
    marginals = reference.marginals(joint)
    got = decision.state_posteriors(world, SEEN, TAKEN, policy=policy, horizon=3)
    assert_close(got, marginals, 1e-5)
    assert_close(decision.next_state_posterior(world, [3, np.nan, 1], TAKEN), marginals[3], 1e-5)
    total = np.log(reference.likelihood(tables(world), SEEN, TAKEN))
    assert_close(decision.log_likelihood(world, SEEN, TAKEN), total, 1e-5)

    paths = np.array(list(itertools.product(range(3), repeat=6)))
    logs = jax.vmap(lambda x: decision.trajectory_log_prob(world, x, SEEN, TAKEN, policy=policy))
    np.testing.assert_allclose(logs(paths), np.log(joint).ravel(), atol=1e-5)


@pytest.mark.parametrize("varying", VARYING)
def test_with_no_history_the_policy_acts_from_the_start(varying):
    world, policy = random_world(1, VARYING[varying], steps=2)
    joint = reference.posterior(tables(world), [], [], 3, policy)
    got = decision.state_posteriors(world, [], [], policy=policy, horizon=3)
    assert_close(got, reference.marginals(joint), 1e-5)
    got = decision.trajectory_log_prob(world, [2, 0, 1], [], (), policy=policy)
    assert_close(got, np.log(joint[2, 0, 1]), 1e-5)


def test_empty_questions():
    world, _ = random_world(1)
    assert_close(decision.next_state_posterior(world, [], []), world.initial, 1e-6)
    assert decision.state_posteriors(world, [], []).shape == (0, 3)
    assert decision.log_likelihood(world, [], []) == 0
    assert decision.trajectory_log_prob(world, [], [], []) == 0
    assert decision.sample_trajectories(jax.random.key(0), world, [], []).shape == (1, 0)


def test_one_step_needs_no_policy_and_the_past_needs_no_last_action():
    world, _ = random_world(2, VARYING["all"], steps=1)
    joint = reference.posterior(tables(world), [2], [1], 2)
    got = decision.state_posteriors(world, [2], [1], horizon=1)
    assert_close(got, reference.marginals(joint), 1e-5)
    assert_close(decision.trajectory_log_prob(world, [1], [2], []), np.log(joint[1].sum()), 1e-5)


def test_derivatives_are_right_at_zeros(float64):
    rng = np.random.default_rng(0)
    start = as_numpy(World([1, 0], STAY_OR_FLIP, [[0.7, 0.3], [0.4, 0.6]])), np.eye(2)
    direction, weights = sum_free(rng, start), rng.normal(size=(4, 2))

    def ours(t):
        world, policy = moved(start, direction, t)
        probs = decision.state_posteriors(world, [0, 1], [1, 0], policy=policy, horizon=2)
        path = decision.trajectory_log_prob(world, [0, 1, 1, 0], [0, 1], [1, 0], policy=policy)
        return (weights * probs).sum() + path

    def theirs(t):
        world, policy = moved(start, direction, t)
        joint = reference.posterior(tables(world), [0, 1], [1, 0], 4, policy)
        return (weights * reference.marginals(joint)).sum() + np.log(joint[0, 1, 1, 0])

    np.testing.assert_allclose(derivatives(ours), differences(theirs), rtol=1e-5)


@pytest.mark.parametrize("has_zeros", [pytest.param(False, marks=pytest.mark.old_jax), True])
def test_derivatives_of_the_last_belief_by_either_path(float64, has_zeros):
    rng, start = np.random.default_rng(0), as_numpy(random_world(0)[0])
    if has_zeros:
        start = start.replace(initial=np.eye(3)[0], transitions=np.eye(3)[[[0, 1], [1, 2], [2, 0]]])
        start = as_numpy(start)
    direction, weights = sum_free(rng, start), rng.normal(size=3)

    def ours(t):
        return weights @ decision.next_state_posterior(moved(start, direction, t), SEEN, TAKEN)

    def theirs(t):
        joint = reference.posterior(tables(moved(start, direction, t)), SEEN, TAKEN, 4, None)
        return weights @ reference.marginals(joint)[-1]

    np.testing.assert_allclose(derivatives(ours), differences(theirs, 2e-5), rtol=1e-4)


def test_a_state_far_behind_recovers():
    world = World([0.5, 0.5], STAY_OR_FLIP, [[0.9, 0.1, 0], [0.1, 0.8, 0.1]])
    stay = np.zeros(201, int)
    for seen in ([0] * 100 + [1] * 101, [0] * 200 + [2]):
        probs, moves, _ = reference.long_history(tables(world), np.array(seen), stay)
        got = decision.next_state_posterior(world, seen, stay)
        np.testing.assert_allclose(got, probs[-1], rtol=1e-4)
    assert abs(decision.trajectory_log_prob(world, stay + 1, seen, stay)) < 1e-6
    assert_close(decision.e_step(world, seen, stay).transitions, moves, 1e-5)
    assert decision.trajectory_log_prob(world, stay, seen, stay) == -np.inf
    unlikely = decision.trajectory_log_prob(world, stay + 1, stay, stay)
    assert unlikely == pytest.approx(-201 * np.log(9), rel=1e-6)


# The chain applies a few small matrices, a few large ones and many in different ways.
@pytest.mark.parametrize(
    ("states", "actions", "length"), [(3, 2, 100_000), (9, 3, 4000), (3, 11, 4000), (9, 20, 4000)]
)
def test_long_histories(states, actions, length):
    world, policy = random_world(3, states=states, actions=actions)
    _, seen, taken = map(np.asarray, decision.sample(jax.random.key(0), world, policy, length))
    probs, moves, total = reference.long_history(tables(world), seen, taken)
    # The quick pass alone, since the other would cover for it.
    wanted = frozenset({"probs", "transition_slope"})
    got, is_sound = jax.jit(lambda *x: smooth_scaled(as_chain(*x), wanted))(world, seen, taken)
    assert is_sound
    got = got.probs, world.transitions * got.transition_slope.swapaxes(0, 1), got.log_likelihood
    assert_close(got, (probs, moves, total), 1e-5)


def test_a_long_history_takes_no_matrix_per_step():
    world, steps = random_world(0, states=64)[0], np.zeros(20_000, np.int32)
    compiled = jax.jit(decision.next_state_posterior).lower(world, steps, steps).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < len(steps) * 64**2 * 4 / 2


def test_vmap_spoils_only_the_impossible_history():
    world = World([0.5, 0.5], STAY_OR_FLIP, [[0.5, 0.5, 0], [0, 0.25, 0.75]])
    batched = jax.vmap(decision.next_state_posterior, (None, 0, 0))
    seen = np.array([[1, 1], [0, 2]])
    assert_close(
        batched(world, seen, np.array([[0, 1], [1, 0]])), np.array([[0.2, 0.8], [0, 1]]), 1e-6
    )
    first, second = batched(world, seen, np.array([[0, 1], [0, 0]]))
    assert_close(first, np.array([0.2, 0.8]), 1e-6)
    assert np.isnan(second).all()
