import functools

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import probjax as pj
from probjax import rl
from tests.rl.problems import KEY, Corridor, random_task, random_walk
from tests.support import assert_close

STEPS = 1_000_000


@pytest.mark.parametrize("max_steps", [None, 3])
@pytest.mark.parametrize("discount", [0.5, 0.9, 0.99])
def test_default_settings_reach_the_exact_values(max_steps, discount):
    for seed in range(4):
        model, env, policy = random_task(seed, max_steps=max_steps, discount=discount)
        key, best = jax.random.key(seed), pj.mdp.solve(model).q_values
        for agent in rl.q_learning, rl.sarsa:
            run = agent(key, env, STEPS)
            assert_close(run.q_values, best, 0.03)
            assert ((run.state.visits > 0) == np.isfinite(best)).all()
        for decay in 0, 0.8:
            values = rl.td(key, env, policy, STEPS, trace_decay=decay).values
            assert_close(values, pj.mdp.evaluate(model, policy), 0.03)


def test_they_do_so_where_short_episodes_mix_with_long_ones():
    moves = np.eye(3)[[[2, 1], [1, 1], [2, 2]]]
    model = pj.mdp.MDP(moves, [[50, 0], [1, 1], [0, 0]], 0.99)
    run = rl.q_learning(KEY, pj.envs.from_mdp(model, [1, 0, 0], max_steps=5), STEPS)
    assert_close(run.q_values, pj.mdp.solve(model).q_values, 0.01)
    model = pj.mdp.MDP([[[0, 0.01, 0.99]], [[0, 0.99, 0.01]], [[0, 0, 1]]], [0, 1, 0], 1)
    values = rl.td(KEY, pj.envs.from_mdp(model, [1, 0, 0]), [0, 0, 0], 4 * STEPS).values
    assert_close(values, np.array([1, 100, 0]), 0.03)


def test_long_traces_do_so_though_they_are_cut_short():
    model, env, policy = random_task(0, max_steps=3, discount=0.99)
    values = rl.td(KEY, env, policy, STEPS, trace_decay=1).values
    assert_close(values, pj.mdp.evaluate(model, policy), 0.03)


@pytest.mark.old_jax
@pytest.mark.parametrize("actions", [3, 20])
def test_sarsa_learns_the_values_of_its_own_exploring(actions):
    model, env, _ = random_task(1, actions=actions)
    run, allowed = rl.sarsa(KEY, env, STEPS, epsilon=0.5), np.isfinite(model.rewards)
    policy = 0.5 * np.eye(actions)[run.policy] + 0.5 * allowed / allowed.sum(1, keepdims=True)
    assert_close(run.q_values, pj.mdp.backup(model, pj.mdp.evaluate(model, policy)), 0.01)


class Logged(pj.envs.Env):
    """Keeps every step in its state, so that a reference can learn from the same ones."""

    inner: pj.envs.Env
    num_actions, num_observations = 3, 6

    def reset(self, key):
        seen, state = self.inner.reset(key)
        return seen, (state, jnp.zeros((300, 4)))

    def step(self, key, state, action):
        seen, following, reward, *flags = self.inner.step(key, state[0], action)
        log = state[1].at[state[0].time].set(jnp.array([state[0].value, action, reward, seen]))
        return seen, (following, log), reward, *flags


@functools.cache
def logged():
    model, *_ = random_task(2)
    return Logged(pj.envs.from_mdp(model.replace(rewards=model.rewards.clip(-1)), np.eye(6)[0]))


def steps_of(run):
    return [(int(s), int(a), r, int(n)) for s, a, r, n in np.asarray(run.state.walker.state[1])]


@pytest.mark.parametrize("agent", [rl.q_learning, rl.sarsa])
def test_each_update_is_the_textbook_one(agent):
    schedule = optax.linear_schedule(0.9, 0.1, 300)
    run = agent(KEY, logged(), 300, discount=0.8, step_size=schedule, epsilon=0.3, initial_values=2)
    steps, q = steps_of(run), np.full((6, 3), 2.0)
    following = [step[1] for step in steps[1:]] + [int(run.state.action)]
    for t, (state, action, reward, reached) in enumerate(steps):
        ahead = q[reached].max() if agent is rl.q_learning else q[reached, following[t]]
        q[state, action] += float(schedule(t)) * (reward + 0.8 * ahead - q[state, action])
    assert_close(run.q_values, q, 1e-5)
    assert_close(run.rewards, np.reshape([step[2] for step in steps], (100, 3)).mean(1), 1e-5)


