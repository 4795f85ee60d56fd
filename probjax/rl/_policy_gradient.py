"""REINFORCE, actor-critic and PPO: one update, with three settings."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PRNGKeyArray

from probjax._core.arguments import NON_NEGATIVE, count
from probjax._numerics.closures import opening
from probjax._numerics.linalg import unless_zero
from probjax.envs import Env
from probjax.mdp._dynamics import take
from probjax.rl._arguments import agent, opened_optimizer
from probjax.rl._curve import Training
from probjax.rl._learner import Learner
from probjax.rl._networks import ValueFunction
from probjax.rl._policies import Policy
from probjax.rl._training import Adam, Rollout, Trainer, flat, in_units, value_loss, values_of


class LearnedPolicy(Training):
    """What a policy-gradient agent has learned.

    Attributes:
        policy: call it as `policy(key, observation)`.
        value_function: the critic. Call it on an observation.
    """

    policy: Policy
    value_function: ValueFunction


with_opened_optimizer = opening(opened_optimizer("policy"), always=True)


@with_opened_optimizer
@agent(LearnedPolicy, entropy_bonus=NON_NEGATIVE)
def reinforce(
    key: PRNGKeyArray,
    env: Env,
    num_steps: int,
    *,
    discount: float | Array | None = None,
    step_size: float | Array | None = None,
    optimizer: Any = None,
    network: Any = None,
    value_network: Any = None,
    entropy_bonus: float | Array = 0.01,
    num_envs: int = 4,
    rollout_length: int = 512,
    planned_steps: int | None = None,
    resume: LearnedPolicy | None = None,
    num_points: int = 100,
    progress: bool = False,
) -> LearnedPolicy:
    """Follow the gradient of log probabilities times returns, less a learned baseline.

    Returns are those observed (Williams, 1992). The baseline completes only the episodes that a
    time limit or the rollout's end cuts short.
    """
    trainer = Trainer.of(locals(), Adam(step_size=3e-3))
    learner = trainer.start("policy", network, value_network)
    return _ascend("reinforce", trainer, learner, 1.0, entropy_bonus)


@with_opened_optimizer
@agent(LearnedPolicy, entropy_bonus=NON_NEGATIVE)
def actor_critic(
    key: PRNGKeyArray,
    env: Env,
    num_steps: int,
    *,
    discount: float | Array | None = None,
    step_size: float | Array | None = None,
    optimizer: Any = None,
    network: Any = None,
    value_network: Any = None,
    trace_decay: float | Array = 0.97,
    entropy_bonus: float | Array = 0.01,
    num_envs: int = 8,
    rollout_length: int = 32,
    planned_steps: int | None = None,
    resume: LearnedPolicy | None = None,
    num_points: int = 100,
    progress: bool = False,
) -> LearnedPolicy:
    """Advantage actor-critic: one gradient step for each short rollout, on `gae`'s advantages."""
    trainer = Trainer.of(locals(), Adam(step_size=3e-3))
    learner = trainer.start("policy", network, value_network)
    return _ascend("actor_critic", trainer, learner, trace_decay, entropy_bonus)


@with_opened_optimizer
@agent(
    LearnedPolicy,
    entropy_bonus=NON_NEGATIVE,
    clip=NON_NEGATIVE,
    num_epochs=count(1),
    num_minibatches=count(1),
)
def ppo(
    key: PRNGKeyArray,
    env: Env,
    num_steps: int,
    *,
    discount: float | Array | None = None,
    step_size: float | Array | None = None,
    optimizer: Any = None,
    network: Any = None,
    value_network: Any = None,
    trace_decay: float | Array = 0.95,
    entropy_bonus: float | Array = 0.01,
    clip: float | Array = 0.2,
    num_epochs: int = 4,
    num_minibatches: int = 8,
    num_envs: int = 16,
    rollout_length: int = 128,
    planned_steps: int | None = None,
    resume: LearnedPolicy | None = None,
    num_points: int = 100,
    progress: bool = False,
) -> LearnedPolicy:
    """Proximal policy optimisation (Schulman et al., 2017): many steps for each rollout, with no
    gain from changing an action's probability by more than the share `clip`.

    >>> import probjax as pj
    >>> env = pj.envs.CartPole()
    >>> run = ppo(jax.random.key(0), env, 100_000)
    >>> bool(pj.rl.evaluate(jax.random.key(1), env, run.policy, 100).mean() > 400)
    True
    """
    trainer = Trainer.of(locals(), Adam(step_size=2e-3))
    learner = trainer.start("policy", network, value_network)
    reuse = clip, num_epochs, min(num_minibatches, trainer.batch_size)
    return _ascend("ppo", trainer, learner, trace_decay, entropy_bonus, reuse)


