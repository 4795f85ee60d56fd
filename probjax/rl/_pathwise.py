"""Policy gradients taken through differentiable dynamics."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PRNGKeyArray

from probjax._core.kernel import raise_unless
from probjax._numerics.linalg import unless_zero
from probjax.envs import Env
from probjax.rl._arguments import agent
from probjax.rl._learner import Learner
from probjax.rl._mlp import flattened
from probjax.rl._policy_gradient import LearnedPolicy, with_opened_optimizer
from probjax.rl._training import Adam, Rollout, Trainer, flat, in_units, values_of
from probjax.rl._walking import Trajectory, Walker, stepper

# At the start of a run: the actions' noise, and the critic's share in each step of the returns.
_NOISE, _CRITIC_SHARE = 0.6, 0.1
# Rollouts are small, and an unstable system runs away until it is under control.
_SCALING_WEIGHT = 0.02
# In units of their running size. A rollout with larger rewards counts for less, in proportion.
_USUAL_REWARDS = 30
# Where tanh is flat no gradient brings a choice back, so beyond this it pays a small penalty.
_STEEP, _PENALTY = 1.5, 0.02


@with_opened_optimizer
@agent(LearnedPolicy)
def pathwise(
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
    num_envs: int = 4,
    rollout_length: int = 48,
    planned_steps: int | None = None,
    resume: LearnedPolicy | None = None,
    num_points: int = 100,
    progress: bool = False,
) -> LearnedPolicy:
    """Differentiate the return of short rollouts through `env.step`, with a critic for the rest.

    Actions are continuous. They are noisy in training, but the policy returned is not.
    """
    # These gradients are skewed, so that clipping them often would move the optimum.
    trainer = Trainer.of(locals(), Adam(step_size=6e-3, annealing=2, largest_gradient=30))
    if trainer.simulator.num_actions is not None:
        raise ValueError("pathwise needs continuous actions, but env has num_actions: use ppo")
    learner: Any = trainer.start("policy", network, value_network)
    if not trainer.simulator.is_trusted:
        raise_unless(
            ~_stops_derivatives(trainer, learner),
            "pathwise needs an env whose next state can be differentiated by the action",
        )

    def update(learner: Any, words: Array) -> tuple[Learner, Rollout]:
        log_std = jnp.log(_NOISE * jnp.sqrt(trainer.remaining(learner)))
        policy = learner.policy.replace(log_std=jnp.full_like(learner.policy.log_std, log_std))
        slopes, rollout = _action_slopes(trainer, learner.replace(policy=policy), words)
        steps = rollout.steps
        learner = trainer.rescaled(learner, steps, _SCALING_WEIGHT)
        unit = unless_zero(lax.rsqrt, learner.reward_power)
        wildness = unit * jnp.abs(steps.rewards).max(0) / _USUAL_REWARDS
        trust = jnp.broadcast_to(1 / jnp.maximum(wildness, 1), steps.rewards.shape)
        targets = trainer.targets(learner.critic, steps, trace_decay)
        errors = targets - values_of(learner.critic, steps.observations)
        learner = trainer.levelled(learner, trust * (trust * errors), trainer.is_endless(steps))
        slopes *= (unit * trust * _foresight(steps))[..., None]
        batch = steps.observations, slopes, in_units(learner.critic, targets), trust
        return trainer.descend_once(learner, _loss, flat(batch)), rollout

    fields = trainer.run("pathwise", learner, update, learner.policy.actor())
    learner = fields["state"]
    return LearnedPolicy(**fields, policy=learner.policy.greedy(), value_function=learner.critic)


def _loss(learner: Any, batch: Any) -> Array:
    observations, slopes, wanted, trust = batch
    policy, networks = learner.policy, (learner.policy.network, learner.critic.network)
    choices, values = jax.vmap(lambda x: [n.outputs(n.inputs(x)) for n in networks])(observations)
    is_bounded = jnp.isfinite(policy.high - policy.low).ravel()
    excess = jnp.where(is_bounded, jnp.maximum(jnp.abs(choices) - _STEEP, 0), 0)
    gains = (slopes * choices - _PENALTY * jnp.square(excess)).sum(1)
    return (0.5 * jnp.square(trust * (values[:, 0] - wanted)) - gains).mean()


def _action_slopes(trainer: Trainer, learner: Any, words: Array) -> tuple[Array, Rollout]:
    """The derivative of the return by each step's choice, and the rollout.

    The critic smooths these at first. Its share fades, and with it the bias that it brings.
    """
    actor, decay = learner.policy.actor(), 1 - _CRITIC_SHARE * trainer.remaining(learner) ** 2

    def nudged(walker: Walker, inputs: tuple[Array, Array]) -> tuple[Walker, Any]:
        own = actor._replace(choose=lambda *given: actor.choose(*given) + inputs[1])
        return stepper(trainer.simulator, own)(walker, inputs[0])

    def total(nudges: Array) -> tuple[Array, Rollout]:
        inputs = words.swapaxes(0, 1), nudges
        walkers, (steps, earned) = lax.scan(jax.vmap(nudged, (0, (1, 0))), learner.walkers, inputs)
        is_first = jnp.roll(steps.is_last, 1, 0).at[0].set(True)
        returns = trainer.targets(learner.critic, steps, decay)
        return jnp.where(is_first, returns, 0).sum(), Rollout(walkers, steps, earned)

    nudges = jnp.zeros((*words.shape[1:], actor.num_words), trainer.dtype)
    return jax.grad(total, has_aux=True)(nudges)


def _foresight(steps: Trajectory) -> Array:
    """A weight for each step that falls to 0 towards a cut, where the critic must stand in.

    Any positive weights have the same optimum, and these keep the critic's errors out of it.
    """
    length = len(steps.rewards)
    times = jnp.arange(length, dtype=jnp.int32)[:, None]
    ends = jnp.where(steps.terminated, 2 * length, jnp.where(steps.truncated, times, length - 1))
    nearest = lax.cummin(jnp.where(steps.is_last, times, length - 1), 0, reverse=True)
    ahead = jnp.take_along_axis(ends, nearest, 0) + 1 - times
    return jnp.square(jnp.minimum(ahead.astype(steps.rewards.dtype) / length, 1))


def _stops_derivatives(trainer: Trainer, learner: Any) -> Array:
    """Whether actions move the next observation, and yet it has no derivative, as in gymnax."""
    simulator, perform = trainer.simulator, learner.policy.actor().perform
    choice = jnp.full(learner.policy.low.size, 0.1, trainer.dtype)
    words = jnp.zeros(simulator.num_words[1], jnp.uint32)

    def seen(choice: Array) -> Array:
        move = jax.vmap(lambda state: simulator.move(words, state, perform(choice))[0])
        return flattened(move(learner.walkers.state))

    here, slope = jax.jvp(seen, (choice,), (choice,))
    return (here != seen(2 * choice)).any() & (slope == 0).all()
