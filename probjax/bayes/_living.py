"""The loop of the agents: follow a plan, count what happens, and plan again when that is due."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core.batching import select
from probjax._core.kernel import raise_unless
from probjax._core.progress import ProgressBar
from probjax._core.pytree import Pytree
from probjax._numerics.cells import after, cell, store, with_cell
from probjax._numerics.scan import entry
from probjax._numerics.turns import in_turns
from probjax._numerics.words import words_at
from probjax.bayes._belief import Belief
from probjax.bayes._update import require_kept
from probjax.envs._tabular import Tabular
from probjax.rl._simulator import Simulator
from probjax.rl._walking import Walker, advance, start_many

_BLOCK = 1024


class Run(Pytree):
    """What an agent earned and learned.

    Attributes:
        rewards: that of each step.
        is_last: whether the step was an episode's last.
        belief: the posterior after all steps.
        policy: the best action in each state by what was learned, with no more exploring.
    """

    rewards: Float[Array, " T"]
    is_last: Bool[Array, " T"]
    belief: Belief
    policy: Int[Array, " S"]


class Moment(NamedTuple):
    """A step: how often its action has now been taken there, and where the next one starts."""

    state: Array
    action: Array
    visits: Array
    is_last: Array
    following: Array


class Agent(Protocol):
    """`memory` is the agent's own: its plan, and what it needs to make the next."""

    def replan(self, memory: Any, belief: Belief, step: Array) -> Any: ...

    def act(self, memory: Any, state: Array, age: Array) -> Array:
        """`age` counts the steps of the episode."""
        ...

    def note(self, memory: Any, moment: Moment) -> tuple[Any, Array]:
        """Also returns whether a new plan is due."""
        ...


class _Life(NamedTuple):
    """`earliest` is the least age at which each state was seen."""

    belief: Belief
    memory: Any
    walker: Walker
    age: Array
    earliest: Array
    is_due: Array
    fits: Array


class Lifetime(NamedTuple):
    """`num_steps` in an environment, which is reset after `episode_length` at the latest."""

    simulator: Simulator
    seed: Array
    num_steps: int
    episode_length: int | None
    label: str | None

    def run(self, agent: Agent, belief: Belief, memory: Any, conclude: Any) -> Run:
        """`conclude(belief, memory, each state's least age)` gives the belief and the policy to
        return, and whether the steps fit that belief."""

        def whole() -> tuple[Run, Array]:
            life, (rewards, is_last) = self._blocks(agent, belief, memory)
            posterior, policy, fits = conclude(life.belief, life.memory, life.earliest)
            policy = policy[: self.simulator.num_observations]
            return Run(rewards, is_last, posterior, policy), life.fits & fits

        # A progress bar can follow a batch only if its members advance together.
        result, fits = in_turns(whole) if self.label is None else whole()
        message = "env must return finite rewards, and observations in range"
        raise_unless(jnp.isfinite(result.rewards.sum()), message)
        require_kept(result.belief, fits)
        return result

    def _blocks(self, agent: Agent, belief: Belief, memory: Any) -> tuple[_Life, Any]:
        simulator, dtype = self.simulator, belief.endings.dtype
        number = -(-self.num_steps // _BLOCK)
        size = -(-self.num_steps // number)
        bar = None if self.label is None else ProgressBar(self.label, number)

        def block(life: _Life, first: Array) -> tuple[_Life, Any]:
            steps = first + jnp.arange(size, dtype=jnp.int32)
            words = words_at(self.seed, steps, sum(simulator.num_words))
            inputs = list(words[simulator.num_words[0] :]), start_many(simulator, words, dtype)
            length = jnp.minimum(size, self.num_steps - first)

            def one_step(carry: Any) -> Any:
                index, life, outputs = carry
                life, output = self._step(agent, life, *entry(inputs, index))
                outputs = tuple(store(x, index, y) for x, y in zip(outputs, output, strict=True))
                return index + 1, life, outputs

            def one_plan(carry: Any) -> Any:
                index, life, outputs = carry
                memory = lax.while_loop(
                    lambda state: state[1],
                    lambda state: (agent.replan(state[0], life.belief, first + index), False),
                    (life.memory, life.is_due),
                )[0]
                carry = index, life._replace(memory=memory, is_due=jnp.array(False)), outputs
                return lax.while_loop(lambda c: (c[0] < length) & ~c[1].is_due, one_step, carry)

            start = jnp.int32(0), life, (jnp.zeros(size, dtype), jnp.zeros(size, bool))
            _, life, outputs = lax.while_loop(lambda carry: carry[0] < length, one_plan, start)
            if bar is not None:
                bar.tick()
            return life, outputs

        words = words_at(self.seed, jnp.int32(-1), simulator.num_words[0])
        yes, walker = jnp.array(True), Walker.start(simulator, words, dtype)
        never = jnp.full(belief.num_states, jnp.iinfo(jnp.int32).max, jnp.int32)
        life = _Life(belief, memory, walker, jnp.int32(0), never, yes, yes)
        life, outputs = lax.scan(block, life, size * jnp.arange(number, dtype=jnp.int32))
        if bar is not None:
            bar.close(life.age)
        return life, jax.tree.map(lambda x: x.ravel()[: self.num_steps], outputs)

    def _step(self, agent: Agent, life: _Life, words: Any, fresh: Walker) -> tuple[_Life, Any]:
        simulator, belief, state = self.simulator, life.belief, life.walker.observation
        action = lax.optimization_barrier(agent.act(life.memory, state, life.age))
        words = jnp.array(words, jnp.uint32)
        walker, step, _ = advance(simulator, life.walker, action, words, lambda _: fresh)
        is_last, reward, arrival = step.is_last, step.rewards, step.next_observations
        if self.episode_length is not None:
            is_last |= life.age + 1 >= self.episode_length
            walker = select(is_last, fresh, walker)
        if not simulator.is_trusted:
            reward = jnp.where(simulator.is_sound(step), reward, jnp.nan)
        if belief.num_states != simulator.num_observations:
            arrival = jnp.where(step.terminated, belief.num_states - 1, arrival)

        # Each table is changed after the one before, or XLA would not make the loop one kernel.
        state, weight = after(reward, state), 1
        if isinstance(simulator.env, Tabular):
            # An episode that starts at its end teaches nothing.
            weight = lax.optimization_barrier(~cell(simulator.terminal, state))
        state = after(weight, state)
        transitions, fits = belief.transitions.with_one(state, action, arrival, weight)
        state = after(transitions.counts, state)
        observed = belief.observed.with_one(state, action, reward, weight)
        visits = lax.optimization_barrier(cell(observed.table, state, action, 0))
        arrival = after(visits, arrival)
        ended = cell(belief.endings, arrival) + step.terminated
        belief = Belief(
            transitions, belief.rewards, observed, with_cell(belief.endings, ended, arrival)
        )
        state = after(belief.endings, state)
        least = jnp.minimum(cell(life.earliest, state), life.age)
        earliest = with_cell(life.earliest, least, state)
        moment = Moment(after(earliest, state), action, visits, is_last, walker.observation)
        memory, is_due = agent.note(life.memory, moment)
        age = jnp.where(is_last, 0, life.age + 1)
        life = _Life(belief, memory, walker, age, earliest, is_due, life.fits & fits)
        return life, (reward, is_last)


def draw_number(step: Array | int) -> Array:
    """The number of the agent's own random words. Those from -1 on are the environment's."""
    return -2 - jnp.asarray(step, jnp.int32)