def _ascend(
    name: str,
    trainer: Trainer,
    learner: Any,
    trace_decay: Any,
    entropy_bonus: Any,
    reuse: tuple[Any, int, int] | None = None,
) -> LearnedPolicy:
    """`reuse` is PPO's clip, and its numbers of epochs and minibatches."""
    clip, num_epochs, num_minibatches = reuse or (None, 0, 0)

    def loss(learner: Any, batch: Any) -> Array:
        inputs, choices, advantages, old, critic_inputs, outputs = batch
        log_probs, entropies = jax.vmap(learner.policy.score)(inputs, choices)
        gains = log_probs * advantages
        if clip is not None:
            ratios = jnp.exp(log_probs - old)
            is_enough = jnp.where(advantages > 0, ratios > 1 + clip, ratios < 1 - clip)
            gains = jnp.where(is_enough, 0, ratios * advantages)
        gain = (gains + entropy_bonus * entropies).mean()
        return value_loss(learner.critic, critic_inputs, outputs) - gain

    def update(learner: Any, words: Array) -> tuple[Learner, Rollout]:
        rollout = trainer.roll_out(learner, learner.policy.actor(), words)
        learner = trainer.rescaled(learner, rollout.steps)
        targets = trainer.targets(learner.critic, rollout.steps, trace_decay)
        errors = flat(targets - values_of(learner.critic, rollout.steps.observations))
        learner = trainer.levelled(learner, errors, trainer.is_endless(rollout.steps))
        policy, critic, steps = learner.policy, learner.critic, flat(rollout.steps)
        inputs = jax.vmap(policy.network.inputs)(steps.observations)
        batch = (
            inputs,
            steps.actions,
            _standardized(errors),
            None if reuse is None else jax.vmap(policy.score)(inputs, steps.actions)[0],
            jax.vmap(critic.network.inputs)(steps.observations),
            in_units(critic, flat(targets)),
        )
        if reuse is None:
            return trainer.descend_once(learner, loss, batch), rollout
        rows = _minibatches(words[-1].ravel(), num_epochs, num_minibatches)
        return trainer.descend_on_rows(learner, loss, batch, rows), rollout

    fields = trainer.run(name, learner, update, learner.policy.actor(), int(reuse is not None))
    return LearnedPolicy(
        **fields, policy=fields["state"].policy, value_function=fields["state"].critic
    )


def _standardized(errors: Array) -> Array:
    centred = errors - errors.mean()
    return centred * unless_zero(lax.rsqrt, jnp.square(centred).mean())


def _minibatches(words: Array, num_epochs: int, number: int) -> Array:
    """The rows of each epoch's minibatches. What is left over is left out of that epoch.

    Sorting is slow, so there is one shuffle, which each epoch walks through with its own stride.
    """
    size = len(words)
    # With the row in a word's low bits, one array is sorted and not two.
    mask, places = np.uint32(2 ** (size - 1).bit_length() - 1), jnp.arange(size, dtype=jnp.uint32)
    shuffled = (lax.sort(words & ~mask | places, is_stable=False) & mask).astype(jnp.int32)
    coprime = (stride for stride in itertools.count(number) if math.gcd(stride, size) == 1)
    strides = np.fromiter(coprime, np.uint32, num_epochs)[:, None]
    return take(shuffled, places[: size - size % number] * strides % size).reshape(
        -1, size // number
    )
