"""How `psrl` plans and acts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._numerics.cells import cell
from probjax._numerics.linalg import dot, fold
from probjax.bayes._arguments import require_size
from probjax.bayes._belief import Belief
from probjax.bayes._living import Moment, draw_number
from probjax.bayes._sweeping import FINE, ROUGH, induced, settled, stationary
from probjax.bayes._transitions import Dirichlet
from probjax.bayes._worlds import World
from probjax.mdp._dynamics import take

USUAL_DISCOUNT = 0.99
Backup = Callable[[Array], Array]


class Episodic(NamedTuple):
    """Its memory is the action for each step of the episode and each state."""

    seed: Array
    discount: Array
    horizon: int

    def first_memory(self, belief: Belief) -> Int[Array, "H S"]:
        shape = self.horizon, belief.num_states
        require_size("the plan for an episode", shape, "leave out episode_length")
        return jnp.zeros(shape, jnp.int32)

    def replan(self, memory: Array, belief: Belief, step: Array) -> Array:
        return _induced(belief, _drawn_backup(belief, self.seed, step, self.discount), self.horizon)

    def act(self, memory: Array, state: Array, age: Array) -> Array:
        return cell(memory, age, state)

    def note(self, memory: Array, moment: Moment) -> tuple[Array, Array]:
        return memory, moment.is_last


class _Draw(NamedTuple):
    """A policy and its values, the visits before it, and its steps so far and at most."""

    policy: Int[Array, " S"]
    values: Float[Array, " S"]
    visits: Float[Array, "S A"]
    length: Array
    longest: Array


class Continuing(NamedTuple):
    seed: Array
    discount: Array

    def first_memory(self, belief: Belief) -> _Draw:
        zeros, zero = jnp.zeros_like(belief.endings), jnp.int32(0)
        return _Draw(zeros.astype(jnp.int32), zeros, belief.visits, zero, zero)

    def replan(self, memory: _Draw, belief: Belief, step: Array) -> _Draw:
        backup = _drawn_backup(belief, self.seed, step, self.discount)
        values, policy = _solved(belief, backup, memory.values, self.discount, ROUGH)
        return _Draw(policy, values, belief.visits, jnp.int32(0), memory.length + 1)

    def act(self, memory: _Draw, state: Array, age: Array) -> Array:
        return cell(memory.policy, state)

    def note(self, memory: _Draw, moment: Moment) -> tuple[_Draw, Array]:
        memory = memory._replace(length=memory.length + 1)
        has_doubled = moment.visits > 2 * cell(memory.visits, moment.state, moment.action)
        return memory, has_doubled | (memory.length >= memory.longest) | moment.is_last


def mean_policy(
    belief: Belief, discount: Array, horizon: int | None, earliest: Int[Array, " S"]
) -> Int[Array, " S"]:
    """The best policy in the posterior mean."""
    mean = belief, _mean_average(belief), belief.expected_rewards().T
    if horizon is None:
        zeros = jnp.zeros_like(belief.endings)
        return _solved(belief, _backup(*mean, discount), zeros, discount, FINE)[1]
    # Undiscounted, a policy that does not know the time might put off its goal for ever.
    backup = _backup(*mean, jnp.minimum(discount, max(USUAL_DISCOUNT, 1 - 1 / horizon)))
    return stationary(_induced(belief, backup, horizon), earliest)


def _solved(belief: Belief, backup: Backup, values: Array, discount: Array, share: float) -> Any:
    def bounded(values: Array) -> Array:
        return jnp.where(belief.terminal, 0, values)

    going_on = ~belief.terminal
    return settled(backup, bounded, bounded(values), going_on, discount, share, with_level=False)


def _induced(belief: Belief, backup: Backup, horizon: int) -> Int[Array, "H S"]:
    def bounded(values: Array, _: Array) -> Array:
        return jnp.where(belief.terminal, 0, values)

    return induced(backup, bounded, jnp.zeros_like(belief.endings), horizon)


def _backup(belief: Belief, average: Backup, rewards: Array, discount: Array) -> Backup:
    """`average` takes the expectation of what is given for each next state, on a first axis."""
    paid = rewards[0] if len(rewards) == 1 else average(jnp.where(belief.allowed.T, rewards, 0))
    paid = lax.optimization_barrier(jnp.where(belief.allowed.T, paid, -jnp.inf))
    return lambda values: paid + discount * average(values)


def _drawn_backup(belief: Belief, seed: Array, step: Array, discount: Array) -> Backup:
    world = World.drawn(belief, seed, draw_number(step))
    probs, next_states = lax.optimization_barrier((world.probs, world.next_states))

    def average(table: Array) -> Array:
        if table.ndim == 1 and next_states is None:
            return _mixed(probs, table)
        return fold(jnp.add, probs * (take(table, next_states) if table.ndim == 1 else table))

    return _backup(belief, average, world.rewards, discount)


def _mixed(probs: Float[Array, "S A #S"], values: Float[Array, " S"]) -> Array:
    rows = probs.reshape(len(values), -1)
    sums = fold(jnp.add, rows * values[:, None]) if len(rows) <= 8 else dot(values, rows)
    return lax.optimization_barrier(sums).reshape(probs.shape[1:])


def _mean_average(belief: Belief) -> Backup:
    """In the posterior mean, which is not written out if the belief is sparse."""
    transitions = belief.transitions
    probs = transitions.chances(transitions.counts).T
    if isinstance(transitions, Dirichlet):
        return lambda table: _mixed(probs, table) if table.ndim == 1 else (probs * table).sum(0)
    unseen, next_states = transitions.rates(transitions.counts)[1].T, transitions.next_states.T

    def average(table: Array) -> Array:
        if table.ndim == 1:
            seen = take(table, next_states)
        else:
            seen = jnp.take_along_axis(table, next_states, 0)
        return fold(jnp.add, (probs - unseen) * seen) + unseen[0] * table.sum(0)

    return average
