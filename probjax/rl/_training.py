"""The training loop of the agents with networks: roll out, then step the optimiser."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PRNGKeyArray

from probjax._core.kernel import raise_unless, warn_unless
from probjax._numerics.words import seed_of, words_at
from probjax.mdp._dynamics import take
from probjax.rl._blueprints import Blueprint
from probjax.rl._curve import Schedule, Tally
from probjax.rl._learner import Learner, Role
from probjax.rl._networks import ValueFunction, is_finite
from probjax.rl._returns import returns_along
from probjax.rl._scales import followed, limited
from probjax.rl._simulator import UNSOUND, Simulator
from probjax.rl._walking import Actor, Trajectory, Walker, walk_many, words_per_step

# The weight of a rollout in the running scales, and in the values' level, at the start of a run.
_RESCALING, _LEVELLING = 0.1, 0.5
_LONGEST_HORIZON = 100


class Adam(NamedTuple):
    """The default optimiser. Its step falls like (the share of the run to come) ** `annealing`."""

    step_size: Any
    annealing: int = 1
    largest_gradient: float = 1.0


class Rollout(NamedTuple):
    """Steps [T, N], what their episodes had earned by each, and where the walkers ended up."""

    walkers: Walker
    steps: Trajectory
    earned: Array


@dataclasses.dataclass
class Trainer:
    """The options that these agents share, and the steps from which each builds its update."""

    key: PRNGKeyArray
    env: Any
    num_steps: int
    discount: Any
    optimizer: Any
    num_envs: int
    rollout_length: int
    planned_steps: int | None
    resume: Any
    num_points: int
    progress: bool
    adam: Adam

    @classmethod
    def of(cls, arguments: dict[str, Any], adam: Adam) -> Trainer:
        """From an agent's arguments, and its default optimiser."""
        if arguments["step_size"] is not None:
            if arguments["optimizer"] is not None:
                raise ValueError("step_size is for the default optimizer: give one or the other")
            adam = adam._replace(step_size=arguments["step_size"])
        given = {**arguments, "adam": adam}
        return cls(**{field.name: given[field.name] for field in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        self.simulator, self.dtype = Simulator(self.env), self.discount.dtype
        self.rollout_length = min(self.rollout_length, max(self.num_steps // self.num_envs, 1))
        self.batch_size = self.num_envs * self.rollout_length
        self.num_steps = max(self.num_steps // self.batch_size, 1) * self.batch_size
        self._last_step: Any = None

    def start(self, role: Role, *networks: Blueprint) -> Learner:
        """A new learner, or the one to resume."""
        self.simulator.gives_up = role != "values"
        if self.resume is None:
            learner = Learner.start(
                self.key, self.simulator, role, networks, self.num_envs, self.dtype
            )
            learner = learner.replace(optimizer_state=self._transform().init(learner.weights))
        else:
            learner = self.resume.state.moved_to(self.simulator)
            wanted = jax.eval_shape(self._transform().init, learner.weights)
            if jax.tree.structure(wanted) != jax.tree.structure(learner.optimizer_state):
                raise ValueError("optimizer must be of the kind that the run to resume had")
        self._last_step = learner.steps + self.num_steps
        if self.planned_steps is not None:
            message = "planned_steps is {0:,}, but this run ends at step {1:,}"
            fits = self._last_step <= max(self.planned_steps, self.batch_size)
            raise_unless(fits, message, self.planned_steps, self._last_step)
            self._last_step = self.planned_steps
        return learner

    def remaining(self, learner: Learner) -> Array:
        """The share of the run that is still to come."""
        return (self._last_step - learner.steps).astype(self.dtype) / self._last_step

    def roll_out(self, learner: Learner, actor: Actor, words: Array) -> Rollout:
        walkers, (steps, earned) = walk_many(self.simulator, actor, learner.walkers, words)
        return Rollout(walkers, steps, earned)

    def rescaled(
        self, learner: Learner, steps: Trajectory, weight: Any = _RESCALING, has_offset: bool = True
    ) -> Learner:
        """The learner, with the scales of its inputs and values brought up to date."""
        weight *= self.remaining(learner)
        learner = learner.having_seen(flat(steps.observations), weight)
        seen = jnp.square(lax.stop_gradient(steps.rewards)).mean()
        power = followed(learner.reward_power, seen, weight)
        # Values grow with the horizon, and their differences with its root.
        horizon = 1 / jnp.maximum(1 - lax.stop_gradient(self.discount), 1 / _LONGEST_HORIZON)
        scale = jnp.sqrt(power) * (jnp.sqrt(horizon) if has_offset else horizon)
        return learner.replace(reward_power=power, critic=learner.critic.replace(scale=scale))

    def targets(
        self, critic: ValueFunction, steps: Trajectory, trace_decay: Array | float
    ) -> Array:
        """The lambda-returns. A time limit, like the rollout's end, takes the next value."""
        ahead = values_of(critic, steps.next_observations)
        discounts = jnp.where(steps.terminated, 0, self.discount)
        decay = jnp.where(steps.truncated, 0, trace_decay)
        return returns_along(steps.rewards, discounts, ahead, decay)

    def levelled(self, learner: Learner, errors: Array, drifts: Any = False) -> Learner:
        """The learner with its values moved by their mean error, which a network is slow to do.

        If their level `drifts` for ever, none of that error is left for the network to chase.
        """
        shift = _LEVELLING * self.remaining(learner) * limited(errors.mean(), learner.critic.scale)
        offset = learner.critic.offset + jnp.where(drifts, errors.mean(), shift)
        return learner.replace(critic=learner.critic.replace(offset=offset))

    def is_endless(self, steps: Trajectory) -> Array:
        return (self.discount == 1) & ~steps.terminated.any()

    def _descend(
        self, learner: Learner, loss: Callable[[Learner, Any], Array], batches: Any
    ) -> Learner:
        """An optimiser step on `loss(learner, batch)` for each of `batches`."""

        def step(carry: Any, batch: Any) -> tuple[Any, None]:
            weights, state = carry
            gradient = jax.grad(lambda weights: loss(learner.with_weights(weights), batch))(weights)
            updates, state = self._transform().update(gradient, state, weights)
            return (jax.tree.map(lambda x, y: x + factor * y, weights, updates), state), None

        factor = 1
        if self.optimizer is None:
            factor = -self.adam.step_size * self.remaining(learner) ** self.adam.annealing
        weights, state = lax.scan(step, (learner.weights, learner.optimizer_state), batches)[0]
        return learner.with_weights(weights).replace(optimizer_state=state)

    def descend_once(
        self, learner: Learner, loss: Callable[[Learner, Any], Array], batch: Any
    ) -> Learner:
        return self._descend(learner, loss, jax.tree.map(lambda x: x[None], batch))

    def descend_on_rows(
        self, learner: Learner, loss: Callable[[Learner, Any], Array], table: Any, rows: Array
    ) -> Learner:
        """A step on each minibatch of `table`, whose rows are a line of `rows`."""

        def minibatch_loss(learner: Learner, rows: Array) -> Array:
            return loss(learner, jax.tree.map(lambda x: take(x, rows), table))

        return self._descend(learner, minibatch_loss, rows)

    def _transform(self) -> Any:
        import optax  # Slow to import.

        if self.optimizer is not None:
            return self.optimizer
        # On one flat vector, Adam is quicker to compile and to run.
        clip = optax.clip_by_global_norm(self.adam.largest_gradient)
        return optax.flatten(optax.chain(clip, optax.scale_by_adam()))

    def run(
        self,
        name: str,
        learner: Learner,
        update: Callable[[Learner, Array], tuple[Learner, Rollout]],
        actor: Actor,
        num_spare_words: int = 0,
        checks_steps: bool = False,
    ) -> dict[str, Any]:
        """The fields of a `Training`, after an `update(learner, words)` for each rollout.

        The last `num_spare_words` of each step are the update's own.
        """
        seed, shape = seed_of(self.key), (self.rollout_length, self.num_envs)
        number = words_per_step(self.simulator, actor) + num_spare_words

        def play(carry: tuple[Learner, Array], _: int) -> tuple[Any, Tally, Array]:
            learner, sound = carry
            numbers = learner.steps + jnp.arange(self.batch_size, dtype=jnp.int32).reshape(shape)
            was_finite = is_finite(learner.weights)
            learner, (walkers, steps, earned) = update(learner, words_at(seed, numbers, number))
            learner = learner.replace(walkers=walkers, steps=learner.steps + self.batch_size)
            if checks_steps or not self.simulator.is_trusted:
                is_sound = self.simulator.is_sound(steps)
                sound &= is_sound.all() | ~was_finite
            tally = jax.tree.map(
                lambda x: x.sum(dtype=x.dtype), Tally.of(steps.rewards, steps.is_last, earned)
            )
            return (learner, sound), tally, walkers.earned.mean()

        plan = Schedule(
            self.num_steps, self.batch_size, self.num_points, name if self.progress else None
        )
        plan.require_room(learner.steps)
        (learner, sound), curves = plan.run(play, (learner, jnp.array(True)), learner.steps)
        raise_unless(sound, UNSOUND)
        cause = "the weights are no longer finite. Lower the step size, or bound env's states"
        warn_unless(is_finite(learner.weights), cause)
        return {**curves, "state": learner}


def flat(steps: Any) -> Any:
    """[T, N, ...] as [T N, ...]."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), steps)


def values_of(critic: ValueFunction, observations: Any) -> Array:
    """The state values [T, N]."""
    return jax.vmap(critic.at)(flat(observations)).reshape(
        jax.tree.leaves(observations)[0].shape[:2]
    )


def in_units(critic: ValueFunction, targets: Array) -> Array:
    """`targets` as the critic's network should output them. Without any reward yet, 0."""
    return (targets - critic.offset) / jnp.where(critic.scale > 0, critic.scale, jnp.inf)


def value_loss(critic: ValueFunction, inputs: Any, outputs: Array) -> Array:
    return 0.5 * jnp.square(jax.vmap(critic.network.outputs)(inputs)[:, 0] - outputs).mean()
