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
from probjax.rl._policy_gradient import LearnedPolicy, with_opened_optimizer
from probjax.rl._training import Rollout, Trainer, flat, in_units, value_loss, values_of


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
    num_envs: int = 16,
    rollout_length: int = 16,
    planned_steps: int | None = None,
    resume: LearnedPolicy | None = None,
    num_points: int = 100,
    progress: bool = False,
) -> LearnedPolicy:
    """Differentiate the return of short rollouts through `env.step`, with a critic for the rest.

    Actions are continuous. They are noisy in training, but the policy returned is not.
    """
    trainer = Trainer.of(locals(), step_size=4e-3)
    if trainer.simulator.num_actions is not None:
        raise ValueError("pathwise needs continuous actions, but env has num_actions: use ppo")
    learner: Any = trainer.start("policy", network, value_network)
    if not trainer.simulator.is_trusted:
        raise_unless(
            _passes_derivatives(trainer, learner),
            "pathwise needs an env whose next state can be differentiated by the action",
        )

    def update(learner: Any, words: Array) -> tuple[Learner, Rollout]:
        def mean_return(weights: dict[str, Any]) -> tuple[Array, Rollout]:
            policy: Any = learner.with_weights(learner.weights | weights).policy
            rollout = trainer.roll_out(learner, policy.actor(), words)
            is_first = jnp.roll(rollout.steps.is_last, 1, 0).at[0].set(True)
            returns = trainer.targets(learner.critic, rollout.steps, 1.0)
            return jnp.where(is_first, returns, 0).mean(), rollout

        own = {name: value for name, value in learner.weights.items() if name != "value"}
        ascent, rollout = jax.grad(mean_return, has_aux=True)(own)
        learner = trainer.rescaled(learner, rollout.steps)
        targets = trainer.targets(learner.critic, rollout.steps, trace_decay)
        errors = targets - values_of(learner.critic, rollout.steps.observations)
        learner = trainer.levelled(learner, errors)
        inputs = jax.vmap(learner.critic.network.inputs)(flat(rollout.steps.observations))
        outputs = in_units(learner.critic, flat(targets))

        def critic_loss(params: Any) -> Array:
            critic = learner.with_weights(learner.weights | {"value": params}).critic
            return value_loss(critic, inputs, outputs)

        unit = unless_zero(lax.rsqrt, learner.reward_power)
        gradient = jax.tree.map(lambda x: -unit * x, ascent)
        gradient["value"] = jax.grad(critic_loss)(learner.weights["value"])
        weights, state = trainer.stepped(
            learner, learner.weights, learner.optimizer_state, gradient
        )
        return learner.with_weights(weights).replace(optimizer_state=state), rollout

    fields = trainer.run("pathwise", learner, update, learner.policy.actor())
    learner = fields["state"]
    return LearnedPolicy(**fields, policy=learner.policy.greedy(), value_function=learner.critic)


def _passes_derivatives(trainer: Trainer, learner: Any) -> Array:
    """Whether a middling action moves some state, or ends its episode. gymnax's do neither."""
    simulator = trainer.simulator
    action = learner.policy.actor().perform(jnp.full(learner.policy.low.size, 0.1, trainer.dtype))
    words = jnp.zeros(simulator.num_words[1], jnp.uint32)

    def moves(state: Any) -> Array:
        step, change = jax.jvp(
            lambda a: simulator.move(words, state, a), (action,), (jnp.ones_like(action),)
        )
        floats = [x for x in jax.tree.leaves(change[:2]) if x.dtype != jax.dtypes.float0]
        return jnp.array([step[3], *((x != 0).any() for x in floats)]).any()

    return jax.vmap(moves)(learner.walkers.state).any()
