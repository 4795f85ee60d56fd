"""True online TD(lambda) on a table (van Seijen and Sutton, 2014)."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from probjax._core.pytree import Pytree
from probjax._numerics.cells import after, load, store
from probjax.mdp._dynamics import IN_BOUNDS
from probjax.rl._curve import Schedule
from probjax.rl._table_loop import Moment, TableRun, TableState
from probjax.rl._walking import Actor

# With more states than this, traces are kept for the latest steps alone, so that a step's cost
# does not grow with the table. The values converge to the same limit.
_MOST_STATES, _LATEST_STEPS = 1024, 128


class Traces(Pytree):
    """Eligibility traces: of every state or, if there are `states`, of those last visited.

    `old_value` is that of the current state, from before the last update.
    """

    weights: Array
    states: Array | None
    old_value: Array

    @classmethod
    def empty(cls, values: Array) -> Traces:
        zero = jnp.zeros((), values.dtype)
        if len(values) <= _MOST_STATES:
            return cls(jnp.zeros_like(values), None, zero)
        return cls(jnp.full(_LATEST_STEPS, zero), jnp.zeros(_LATEST_STEPS, jnp.int32), zero)

    def visiting(self, state: Array, step_size: Array) -> Traces:
        """With that state's trace moved the share `step_size` of the way to 1."""
        if self.states is None:
            is_here = jnp.arange(len(self.weights), dtype=jnp.int32) == state
            return self.replace(weights=self.weights + is_here * step_size * (1 - self.weights))
        own = jnp.where(self.states == state, self.weights, 0).sum()
        weights = jnp.append(self.weights[1:], step_size * (1 - own))
        return self.replace(weights=weights, states=jnp.append(self.states[1:], state))

    def added_to(self, values: Array, error: Array) -> Array:
        if self.states is None:
            return values + error * self.weights
        return values.at[self.states].add(error * self.weights, **IN_BOUNDS)


def learn_values(
    run: TableRun, actor: Actor, decay: Any, earlier: tuple[Any, TableState] | None, plan: Schedule
) -> tuple[Array, dict[str, Any]]:
    """The values and the fields of a `Training`. A literal `decay` of 0 keeps no traces."""
    if earlier is None:
        values = jnp.zeros(run.simulator.require_observations("td"), run.discount.dtype)
        earlier = values, run.first_state(values, actor.choose)
    values, state = earlier
    # The same action as before, unless the policy is another one.
    state = state.replace(
        action=actor.choose(run.words_before(state.steps)[1], state.walker.observation)
    )
    has_traces = isinstance(decay, Array)
    state = state.replace(memory=(state.memory or Traces.empty(values)) if has_traces else None)

    def learn(values: Array, records: Array, traces: Any, moment: Moment) -> tuple:
        step, here, there = moment.step, moment.step.observations, moment.step.next_observations
        if has_traces:
            value, ahead, fading = load(values, here), load(values, there), run.discount * decay
            size = moment.step_size(records, here, 1 - fading * (1 - moment.turnover))
            traces = traces.visiting(here, size)
            values = store(values, here, value - size * (value - traces.old_value))
            values = traces.added_to(values, moment.target(ahead) - traces.old_value)
            weights = jnp.where(step.is_last, 0, fading) * traces.weights
            old_value = jnp.where(step.is_last, load(values, moment.observation), ahead)
            traces = traces.replace(weights=weights, old_value=old_value)
            records = moment.recorded(records, after(values, here), there)
        else:
            values, records = moment.moved(values, records, here, there)
        action = actor.choose(moment.words, after(records, moment.observation))
        return values, records, traces, action

    return run.run(learn, values, state, plan)
