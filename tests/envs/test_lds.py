import jax
import numpy as np
import pytest

from probjax import lqg
from probjax.envs import State, from_lds
from probjax.lds import LDS
from tests.envs.episodes import KEY, assert_moments, episodes, keys, play
from tests.lqg.problems import in_units, random_control_problem
from tests.support import as_numpy, derivatives, differences, moved


def test_noise_and_rewards_follow_the_system():
    rng = np.random.default_rng(0)
    system, Q, R = random_control_problem(rng, 3, 2, 2)
    env, controls = from_lds(system, Q, R), rng.normal(size=(10_000, 2, 2))
    run = episodes(env, controls)
    states = np.asarray(run.states.value, float)
    noise = states[:, 1:] - states[:, :-1] @ system.transition.T - controls @ system.control.T
    errors = run.observations - states @ system.emission.T
    parts = [
        (states[:, 0], system.initial_mean, system.initial_cov),
        *((noise[:, t], system.transition_offset, system.transition_cov) for t in range(2)),
        *((errors[:, t], system.emission_offset, system.emission_cov) for t in range(3)),
    ]
    draws, means, covs = zip(*parts, strict=True)
    assert_moments(np.hstack(draws), np.hstack(means), np.array(jax.scipy.linalg.block_diag(*covs)))
    costs = (states @ Q * states).sum(2)[:, :-1] + (controls @ R * controls).sum(2)
    np.testing.assert_allclose(run.rewards, -costs, rtol=1e-5)
    assert not run.terminated.any()
    assert np.array(env.action_bounds).tolist() == [[-np.inf] * 2, [np.inf] * 2]
    assert env.discount == 1


def test_feedback_costs_what_lqg_expects():
    # The sensor is exact, so the observation is the filtered mean.
    system = LDS(2, 1, 1.1, 0.5, 1, 0, control=0.7, transition_offset=0.3)
    env = from_lds(system, 2, 3)

    def mean_cost(key):
        def step(carry, key):
            *carry, reward, _, _ = env.step(key, carry[1], -0.8 * carry[0])
            return tuple(carry), -reward

        keys = jax.random.split(key, 6)
        return jax.lax.scan(step, env.reset(keys[0]), keys[1:])[1].mean()

    costs = jax.vmap(mean_cost)(keys(20_000))
    error = costs.mean() - lqg.expected_cost(system, 0.8, 2, 3, horizon=5)
    assert abs(error) < 4 * costs.std() / len(costs) ** 0.5


def test_derivatives_match_differences_also_at_singular_covariances(float64):
    rng = np.random.default_rng(0)
    system, Q, R = random_control_problem(rng, 2, 1, 1)
    flat = {"initial_cov": np.zeros((2, 2)), "transition_cov": np.ones((2, 2))}
    here = as_numpy(system.replace(**flat)), Q, R, rng.normal(size=(4, 1))
    direction = jax.tree.map(lambda leaf: rng.normal() * leaf, here)

    @jax.jit
    def total(t):
        *problem, controls = moved(here, direction, t)
        run = play(from_lds(*problem), KEY, controls)
        return run.rewards.sum() + run.observations.sum()

    np.testing.assert_allclose(derivatives(total), differences(total), rtol=1e-5)


def test_the_derivative_in_the_state_and_the_default_costs():
    transition = np.array([[1, 1], [0, 1]])
    env = from_lds(LDS([0, 0], np.eye(2), transition, np.eye(2), [1, 0], 1, [0, 1]))

    def outcome(value, action):
        _, state, reward, _, _ = env.step(KEY, State(value, 0), action)
        return state.value, reward

    slopes = jax.jacobian(outcome, (0, 1))(np.array([1.0, 2]), 3.0)
    expected = [transition.tolist(), [0, 1], [-2, -4], -6]
    assert [slope.tolist() for slope in jax.tree.leaves(slopes)] == expected


@pytest.mark.parametrize(("q", "r"), [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_the_action_scale_follows_the_units(q, r):
    system, Q, R = random_control_problem(np.random.default_rng(1), 3, 2, 2)
    units = np.array([1e-4, 1, 1e3]), np.array([10, 0.1]), np.array([1e5, 1e-3])
    other, other_Q, other_R = in_units(system, 1e6 * q * Q, 1e6 * r * R, *units)
    scale = from_lds(system, q * Q, r * R).action_scale
    assert ((scale > 0.1) & (scale < 10)).all()
    np.testing.assert_allclose(
        from_lds(other, other_Q, other_R).action_scale, scale * units[2], 1e-5
    )


def test_the_action_scale_is_positive_where_nothing_sets_it():
    still = LDS(0, 0, 1, 0, 1, 0, control=1)
    idle = LDS(1, 1, 1, 1, 1, 1, control=0)
    scales = [from_lds(system, q, 0).action_scale for system in (still, idle) for q in (0, 1)]
    assert (np.isfinite(scales) & (np.array(scales) > 0)).all()


def test_time_limits_and_bad_input():
    system = LDS(0, 1, 1, 1, 1, 1, control=1)
    assert from_lds(system, 1, 1).max_steps == 200
    assert not from_lds(system, max_steps=None).step(KEY, State(0, 10**6), 0)[4]
    with pytest.raises(ValueError, match=r"system\.control must be given"):
        from_lds(system.replace(control=None))
    with pytest.raises(ValueError, match=r"system\.transition has shape .* no time axis"):
        from_lds(system.replace(transition=np.ones((5, 1, 1))))
    with pytest.raises(ValueError, match=r"state_cost has shape \(5, 1, 1\)"):
        from_lds(system, np.ones((5, 1, 1)))
    with pytest.raises(ValueError, match="control_cost must be"):
        from_lds(system, 1, -1)
    starts = jax.vmap(lambda cost: from_lds(system, 1, cost).reset(KEY)[0])(np.array([1.0, -1]))
    assert np.isnan(starts[:, 0]).tolist() == [False, True]
