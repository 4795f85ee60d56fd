"""The recommended agent: optimism in proportion to its uncertainty about value."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, count
from probjax._core.arrays import as_floats
from probjax._core.kernel import kernel
from probjax._numerics.cells import after, cell, with_cell
from probjax._numerics.words import seed_of, words_at
from probjax.bayes._belief import Belief
from probjax.bayes._bonus import bonus
from probjax.bayes._living import (
    FIRST_BELIEF,
    Lifetime,
    Moment,
    Run,
    default_prior,
    draw_number,
    suited,
)
from probjax.bayes._slots import Slots
from probjax.bayes._sweeping import DISCOUNT_BELOW_ONE, FINE, ROUGH, settled
from probjax.envs import Env
from probjax.rl._arguments import CPU_OPTIONS
from probjax.rl._curve import STEPS
from probjax.rl._simulator import ENV, Simulator

# A plan is stale once an action's visits have grown by this factor.
_GROWTH = 1.25


def _check_max_reward(name: str, value: Array, _: Arguments) -> Array:
    checks.require_finite(name, value)
    return checks.with_shape(name, value, "", ())


def _check_experience(name: str, belief: Belief, arguments: Arguments) -> Belief:
    belief = FIRST_BELIEF.check(name, belief, arguments)
    if len(belief.transitions.counts) != belief.num_states:
        raise ValueError(f"{name} is memoryless, but explore needs the counts of each state")
    return belief


@kernel(
    "",
    CPU_OPTIONS,
    env=ENV,
    num_steps=STEPS,
    max_reward=Argument(as_floats, _check_max_reward),
    episode_length=count(1),
    experience=FIRST_BELIEF._replace(check=_check_experience),
    discount=DISCOUNT_BELOW_ONE,
)
def explore(
    key: PRNGKeyArray,
    env: Env,
    num_steps: int,
    *,
    max_reward: float | Array,
    episode_length: int | None = None,
    experience: Belief | None = None,
    discount: float | Array = 0.99,
    progress: bool = False,
) -> Run:
    """Earn as much as possible in `num_steps`, learning included, with nothing to tune.

    The agent plans in the model that it has seen. An untried action is worth `max_reward` for ever.
    A tried one has a bonus for the uncertainty about its value, which grows with the noise that
    the world has shown and with the steps that are left to profit from it.

    Args:
        max_reward: the largest reward that one step can pay, or with noise its largest mean.
        episode_length: the environment is reset after so many steps.
        experience: a belief whose steps count as the agent's own, from a log or an earlier run.
            Its prior is passed on to the result, but does not guide the agent.
        discount: for planning. The model's own is not used.

    >>> import jax, probjax as pj
    >>> env = pj.envs.from_mdp(pj.problems.double_loop(), [1] + 8 * [0])
    >>> float(explore(jax.random.key(0), env, 1000, max_reward=2).rewards.sum()) >= 394
    True
    """
    simulator, seed, top = Simulator(env), seed_of(key), jnp.asarray(max_reward)
    start = suited(experience or default_prior(simulator, top, top), simulator)
    slots = Slots.of(start.transitions, is_empty=experience is None)
    is_untried = start.allowed & ((start.visits == 0) | (start.transitions.counts.sum(-1) == 0))
    words = words_at(seed, draw_number(0), is_untried.size).reshape(is_untried.shape)
    order = jnp.argsort(jnp.where(is_untried, words >> 1, jnp.uint32(2**31))).astype(jnp.int32)
    agent = _Optimist(order, start.allowed.T, top, jnp.asarray(discount), num_steps)
    memory = _Outlook(
        jnp.zeros(start.num_states, jnp.int32),
        jnp.where(start.terminal, 0, agent.ceiling(top)),
        start.visits,
        is_untried.sum(1, dtype=jnp.int32),
        jnp.array(False),
    )

    def conclude(belief: Any, memory: _Outlook) -> tuple[Belief, Array, Array]:
        policy, slots = agent.greedy(memory, belief), belief.transitions
        belief = belief.replace(transitions=slots.into(start.transitions))
        return belief, policy, slots.width <= start.transitions.counts.shape[-1]

    life = Lifetime(simulator, seed, num_steps, episode_length, "explore" if progress else None)
    run = life.run(agent, start.replace(transitions=slots), memory, conclude)
    if experience is not None:
        return run
    means = jnp.where(run.belief.visits > 0, run.belief.observed.mean, top)
    scaled = suited(default_prior(simulator, means.min(), means.max()), simulator)
    return run.replace(belief=run.belief.replace(rewards=scaled.rewards))


class _Outlook(NamedTuple):
    """A plan, the visits that it was made from, and each state's number of untried actions."""

    policy: Int[Array, " S"]
    values: Float[Array, " S"]
    visits: Float[Array, "S A"]
    untried: Int[Array, " S"]
    is_stale: Array