def test_td_equals_the_online_lambda_return_algorithm():
    policy = np.full((6, 3), 1 / 3)
    run = rl.td(KEY, logged(), policy, 300, discount=0.9, step_size=0.4, trace_decay=0.7)
    steps, ahead, values = steps_of(run), [], np.zeros(6)
    for horizon in range(1, 301):
        ahead.append(values[steps[horizon - 1][3]])
        returns = [ahead[-1]]
        for t in reversed(range(horizon)):
            returns.append(steps[t][2] + 0.9 * (0.3 * ahead[t] + 0.7 * returns[-1]))
        values = np.zeros(6)
        for (state, *_), target in zip(steps, returns[:0:-1], strict=False):
            values[state] += 0.4 * (target - values[state])
    assert_close(run.values, values, 1e-5)


def test_traces_on_a_large_table_reach_the_exact_values():
    rng = np.random.default_rng(0)
    moves = pj.mdp.Sparse(rng.integers(10, size=(2000, 1, 3)), np.full((2000, 1, 3), 1 / 3))
    model, policy = pj.mdp.MDP(moves, rng.random(2000), 0.9), np.zeros(2000, int)
    env = pj.envs.from_mdp(model, (np.arange(2000) < 10) / 10, max_steps=20)
    values = rl.td(KEY, env, policy, 200_000, trace_decay=0.9).values
    assert_close(values[:10], pj.mdp.evaluate(model, policy)[:10], 0.01)


def test_the_random_walk_has_its_known_values_and_favours_middling_traces():
    env, policy, truth = random_walk(), np.zeros(21, int), np.arange(-9, 10) / 10
    run = rl.td(KEY, env, policy, 2 * STEPS)
    np.testing.assert_allclose(run.values[1:-1], truth, atol=0.03)
    assert 2 * STEPS / run.episodes.sum() == pytest.approx(100, rel=0.02)

    def error(key, decay):
        values = rl.td(key, env, policy, 1000, step_size=0.3, trace_decay=decay).values
        return jnp.sqrt(jnp.square(values[1:-1] - truth).mean())

    sweep = jax.vmap(jax.vmap(error, (0, None)), (None, 0))
    none, middling, full = sweep(jax.random.split(KEY, 200), np.array([0, 0.8, 1])).mean(1)
    assert middling < none < 0.547723
    assert middling < full


def test_on_the_cliff_q_learning_finds_the_edge_and_sarsa_earns_more():
    model = pj.mdp.from_gymnasium(gymnasium.make("CliffWalking-v1"), 1)
    env, keys = pj.envs.from_mdp(model, np.arange(49) == 36), jax.random.split(KEY, 20)
    bold, careful = (
        jax.vmap(functools.partial(agent, env=env, num_steps=50_000, step_size=0.5, epsilon=0.1))(
            keys
        )
        for agent in (rl.q_learning, rl.sarsa)
    )
    np.testing.assert_allclose(bold.values[:, 36], -13, atol=1e-3)
    assert rl.evaluate(KEY, env, bold.policy[0], 2).tolist() == [-13, -13]
    assert -55 < np.average(bold.returns[:, 50:], weights=bold.episodes[:, 50:]) < -45
    assert -30 < np.average(careful.returns[:, 50:], weights=careful.episodes[:, 50:]) < -20.708


@pytest.mark.parametrize(("ends", "first"), [(0.0, 2.5), (1.0, 0)])
def test_a_cut_bootstraps_from_the_last_observation_and_an_end_does_not(ends, first):
    class Numbered(Corridor):
        num_observations, terminal = 3, "a name that agents must not read"

        def seen(self, place):
            return place

    env = Numbered(5.0, ends)
    for values in (
        rl.sarsa(KEY, env, 20_000, discount=0.5).values,
        rl.td(KEY, env, [0, 0, 0], 20_000, discount=0.5, trace_decay=0.5).values,
    ):
        np.testing.assert_allclose(values, [first, 2 * first, 10], atol=0.01)


