"""Policy iteration at discount 1, which keeps to policies that end.

An episode ends by coming to rest: taking, for ever, actions that pay nothing. Absorbing states
are the usual case.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core.batching import update_if
from probjax.mdp._bellman import Problem
from probjax.mdp._dynamics import Dynamics, greedy, pick
from probjax.mdp._graph import first, reaches


class Rest(NamedTuple):
    """The states where the agent can rest, and an action that does so in each."""

    states: Bool[Array, " S"]
    actions: Int[Array, " S"]


class Endings(NamedTuple):
    """Where to rest, a policy that gets there, and a state that cannot, or -1."""

    rest: Rest
    policy: Int[Array, " S"]
    stranded: Int[Array, ""]


def plan_endings(problem: Problem, needed: Array) -> Endings:
    """Unless endings are `needed` there is nowhere to rest."""

    def plan() -> Endings:
        rest = _find_rest(problem)
        reached, policy = _route(problem.dynamics, rest)
        return Endings(rest, policy, first(~reached))

    zeros = jnp.zeros_like(problem.rewards[0], jnp.int32)
    nowhere = Endings(Rest(zeros > 0, zeros), zeros, jnp.int32(-1))
    return update_if(needed, plan, nowhere) if problem.is_plain else nowhere


def improve(
    problem: Problem,
    endings: Endings,
    q_values: Float[Array, "A S"],
    floor: Float[Array, " S"],
    old: Int[Array, " S"],
    margin: Array,
    starting: Array,
) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
    """Like `greedy`, but the policy still ends if `old` did. Resting is worth `floor`.

    Going round in circles can tie with ending, or beat it by a rounding error, and so can going
    all but round in circles. An action that costs next to nothing must gain more than `margin`.
    """
    best, policy = greedy(q_values)
    margins = jnp.where(pick(problem.rewards, policy) < -margin, 0, margin)
    policy = jnp.where(best > pick(q_values, old) + margins, policy, old)

    def find_circles() -> Array:
        return ~reaches(problem.dynamics.under(policy), pick(q_values, policy) <= floor)

    # Where every step costs, no circle can tie with a policy's true values.
    free_steps = ((problem.rewards >= 0) & ~problem.terminal()).any()
    at_risk = starting | (free_steps & (policy != old).any())
    circling = update_if(at_risk, find_circles, jnp.zeros_like(old, bool))
    policy = jnp.where(circling, old, policy)
    best = jnp.where(starting & circling & endings.rest.states, floor, pick(q_values, policy))
    return jnp.maximum(best, floor), jnp.where(best <= floor, endings.rest.actions, policy)


def _find_rest(problem: Problem) -> Rest:
    """The largest set of states that unpaid actions need never leave."""
    unpaid = (problem.stakes() == 0) & (problem.rewards == 0)

    def shrink(state: tuple[Rest, Array]) -> tuple[Rest, Array]:
        inside = state[0].states
        leaves = problem.dynamics.expect((~inside).astype(problem.rewards.dtype)) > 0
        rest = Rest(*greedy(unpaid & ~leaves))
        return rest, (rest.states != inside).any()

    start = Rest(*greedy(unpaid)), jnp.array(True)
    return lax.while_loop(lambda state: state[1], shrink, start)[0]


def _route(dynamics: Dynamics, goal: Rest) -> tuple[Bool[Array, " S"], Int[Array, " S"]]:
    """The states from which the goal can be reached, and a policy that does.

    If that is all states, the policy comes to rest with probability 1.
    """

    def grow(state: tuple) -> tuple:
        reached, policy, _ = state
        chance, action = greedy(dynamics.expect(reached.astype(dynamics.probs.dtype)))
        chance = jnp.where(reached, 0, chance)
        # Unlikely routes wait, in case a likelier one opens: they make episodes very long.
        new = (chance > 0) & (chance >= chance.max() / 2)
        return reached | new, jnp.where(new, action, policy), new.any()

    start = goal.states, goal.actions, jnp.array(True)
    return lax.while_loop(lambda state: state[2], grow, start)[:2]
