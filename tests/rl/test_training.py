"""What the agents with networks promise besides learning."""

import functools
import re

import chex
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import probjax as pj
from probjax import rl
from tests.rl.problems import KEY, random_task
from tests.support import assert_close, assert_fit_for_a_gpu, compiler_events, for_cuda

CART, PENDULUM = pj.envs.CartPole(), pj.envs.Pendulum()
SMALL = {"num_envs": 4, "rollout_length": 16}
AGENTS = {
    "ppo": functools.partial(rl.ppo, env=PENDULUM, **SMALL),
    "dqn": functools.partial(rl.dqn, env=CART, buffer_size=100, **SMALL),
    "pathwise": functools.partial(rl.pathwise, env=PENDULUM, **SMALL),
    "td": functools.partial(rl.td, env=CART, policy=lambda key, x: x[2] > 0, **SMALL),
}


@pytest.mark.parametrize("name", AGENTS)
def test_a_run_in_two_parts_equals_the_whole(name):
    agent = functools.partial(AGENTS[name], KEY, planned_steps=256)
    second = agent(num_steps=128, resume=agent(num_steps=128))
    assert_close(second.state, agent(num_steps=256).state, 1e-4)
    assert second.steps.tolist() == [192, 256]


@pytest.mark.parametrize("name", [*AGENTS, "sarsa"])
def test_memory_does_not_grow_with_the_steps(name):
    agent = AGENTS.get(name) or functools.partial(rl.sarsa, env=random_task(0)[1])

    def text(num_steps):
        return for_cuda(functools.partial(agent, num_steps=num_steps), KEY)

    short, long = text(1_024_000), text(1_024_000_000)
    assert sorted(set(re.findall("tensor<.*?>", short))) == sorted(
        set(re.findall("tensor<.*?>", long))
    )


def test_a_network_multiplies_in_tf32_only_if_asked():
    def text(**options):
        network = rl.MLP(**options)
        return for_cuda(network.apply, network.init(KEY, jnp.ones(3)), jnp.ones(3))

    assert_fit_for_a_gpu(text())
    assert "HIGHEST" not in text(precision="tensorfloat32")
    with pytest.raises(ValueError, match="precision must be one of"):
        rl.MLP(precision="low")


@pytest.mark.old_jax
def test_a_sweep_over_seeds_optimisers_and_worlds_equals_its_single_runs():
    def train(key, rate, length):
        env = pj.envs.CartPole(half_length=length)
        run = rl.actor_critic(key, env, 256, optimizer=optax.adam(rate), **SMALL)
        return run.policy.network.params, rl.evaluate(key, env, run.policy, 5)

    members = jax.random.split(KEY, 3), jnp.array([1e-3, 1e-2, 1e-3]), jnp.array([0.5, 1, -1])
    with jax.checking_leaks():
        batch = jax.vmap(train)(*members)
    for i in range(2):
        assert_close(
            jax.tree.map(lambda x, i=i: x[i], batch), train(*(x[i] for x in members)), 1e-3
        )
    assert all(np.isnan(x[2]).all() for x in jax.tree.leaves(batch))


def test_an_equinox_module_is_trained_and_a_second_call_compiles_nothing():
    def train(seed):
        module = equinox.nn.MLP(4, 2, 32, 1, jax.nn.tanh, key=jax.random.key(seed))
        with compiler_events() as events:
            run = rl.ppo(KEY, CART, 60_000, network=module, optimizer=optax.adamw(3e-3))
        return run, [event for event in events if "trace" not in event]

    (run, first), (_, second) = train(0), train(1)
    assert (len(first) > 0, second) == (True, [])
    module = run.policy.network.whole()
    assert isinstance(module, equinox.nn.MLP)
    assert rl.evaluate(KEY, CART, lambda key, x: module(x).argmax(), 20).mean() > 400


class InUnits(pj.envs.Env):
    """The pendulum, with a dictionary for an observation."""

    units: jax.Array

    @property
    def action_bounds(self):
        return -2 * self.units[0], 2 * self.units[0]

    def reset(self, key):
        observation, state = PENDULUM.reset(key)
        return self.seen(observation), state

    def step(self, key, state, action):
        observation, state, reward, *flags = PENDULUM.step(key, state, action / self.units[0])
        return self.seen(observation), state, reward * self.units[1], *flags

    def seen(self, x):
        return {"place": x[:2], "speed": x[2] * self.units[2], "constant": 0.1 * self.units[2]}