@pytest.mark.parametrize("actions", [4, 20])
def test_ties_are_broken_evenly(actions):
    env = pj.envs.from_mdp(pj.mdp.MDP(np.ones((1, actions, 1)), [0.0], 0.9), [1])
    visits = rl.q_learning(KEY, env, 100_000, epsilon=0).state.visits
    np.testing.assert_allclose(visits, 100_000 / actions, rtol=0.05)


@pytest.mark.old_jax
@pytest.mark.parametrize("name", ["q_learning", "sarsa", "td"])
def test_parts_batches_and_one_run_agree(name):
    _, env, policy = random_task(3, max_steps=7)
    options = {"policy": policy, "trace_decay": 0.5} if name == "td" else {}
    agent = functools.partial(getattr(rl, name), env=env, **options)
    whole = agent(KEY, num_steps=20_022)
    second = agent(KEY, num_steps=10_011, resume=agent(KEY, num_steps=10_011))
    assert_close((second.values, second.state), (whole.values, whole.state), 1e-5)
    assert int(second.steps[-1]) == whole.state.visits.sum() == 20_022
    assert whole.episodes.sum() == 20_022 // 7
    keys = jnp.stack([jax.random.key(1), KEY])
    with jax.checking_leaks():
        batch = jax.vmap(lambda k, d: agent(k, num_steps=20_022, discount=d))(
            keys, np.array([2, 0.9])
        )
    assert_close(jax.tree.map(lambda x: x[1], batch), whole, 1e-5)
    assert np.isnan(batch.values[0]).all()


def test_a_resumed_run_obeys_newly_forbidden_actions():
    model, env, _ = random_task(4)
    first = rl.q_learning(KEY, env, 1000)
    stricter = pj.envs.from_mdp(
        model.replace(rewards=model.rewards.at[:, 1].set(-np.inf)), np.eye(6)[0]
    )
    second = rl.q_learning(KEY, stricter, 1000, resume=first)
    np.testing.assert_array_equal(second.state.visits[:, 1], first.state.visits[:, 1])
    second = rl.td(KEY, env, [2] * 6, 1, resume=(first := rl.td(KEY, env, [1] * 6, 1)))
    assert second.rewards[0] == model.rewards[first.state.walker.observation, 2]


@pytest.mark.usefixtures("float64")
def test_a_run_is_differentiable_in_its_step_size_and_free_of_the_unit():
    model, _, policy = random_task(5)

    @jax.jit
    def total(step_size, unit):
        env = pj.envs.from_mdp(model.replace(rewards=unit * model.rewards.clip(0)), np.eye(6)[0])
        return rl.td(KEY, env, policy, 200, step_size=step_size).values.sum()

    slope, by_unit = jax.grad(total, (0, 1))(0.2, 1.0)
    chex.assert_type(slope, jnp.float64)
    np.testing.assert_allclose(slope, (total(0.20001, 1.0) - total(0.19999, 1.0)) / 2e-5, 1e-6)
    np.testing.assert_allclose(by_unit, 1e20 * total(0.2, 1e-20), 1e-9)


def test_the_curve_fills_periods_without_an_ending(capsys):
    env = pj.envs.from_mdp(pj.mdp.MDP([[[1]]], [2], 0.5), [1], max_steps=25)
    run = rl.q_learning(KEY, env, 60, num_points=6, progress=True)
    assert run.episodes.tolist() == [0, 0, 1, 0, 1, 0]
    assert (run.returns.tolist(), run.rewards.tolist()) == ([50] * 6, [2] * 6)
    assert "6/6" in capsys.readouterr().err
    assert rl.q_learning(KEY, env, 20, num_points=2).returns.tolist() == [20, 40]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_size": 1.5}, "step_size must be from 0 to 1"),
        ({"epsilon": lambda step: 0.5 - step / 50}, "schedule.*left the range"),
        ({"initial_values": [1, 2]}, r"initial_values has shape \(2,\)"),
        ({"env": pj.envs.CartPole()}, "no num_observations"),
        ({"num_steps": 0}, "num_steps must be an integer of at least 1"),
        ({"num_steps": 2**31}, "num_steps must be at most"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        rl.q_learning(KEY, **{"env": random_task(0)[1], "num_steps": 100, **options})