class _Optimist(NamedTuple):
    """Each row of `order` starts with the state's untried actions, shuffled."""

    order: Int[Array, "S A"]
    allowed: Bool[Array, "A S"]
    max_reward: Array
    discount: Array
    num_steps: int

    def ceiling(self, max_reward: Array) -> Array:
        """No state is worth more. If all rewards are negative, it is best to end at once."""
        return jnp.maximum(max_reward / (1 - self.discount), max_reward)

    def replan(self, memory: _Outlook, belief: Any, step: Array) -> _Outlook:
        model = _Seen.of(belief, self.allowed)
        top = jnp.maximum(self.max_reward, model.rewards.max())
        ceiling, is_open = self.ceiling(top), memory.untried > 0

        def bounded(values: Array) -> Array:
            values = jnp.where(is_open, ceiling, jnp.minimum(values, ceiling))
            return jnp.where(belief.terminal, 0, values)

        values = lax.optimization_barrier(bounded(memory.values))
        left = (self.num_steps - step).astype(top.dtype) / self.allowed.sum(dtype=top.dtype)
        is_visited = model.is_known | belief.terminal
        extra = bonus(model.slots, belief.observed, model.arrivals, values, is_visited, top, left)
        backup = model.backup(extra, self.discount)
        values, policy = settled(
            backup, bounded, values, model.is_known, self.discount, ROUGH, with_level=True
        )
        return _Outlook(policy, values, belief.visits, memory.untried, jnp.array(False))

    def greedy(self, memory: _Outlook, belief: Any) -> Int[Array, " S"]:
        """The best of the tried actions. A state without one counts as the worst that has one."""
        model = _Seen.of(belief, self.allowed)

        def bounded(values: Array) -> Array:
            worst = jnp.where(model.is_known, values, jnp.inf).min()
            return jnp.where(belief.terminal, 0, jnp.where(model.is_known, values, worst))

        backup, values = model.backup(0, self.discount), bounded(memory.values)
        _, policy = settled(
            backup, bounded, values, model.is_known, self.discount, FINE, with_level=False
        )
        return jnp.where(model.is_known, policy, self.allowed.argmax(0).astype(jnp.int32))

    def act(self, memory: _Outlook, state: Array, age: Array) -> Array:
        untried = lax.optimization_barrier(cell(memory.untried, state))
        first_try = lax.optimization_barrier(cell(self.order, state, untried - (untried > 0)))
        return jnp.where(untried > 0, first_try, cell(memory.policy, after(first_try, state)))

    def note(self, memory: _Outlook, moment: Moment) -> tuple[_Outlook, Array]:
        """A state with an untried action needs no plan."""
        earlier = lax.optimization_barrier(cell(memory.visits, moment.state, moment.action))
        state = after(earlier, moment.state)
        left = lax.optimization_barrier(cell(memory.untried, state))
        untried = with_cell(memory.untried, left - (left > 0), state)
        is_stale = memory.is_stale | (moment.visits >= _GROWTH * earlier) | (left > 0)
        memory = memory._replace(untried=untried, is_stale=is_stale)
        return memory, is_stale & (cell(untried, moment.following) == 0)


class _Seen(NamedTuple):
    """The model of the observed frequencies. An untried action has a reward of -inf."""

    slots: Slots
    arrivals: Float[Array, "A S"]
    rewards: Float[Array, "A S"]
    is_known: Bool[Array, " S"]

    @classmethod
    def of(cls, belief: Any, allowed: Bool[Array, "A S"]) -> "_Seen":
        slots = belief.transitions
        arrivals = lax.optimization_barrier(slots.total(lambda counts, _: counts, belief.endings))
        is_tried = allowed & (belief.visits.T > 0) & (arrivals > 0)
        rewards = lax.optimization_barrier(jnp.where(is_tried, belief.observed.mean.T, -jnp.inf))
        return cls(slots, arrivals, rewards, (rewards > -jnp.inf).any(0))

    def backup(self, extra: Array | int, discount: Array) -> Any:
        parts = self.rewards + extra, discount / jnp.maximum(self.arrivals, 1)
        rewards, scales = lax.optimization_barrier(parts)
        return lambda values: rewards + scales * self.slots.total(jnp.multiply, values)
