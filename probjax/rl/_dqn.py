"""Deep Q-learning from replayed steps."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PRNGKeyArray

from probjax._core.arguments import FRACTION, count
from probjax._core.pytree import Pytree
from probjax._numerics.closures import opening
from probjax._numerics.words import below, uniform
from probjax.envs import Env
from probjax.rl._arguments import agent, opened_optimizer
from probjax.rl._curve import Training
from probjax.rl._learner import Learner
from probjax.rl._networks import ValueFunction
from probjax.rl._policies import DiscretePolicy
from probjax.rl._table_loop import RATE
from probjax.rl._training import Adam, Rollout, Trainer, flat, in_units
from probjax.rl._walking import Actor, Trajectory

# By default epsilon falls from 1 to its last value over the first part of the run.
_LAST_EPSILON, _EXPLORING_SHARE = 0.05, 0.2


class LearnedActionValues(Training):
    """What DQN has learned.

    Attributes:
        policy: the greedy one. Call it as `policy(key, observation)`.
        q_function: call it on an observation for the value of each action, allowed or not.
    """

    policy: DiscretePolicy
    q_function: ValueFunction


class Replay(Pytree):
    """The latest steps, and the slowly moving weights that the targets use."""

    steps: Trajectory
    target_params: Any


@opening(opened_optimizer("action values"), always=True)
@agent(
    LearnedActionValues,
    epsilon=RATE,
    target_step_size=FRACTION,
    buffer_size=count(1),
    batch_size=count(1),
    num_updates=count(1),
)
def dqn(
    key: PRNGKeyArray,
    env: Env,
    num_steps: int,
    *,
    discount: float | Array | None = None,
    step_size: float | Array | None = None,
    optimizer: Any = None,
    network: Any = None,
    epsilon: float | Array | Callable[[Array], Array] | None = None,
    target_step_size: float | Array = 0.2,
    buffer_size: int = 65_536,
    batch_size: int = 128,
    num_updates: int = 8,
    num_envs: int = 8,
    rollout_length: int = 16,
    planned_steps: int | None = None,
    resume: LearnedActionValues | None = None,
    num_points: int = 100,
    progress: bool = False,
) -> LearnedActionValues:
    """Q-learning with a network, a replay buffer and double-Q targets (van Hasselt et al., 2016).

    Each rollout is followed by `num_updates` steps on batches from the buffer. Then the target
    network moves the share `target_step_size` of the way to the learned one.
    """
    trainer = Trainer.of(locals(), Adam(step_size=2e-3))
    learner, simulator = trainer.start("action values", network), trainer.simulator
    num_actions = simulator.require_actions("dqn")
    num_draws = num_updates * batch_size
    num_spare_words = -(-num_draws // trainer.batch_size)

    def policy_of(critic: ValueFunction) -> DiscretePolicy:
        return DiscretePolicy(critic.network, simulator.allowed, is_greedy=True)

    def actor_of(learner: Learner) -> Actor:
        policy, rate = policy_of(learner.critic), epsilon
        if rate is None:
            explored = (1 - trainer.remaining(learner)) / _EXPLORING_SHARE
            rate = jnp.maximum(1 - explored, _LAST_EPSILON)
        rate = rate(learner.steps) if callable(rate) else rate

        def choose(words: Array, observation: Any) -> Array:
            values = policy.logits(policy.network.inputs(observation))
            explores = uniform(words[0], values.dtype) < rate
            is_candidate = jnp.where(explores, values != -jnp.inf, values == values.max())
            return jnp.where(is_candidate, words[1:] | 1, 0).argmax().astype(jnp.int32)

        return Actor(1 + num_actions, choose)

    def loss(learner: Learner, step: Trajectory) -> Array:
        critic = learner.critic
        frozen, network = lax.stop_gradient(critic), critic.network
        best = policy_of(frozen).actor().choose(jnp.zeros(0), step.next_observations)
        target = frozen.replace(network=network.replace(params=learner.memory.target_params))
        ahead = _of_action(target.at(step.next_observations), best)
        wanted = in_units(
            critic, step.rewards + jnp.where(step.terminated, 0, trainer.discount * ahead)
        )
        outputs = network.outputs(network.inputs(step.observations))
        return 0.5 * jnp.square(_of_action(outputs, step.actions) - wanted)

    def batch_loss(learner: Learner, batch: Trajectory) -> Array:
        return jax.vmap(functools.partial(loss, learner))(batch).mean()

    def update(learner: Learner, words: Array) -> tuple[Learner, Rollout]:
        rollout = trainer.roll_out(learner, actor_of(learner), words)
        target = learner.critic.network.replace(params=learner.memory.target_params)
        learner = trainer.rescaled(learner, rollout.steps)
        target = target.with_moments(learner.critic.network.moments)
        places = (learner.steps + jnp.arange(trainer.batch_size, dtype=jnp.int32)) % capacity
        stored = jax.tree.map(
            lambda old, new: old.at[places].set(new), learner.memory.steps, flat(rollout.steps)
        )
        learner = learner.replace(memory=Replay(stored, target.params))
        draws = words[-num_spare_words:].ravel()[:num_draws].reshape(num_updates, batch_size)
        rows = below(draws, jnp.minimum(learner.steps + trainer.batch_size, capacity))
        learner = trainer.descend_on_rows(learner, batch_loss, stored, rows)
        target_params = jax.tree.map(
            lambda old, new: old + target_step_size * (new - old),
            learner.memory.target_params,
            learner.critic.network.params,
        )
        return learner.replace(memory=Replay(stored, target_params)), rollout

    if resume is None:
        learner = learner.replace(memory=_empty_replay(learner, buffer_size))
    capacity = len(learner.memory.steps.rewards)
    if capacity < trainer.batch_size:
        raise ValueError(f"buffer_size must hold a rollout, of {trainer.batch_size} steps")
    fields = trainer.run("dqn", learner, update, actor_of(learner), num_spare_words)
    critic = fields["state"].critic
    return LearnedActionValues(**fields, policy=policy_of(critic), q_function=critic)


def _of_action(values: Array, action: Array) -> Array:
    return jnp.where(jnp.arange(len(values)) == action, values, 0).sum()


def _empty_replay(learner: Learner, size: int) -> Replay:
    seen = jax.tree.map(
        lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), learner.walkers.observation
    )
    rewards, flags = jnp.zeros(size, learner.walkers.earned.dtype), jnp.zeros(size, bool)
    steps = Trajectory(seen, jnp.zeros(size, jnp.int32), rewards, seen, flags, flags)
    return Replay(steps, learner.critic.network.params)
