import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import exploration
from benchmarks.exploration import start_of, totals
from probjax import bayes, envs, mdp, problems, rl
from tests.support import assert_close, compiler_events

KEY = jax.random.key(0)
explore = functools.partial(bayes.explore, max_reward=1)
each_agent = pytest.mark.parametrize("agent", [bayes.psrl, explore], ids=["psrl", "explore"])


def env_of(model, **options):
    return envs.from_mdp(model, start_of(model), **options)


class Arms(envs.Env):
    """A bandit whose one observation is both the start and the end."""

    chances: jax.Array
    shift: int = 0
    num_actions, num_observations = 3, 1

    def reset(self, key):
        return 0, ()

    def step(self, key, state, action):
        return self.shift, state, 1.0 * jax.random.bernoulli(key, self.chances[action]), True, False


@pytest.mark.parametrize("name", ["Chain", "Double-loop", "Grid5", "Grid10", "Maze"])
def test_explore_earns_its_targets_at_one_setting(name):
    model, num_steps, top, num_runs, target = exploration.TASKS[name]
    options = {"num_steps": num_steps, "max_reward": top}
    assert totals(bayes.explore, env_of(model), num_runs // 5, **options).mean() >= target


@pytest.mark.old_jax
def test_psrl_has_less_regret_on_river_swim_than_was_published():
    env = env_of(problems.river_swim())
    regret = 1698.63 - totals(bayes.psrl, env, 200, num_steps=10_000, episode_length=20).mean()
    assert 0 < regret < 68.8
    assert 0 < 4286.22 - totals(bayes.psrl, env, 200, num_steps=10_000).mean() < 106


def test_both_agents_solve_deep_sea_where_epsilon_greedy_finds_nothing():
    env, steps = envs.DeepSea(KEY, 20), 40_000
    for run in bayes.psrl(KEY, env, steps, episode_length=20), explore(KEY, env, steps):
        assert run.rewards[-4000:].sum() / 200 > 0.8
        assert rl.evaluate(KEY, env, run.policy, 1).item() == pytest.approx(0.99)
        assert np.flatnonzero(run.belief.terminal).tolist() == [400]
    assert rl.q_learning(KEY, env, steps, epsilon=0.1).returns.max() <= 0


@each_agent
@pytest.mark.parametrize("size", [3, 5], ids=["dense", "sparse"])
def test_the_belief_holds_exactly_the_steps_that_were_taken(agent, size):
    model = problems.corner_grid(size)
    run = agent(KEY, env_of(model), 5003, episode_length=50)
    chex.assert_shape([run.rewards, run.is_last, run.policy], [(5003,), (5003,), (size**2,)])
    assert np.flatnonzero(run.is_last).tolist() == list(range(49, 5003, 50))
    counts, visits = np.asarray(run.belief.transitions.all_counts()), np.asarray(run.belief.visits)
    assert (counts.sum(-1) == visits).all()
    assert visits.sum() == 5003
    assert visits[-1].sum() == run.rewards.sum()
    moves = model.transitions
    probs = (moves.probs[..., None] * np.eye(size**2)[moves.next_states]).sum(-2)
    assert (counts[probs == 0] == 0).all()
    expected = visits[..., None] * probs
    assert (np.abs(counts - expected) <= 2 + 5 * np.sqrt(expected * (1 - probs))).all()
    # Steps that leave a state are those that reached it, but for the 101 starts and stops.
    assert np.abs(counts.sum((0, 1)) - visits.sum(1)).sum() <= 2 * 101


@each_agent
def test_an_episodic_task_with_costs_is_solved_without_a_forbidden_action(agent):
    world = problems.grid_world("...+\n.#.-\n....")
    rewards = np.repeat(np.asarray(world.rewards)[:, None], 4, 1)
    rewards[7, 2:] = -np.inf
    world = world.replace(rewards=rewards)
    run = agent(KEY, envs.from_mdp(world, np.full(12, 1 / 12)), 20_000)
    assert run.belief.visits[7, 2:].sum() == 0
    assert run.belief.allowed.sum() == 46
    assert mdp.evaluate(world, run.policy)[7] > mdp.solve(world).values[7] - 0.02


@each_agent
def test_plain_jitted_and_vmapped_runs_agree_in_any_unit_of_reward(agent):
    def run(key, unit):
        model = problems.chain(small_reward=0.25 * unit, large_reward=unit)
        options = {"max_reward": unit} if agent is explore else {}
        return agent(key, env_of(model), 500, **options).rewards / unit

    units = np.array([1, 2.0**-30, 2.0**30], np.float32)
    first = run(KEY, units[0])
    with compiler_events() as events:
        others = [run(KEY, unit) for unit in units[1:]]
    assert events == []
    batch = jax.jit(jax.vmap(run, (None, 0)))(KEY, units)
    np.testing.assert_array_equal([*others, *batch], [first] * 5)


@pytest.mark.parametrize("slots", [None, 2])
def test_a_run_goes_on_from_an_earlier_belief(slots):
    env, start = env_of(problems.double_loop()), bayes.prior(9, 2, max_successors=slots)
    first = bayes.explore(KEY, env, 100, max_reward=2, experience=start)
    again = bayes.explore(KEY, env, 100, max_reward=2, experience=first.belief)
    assert (first.rewards.sum(), again.rewards.sum()) == (34, 40)
    assert again.belief.transitions.counts.sum() == 200
    assert bayes.psrl(KEY, env, 100, prior=again.belief).belief.visits.sum() == 300


def test_psrl_uses_known_rewards_of_next_states():
    moves, paid = np.array([[[0.7, 0.3], [0.4, 0.6]]] * 2), np.broadcast_to([0.0, 1], (2, 2, 2))
    prior = bayes.prior(2, 2, memoryless=True, concentration=1, rewards=paid)
    run = bayes.psrl(KEY, env_of(mdp.MDP(moves, paid, 0.9)), 2000, prior=prior)
    assert run.policy.tolist() == [1, 1]
    assert run.belief.visits[:, 0].sum() < 200
    assert_close(bayes.mean(run.belief, 1).transitions[0, 1], moves[0, 1], 0.06)


@each_agent
def test_a_users_environment_gets_a_state_for_its_endings(agent, capsys):
    options = {"progress": True} | ({} if agent is explore else {"reward_range": (0, 1)})
    run = agent(KEY, Arms(jnp.array([0.2, 0.7, 0.4])), 2000, **options)
    assert run.policy.tolist() == [1]
    assert run.belief.terminal.tolist() == [False, True]
    assert run.rewards.mean() > 0.65
    jax.effects_barrier()
    assert "2/2" in capsys.readouterr().err


@each_agent
def test_a_prize_that_is_out_of_reach_in_the_time_allowed_is_given_up(agent):
    model = problems.chain(slip=0, small_reward=0.2, large_reward=1)
    run = agent(KEY, env_of(model, max_steps=4), 4000)
    assert run.rewards.mean() > 0.19
    assert run.policy[0] == 1


@each_agent
def test_a_distant_time_limit_costs_no_learning(agent):
    run = agent(KEY, env_of(problems.river_swim(), max_steps=10**9), 3000)
    assert run.rewards.mean() > 0.3


def test_the_policy_for_a_short_episode_is_not_short_sighted():
    model = mdp.MDP(np.eye(3)[[[2, 1], [2, 2], [2, 2]]], [[1, 0], [1.2, 1.2], [0, 0]], 1)
    assert bayes.psrl(KEY, env_of(model, max_steps=2), 3000).policy[0] == 1


def test_psrl_fears_no_ending_in_an_environment_that_has_none():
    class Endless(Arms):
        def step(self, key, state, action):
            return 0, state, self.chances[action], False, False

    run = bayes.psrl(KEY, Endless(jnp.array([100, 101, 100.5])), 3000, reward_range=(100, 101))
    assert run.rewards.mean() > 100.95


def test_in_float64_the_agents_learn_too():
    with jax.enable_x64():
        env = env_of(problems.river_swim())
        for run in explore(KEY, env, 3000), bayes.psrl(KEY, env, 3000):
            assert run.rewards.dtype == np.float64
            assert run.policy.tolist() == [1] * 6


def test_bad_input_is_refused():
    env, arms = env_of(problems.chain()), Arms(jnp.ones(3))
    with pytest.raises(ValueError, match="needs observations that are indices"):
        explore(KEY, envs.CartPole(), 10)
    with pytest.raises(ValueError, match="leave out episode_length"):
        bayes.psrl(KEY, env, 10, episode_length=10**9)
    with pytest.raises(ValueError, match="needs reward_range"):
        bayes.psrl(KEY, arms, 10)
    with pytest.raises(ValueError, match="2 states: the last is for endings"):
        bayes.psrl(KEY, arms, 10, prior=bayes.prior(1, 3))
    with pytest.raises(ValueError, match="observations in range"):
        explore(KEY, arms.replace(shift=np.array(5)), 10)
    with pytest.raises(ValueError, match="change their unit"):
        explore(KEY, env, 100, max_reward=1e30, discount=0.9)
    with pytest.raises(ValueError, match="discount must be below 1"):
        explore(KEY, env, 100, discount=1)
    with pytest.raises(ValueError, match="max_reward must be finite"):
        explore(KEY, env, 100, max_reward=np.nan, discount=0.9)
    with pytest.raises(ValueError, match="more than max_successors = 1"):
        explore(KEY, env, 100, experience=bayes.prior(5, 2, max_successors=1))
