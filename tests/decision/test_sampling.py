import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from probjax import decision
from tests.decision.worlds import VARYING, random_world, tables
from tests.reference import decision as reference
from tests.support import assert_close, compiler_events

KEY = jax.random.key(0)


def assert_drawn_from(draws, joint):
    counts = np.bincount(np.ravel_multi_index(np.asarray(draws).T, joint.shape), None, joint.size)
    wanted = len(draws) * joint.ravel()
    tails = np.minimum(stats.poisson.cdf(counts, wanted), stats.poisson.sf(counts - 1, wanted))
    assert tails.min() > 1e-4 / joint.size


@pytest.mark.parametrize(
    ("varying", "seen", "taken", "horizon"),
    [("constant", [3, -1, 0], [1, 0, 1], 2), ("all", [3, 0], [1, 0], 3), ("policy", [], [], 3)],
)
def test_trajectories_follow_the_posterior(varying, seen, taken, horizon):
    world, policy = random_world(0, VARYING[varying])
    options = {"policy": policy, "horizon": horizon, "num_samples": 200_001}
    draws = decision.sample_trajectories(KEY, world, seen, taken, **options)
    assert draws.shape == (200_001, len(seen) + horizon)
    assert_drawn_from(
        draws, reference.posterior(tables(world), seen, taken, draws.shape[1], policy)
    )


def test_single_draws_follow_it_too():
    world, _ = random_world(1)
    draw = jax.vmap(lambda key: decision.sample_trajectories(key, world, [0, 2, 1], [1, 0])[0])
    joint = reference.posterior(tables(world), [0, 2, 1], [1, 0], 3)
    assert_drawn_from(draw(jax.random.split(KEY, 50_000)), joint)


@pytest.mark.parametrize("varying", ["constant", "all"])
def test_episodes_follow_the_world_and_the_policy(varying):
    world, policy = random_world(2, VARYING[varying], steps=2)
    draw = jax.vmap(lambda key: jnp.stack(decision.sample(key, world, policy, 2), 1).ravel())
    initial, moves, emissions = tables(world)
    steps = [reference.at(table, 2, t) for t in range(2) for table in (emissions, policy)]
    joint = np.einsum("s,so,oa,tp,pb,sat->soatpb", initial, *steps, reference.at(moves, 3, 0))
    assert_drawn_from(draw(jax.random.split(KEY, 100_000)), joint)


@pytest.mark.parametrize("varying", [pytest.param("constant", marks=pytest.mark.old_jax), "all"])
def test_estimates_lie_within_their_standard_errors(varying):
    def returns(states, _=None):
        return 3.0 * (states[0] == states[-1]) + states[2] * states[3]

    world, policy = random_world(3, VARYING[varying])
    question = [1, 2], [0], 2, policy
    mean = reference.expectations(tables(world), returns, *question)
    square = reference.expectations(tables(world), lambda x, _: returns(x) ** 2, *question)
    got = decision.estimate_utility(
        KEY, world, returns, [1, 2], [0], policy=policy, horizon=2, num_samples=50_000
    )
    np.testing.assert_allclose(got.standard_error, np.sqrt((square - mean**2) / 50_000), rtol=0.03)
    assert (np.abs(got.mean - mean) < 4 * got.standard_error).all()


def test_estimates_share_their_draws_and_follow_their_closures():
    world, _ = random_world(4)
    world = world.replace(transitions=world.transitions[:, [0, 0]])
    prizes = np.array([1, 2, 4], np.float32)

    def prize(states):
        return jnp.asarray(prizes)[states[-1]]

    first = decision.estimate_utility(KEY, world, prize, [1])
    assert first.mean[0] == first.mean[1]
    prizes = prizes * np.float32(2**80)
    with compiler_events() as events:
        second = decision.estimate_utility(KEY, world, prize, [1])
        decision.estimate_utility(KEY, world, lambda states: prize(states), [1])
    assert all("trace" in event for event in events)
    np.testing.assert_allclose(second.standard_error / 2.0**80, first.standard_error, rtol=1e-6)

    def mean(prizes):
        return decision.estimate_utility(KEY, world, lambda x: prizes[x[-1]], [1]).mean[0]

    slopes = jax.grad(mean)(jnp.arange(3.0))
    np.testing.assert_allclose(slopes @ np.array([1, 2, 4]), first.mean[0], rtol=1e-4)


def test_estimated_derivatives_in_the_world_and_policy_match_the_exact_ones():
    world, policy = random_world(5)
    prizes = jnp.array([100.0, 101, 103])

    def exact(world, policy):
        return decision.expected_utility(world, prizes, [1, 2], [0], policy=policy, horizon=3)[1]

    def sampled(world, policy):
        options = {"policy": policy, "horizon": 3, "num_samples": 400_000}
        total = decision.estimate_utility(
            KEY, world, lambda states: prizes[states[2:]].sum(), [1, 2], [0], **options
        )
        return total.mean[1]

    def along_the_simplex(function):
        slopes = jax.tree.leaves(jax.grad(function, (0, 1))(world, policy))
        pairs = zip(jax.tree.leaves((world, policy)), slopes, strict=True)
        return np.concatenate(
            [(p * (g - (p * g).sum(-1, keepdims=True))).ravel() for p, g in pairs]
        )

    assert_close(along_the_simplex(sampled), along_the_simplex(exact), 0.02)
