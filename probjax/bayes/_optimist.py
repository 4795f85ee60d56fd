"""How `explore` plans and acts."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._numerics.cells import after, cell, with_cell
from probjax._numerics.words import words_at
from probjax.bayes._belief import Belief
from probjax.bayes._bonus import bonus
from probjax.bayes._living import Moment, draw_number
from probjax.bayes._slots import Slots
from probjax.bayes._sweeping import FINE, ROUGH, induced, settled, stationary

# A plan is stale once an action's visits have grown by this factor.
_GROWTH = 1.25
# A stale plan is kept for a step for each so many pairs, which bounds the planning per step.
_PAIRS_PER_STEP = 1024
_NO_ACTION = -1


class _Outlook(NamedTuple):
    """A plan, the visits that it was made from, each state's number of untried actions, and the
    steps since. A state that had an untried action has none in the plan."""

    policy: Int[Array, "#H S"]
    values: Float[Array, " S"]
    visits: Float[Array, "S A"]
    untried: Int[Array, " S"]
    is_stale: Array
    age: Array


class Optimist(NamedTuple):
    """Each row of `order` starts with the state's untried actions, shuffled.

    With a `horizon` it plans for each step of an episode. Otherwise a state that can be reached
    only when the time is up would never be tried, and would draw the agent for ever.
    """

    order: Int[Array, "S A"]
    allowed: Bool[Array, "A S"]
    max_reward: Array
    discount: Array
    num_steps: int
    horizon: int | None

    @classmethod
    def starting(
        cls,
        seed: Array,
        belief: Belief,
        max_reward: Array,
        discount: Array,
        num_steps: int,
        horizon: int | None,
    ) -> tuple["Optimist", _Outlook]:
        is_untried = (belief.visits == 0) | (belief.transitions.counts.sum(-1) == 0)
        is_untried &= belief.allowed
        words = words_at(seed, draw_number(0), is_untried.size).reshape(is_untried.shape)
        order = jnp.argsort(jnp.where(is_untried, words >> 1, jnp.uint32(2**31))).astype(jnp.int32)
        agent = cls(order, belief.allowed.T, max_reward, discount, num_steps, horizon)
        policy = jnp.zeros((horizon or 1, belief.num_states), jnp.int32)
        values = jnp.full_like(belief.endings, 0 if horizon else agent.ceiling(max_reward))
        untried = is_untried.sum(1, dtype=jnp.int32)
        return agent, _Outlook(
            policy, values, belief.visits, untried, jnp.array(False), jnp.int32(0)
        )

    def ceiling(self, max_reward: Array, left: Array | None = None) -> Array:
        """No state is worth more. If all rewards are negative, it is best to end at once."""
        share = 1 if left is None else 1 - self.discount**left
        return jnp.maximum(max_reward * share / (1 - self.discount), max_reward)

    def replan(self, memory: _Outlook, belief: Any, step: Array) -> _Outlook:
        model = _Seen.of(belief, self.allowed, self.discount)
        top, is_open = jnp.maximum(self.max_reward, model.rewards.max()), memory.untried > 0

        def bounded(values: Array, left: Array | None = None) -> Array:
            ceiling = lax.optimization_barrier(self.ceiling(top, left))
            values = jnp.where(is_open, ceiling, jnp.minimum(values, ceiling))
            return jnp.where(belief.terminal, 0, values)

        if self.horizon is None:
            values = lax.optimization_barrier(bounded(memory.values))
        else:
            # Optimistic values depend on the time, so the bonus goes by those of what was seen.
            values = model.solved(memory.values, ROUGH)[0]
        left = (self.num_steps - step).astype(top.dtype) / self.allowed.sum(dtype=top.dtype)
        is_visited = model.is_known | belief.terminal
        extra = bonus(model.slots, belief.observed, model.arrivals, values, is_visited, top, left)
        if self.horizon is None:
            values, policy = settled(
                model.backup(extra),
                bounded,
                values,
                model.is_known,
                self.discount,
                ROUGH,
                with_level=True,
            )
        else:
            policy = induced(model.backup(extra), bounded, jnp.zeros_like(values), self.horizon)
        policy = jnp.where(is_open, _NO_ACTION, policy).reshape(memory.policy.shape)
        return _Outlook(
            policy, values, belief.visits, memory.untried, jnp.array(False), jnp.int32(0)
        )

    def greedy(self, memory: _Outlook, belief: Any, earliest: Array) -> Int[Array, " S"]:
        """The best of the tried actions."""
        model = _Seen.of(belief, self.allowed, self.discount)
        if self.horizon is None:
            policy = model.solved(memory.values, FINE)[1]
        else:
            zeros = jnp.zeros_like(memory.values)
            policy = stationary(induced(model.backup(0), model.wary, zeros, self.horizon), earliest)
        return jnp.where(model.is_known, policy, self.allowed.argmax(0).astype(jnp.int32))

    def act(self, memory: _Outlook, state: Array, age: Array) -> Array:
        untried = lax.optimization_barrier(cell(memory.untried, state))
        first_try = lax.optimization_barrier(cell(self.order, state, untried - (untried > 0)))
        planned = cell(memory.policy, age if self.horizon else 0, after(first_try, state))
        return jnp.where(untried > 0, first_try, planned)

    def note(self, memory: _Outlook, moment: Moment) -> tuple[_Outlook, Array]:
        """A state with an untried action needs no plan."""
        earlier = lax.optimization_barrier(cell(memory.visits, moment.state, moment.action))
        state = after(earlier, moment.state)
        left = lax.optimization_barrier(cell(memory.untried, state))
        untried = with_cell(memory.untried, left - (left > 0), state)
        is_stale = memory.is_stale | (moment.visits >= _GROWTH * earlier) | (left > 0)
        memory = memory._replace(untried=untried, is_stale=is_stale, age=memory.age + 1)
        is_closed = lax.optimization_barrier(cell(untried, moment.following) == 0)
        is_unplanned = cell(memory.policy, 0, after(is_closed, moment.following)) == _NO_ACTION
        is_old = memory.age >= self.order.size // _PAIRS_PER_STEP
        return memory, is_closed & (is_unplanned | is_stale & is_old)


class _Seen(NamedTuple):
    """The model of the observed frequencies. An untried action has a reward of -inf."""

    slots: Slots
    arrivals: Float[Array, "A S"]
    rewards: Float[Array, "A S"]
    is_known: Bool[Array, " S"]
    terminal: Bool[Array, " S"]
    discount: Array

    @classmethod
    def of(cls, belief: Any, allowed: Bool[Array, "A S"], discount: Array) -> _Seen:
        slots = belief.transitions
        arrivals = lax.optimization_barrier(slots.total(lambda counts, _: counts, belief.endings))
        is_tried = allowed & (belief.visits.T > 0) & (arrivals > 0)
        rewards = lax.optimization_barrier(jnp.where(is_tried, belief.observed.mean.T, -jnp.inf))
        return cls(slots, arrivals, rewards, (rewards > -jnp.inf).any(0), belief.terminal, discount)

    def backup(self, extra: Array | int) -> Any:
        parts = self.rewards + extra, self.discount / jnp.maximum(self.arrivals, 1)
        rewards, scales = lax.optimization_barrier(parts)
        return lambda values: rewards + scales * self.slots.total(jnp.multiply, values)

    def wary(self, values: Float[Array, " S"], _: Array | None = None) -> Float[Array, " S"]:
        """A state without a tried action counts as the worst that has one."""
        worst = jnp.where(self.is_known, values, jnp.inf).min()
        values = jnp.where(self.is_known, values, jnp.where(worst < jnp.inf, worst, 0))
        return jnp.where(self.terminal, 0, values)

    def solved(self, values: Float[Array, " S"], share: float) -> tuple[Array, Array]:
        start = self.wary(values), self.is_known, self.discount
        return settled(self.backup(0), self.wary, *start, share, with_level=False)