@pytest.mark.parametrize("agent", [rl.ppo, rl.pathwise])
def test_units_change_nothing(agent):
    def learned(units):
        env = InUnits(jnp.array(units))
        run, seen = agent(KEY, env, 640, **SMALL), env.reset(KEY)[0]
        return run.policy(KEY, seen) / units[0], run.value_function(seen) / units[1]

    assert_close(learned([2.0**-20, 2.0**30, 2.0**-25]), learned([1.0, 1, 1]), 1e-4)


class Bounded(pj.envs.Env):
    """One step, which pays for being near a target that only the last coordinate can reach."""

    action_bounds = np.array([-1, 1, -np.inf, -np.inf]), np.array([3, np.inf, -1, np.inf])

    def reset(self, key):
        return 0.0, ()

    def step(self, key, state, action):
        return 0.0, state, -jnp.square(action - jnp.array([4, 0, 0, 2])).sum(), True, False


@pytest.mark.usefixtures("float64")
def test_actions_stay_within_their_bounds(capsys):
    run = rl.actor_critic(KEY, Bounded(), 100_000, step_size=0.03, num_points=5, progress=True)
    actions, (low, high) = (
        rl.rollout(KEY, Bounded(), run.policy, 100).actions,
        Bounded.action_bounds,
    )
    chex.assert_type(actions, jnp.float64)
    assert ((low <= actions) & (actions <= high)).all()
    np.testing.assert_allclose(run.policy.greedy()(KEY, 0), [3, 1, -1, 2], atol=0.1)
    assert "5/5" in capsys.readouterr().err


def test_a_run_that_diverges_warns_and_its_policy_refuses_to_act():
    with pytest.warns(pj.ConvergenceWarning, match="no longer finite"):
        run = rl.actor_critic(KEY, CART, 640, optimizer=optax.sgd(1e30), **SMALL)
    with pytest.raises(ValueError, match="not finite"):
        run.policy(KEY, np.zeros(4))
    with pytest.raises(ValueError, match="policy must be finite"):
        rl.evaluate(KEY, CART, run.policy, 2)


@functools.cache
def earlier():
    return AGENTS["ppo"](KEY, num_steps=128, planned_steps=256)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"network": (lambda k, x: x, jnp.multiply)}, ValueError, r"returns shape \(3,\)"),
        (lambda: {"network": jnp.tanh}, TypeError, "network must be"),
        (lambda: {"optimizer": 0.1}, TypeError, "optimizer must be"),
        (lambda: {"optimizer": optax.sgd(1), "step_size": 1}, ValueError, "one or the other"),
        (lambda: {"resume": earlier(), "num_envs": 2}, ValueError, "num_envs must be 4"),
        (lambda: {"resume": earlier(), "env": CART}, ValueError, "another kind of environment"),
        (lambda: {"resume": earlier(), "optimizer": optax.sgd(1)}, ValueError, "run to resume"),
        (lambda: {"env": pj.envs.Pendulum(mass=0)}, ValueError, "env.mass must be positive"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        AGENTS["ppo"](KEY, num_steps=128, **options())


def test_a_resumed_policy_takes_the_new_bounds():
    env = pj.envs.Pendulum(max_torque=0.5)
    run = AGENTS["ppo"](KEY, env=env, num_steps=128, planned_steps=256, resume=earlier())
    assert run.policy.high.tolist() == [0.5]


def test_a_policy_checks_what_it_is_shown():
    with pytest.raises(ValueError, match=r"observation has shape \(4,\)"):
        earlier().policy(KEY, np.zeros(4))
    with pytest.raises(ValueError, match=r"batch of shape \(2,\)"):
        jax.tree.map(lambda x: jnp.stack([x, x]), earlier().policy)(KEY, np.zeros(3))
    with pytest.raises(ValueError, match="was learned for"):
        rl.evaluate(KEY, CART, earlier().policy, 2)
