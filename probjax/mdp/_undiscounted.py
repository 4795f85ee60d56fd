"""What discount 1 needs: policies that end, and an error bound without a contraction.

An episode ends by coming to rest: taking, for ever, actions that pay nothing. Absorbing states
are the usual case.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core.batching import update_if
from probjax.mdp._bellman import Dynamics, Problem, greedy, pick
from probjax.mdp._rounding import sum_roundoff

# The search for a bound gives up after visiting about this many successors.
_MAX_WORK = 2**33


class Rest(NamedTuple):
    """The states where the agent can rest, and an action that does so in each."""

    states: Bool[Array, " S"]
    actions: Int[Array, " S"]


class Endings(NamedTuple):
    """Where to rest, a policy that gets there, and whether it does so from every state."""

    rest: Rest
    policy: Int[Array, " S"]
    possible: Bool[Array, ""]


def plan_endings(problem: Problem) -> Endings:
    """Below discount 1 nothing needs to end, so there is nowhere to rest."""

    def plan() -> Endings:
        rest = _find_rest(problem)
        reached, policy = _route(problem.dynamics, problem.rewards != -jnp.inf, rest)
        return Endings(rest, policy, reached.all())

    zeros = jnp.zeros_like(problem.rewards[0], jnp.int32)
    return update_if(
        problem.discount == 1, plan, Endings(Rest(zeros > 0, zeros), zeros, jnp.array(True))
    )


def improve(
    problem: Problem,
    endings: Endings,
    q_values: Float[Array, "A S"],
    floor: Float[Array, " S"],
    old: Int[Array, " S"],
    keep: Array,
) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
    """Like `greedy`, but the policy still ends if `old` did. Resting is worth `floor`.

    Going round in circles can tie with ending, or beat it by a rounding error.
    """
    best, policy = greedy(q_values)
    policy = jnp.where(keep | (best <= pick(q_values, old)), old, policy)

    def undo_circles() -> Array:
        return jnp.where(_ends(problem.under(policy), best <= floor), policy, old)

    # Where every step costs, no circle can tie.
    free_steps = ((problem.rewards >= 0) & ~problem.terminal()).any()
    policy = update_if(free_steps & (policy != old).any(), undo_circles, policy)
    best = pick(q_values, policy)
    return jnp.maximum(best, floor), jnp.where(best <= floor, endings.rest.actions, policy)


def ended(chain: Problem) -> Bool[Array, " S"]:
    """At discount 1, the states in which one policy's episode is over."""

    def find() -> Array:
        terminal = chain.terminal()
        return terminal | (_find_rest(chain).states & ~_ends(chain, terminal))

    return update_if(chain.discount == 1, find, jnp.zeros_like(chain.rewards[0], bool))


def _ends(chain: Problem, goal: Bool[Array, " S"]) -> Bool[Array, " S"]:
    return _route(chain.dynamics, jnp.array(True), Rest(goal, jnp.zeros_like(goal, jnp.int32)))[0]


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


def _route(
    dynamics: Dynamics, usable: Bool[Array, "A S"], goal: Rest
) -> tuple[Bool[Array, " S"], Int[Array, " S"]]:
    """The states from which `usable` actions can reach the goal, and a policy that does.

    If that is all states, the policy comes to rest with probability 1.
    """

    def grow(state: tuple) -> tuple:
        reached, policy, _ = state
        chances = jnp.where(usable, dynamics.expect(reached.astype(dynamics.probs.dtype)), 0)
        chance, action = greedy(chances)
        chance = jnp.where(reached, 0, chance)
        # Unlikely routes wait, in case a likelier one opens: they make episodes very long.
        new = (chance > 0) & (chance >= chance.max() / 2)
        return reached | new, jnp.where(new, action, policy), new.any()

    start = goal.states, goal.actions, jnp.array(True)
    return lax.while_loop(lambda state: state[2], grow, start)[:2]


def error_bound(
    problem: Problem, endings: Endings, values: Float[Array, " S"], policy: Int[Array, " S"]
) -> Array:
    """A proof of how close `values` is to the optimum, or inf if none is found.

    Values that no backup can raise are above the optimum. Values that the backup of a policy
    that ends cannot lower are below it. Both are found by nudging `values`, counting rounding
    against each.
    """
    chain, resting = problem.under(policy), endings.rest.states & (values == 0)
    upper = _nudge(problem, values, 1, jnp.zeros_like(resting))
    lower = _nudge(chain, values, -1, resting)
    bound = jnp.maximum(upper - values, values - lower).max() * (1 + jnp.finfo(values.dtype).eps)
    return jnp.where(_ends(chain, resting).all(), bound, jnp.inf)


def _nudge(problem: Problem, values: Array, sign: int, held: Array) -> Array:
    dynamics = problem.dynamics
    max_steps = min(max(_MAX_WORK // dynamics.probs.size, 2000), 10**6)
    stakes = problem.stakes()

    def step(state: tuple) -> tuple:
        bound, _, num_steps = state
        # In terms of differences, a cycle of equal values has no rounding at all.
        rises = dynamics.at_successors(bound) - bound[:, None, None]
        rounding = 2 * sum_roundoff(dynamics) * (stakes + dynamics.average(jnp.abs(rises)))
        excess = (sign * (problem.rewards + dynamics.average(rises)) + rounding).max(0)
        violated = ~(excess <= 0) & ~held
        moved = jnp.maximum(sign * bound + excess, jnp.nextafter(sign * bound, jnp.inf))
        return jnp.where(violated, sign * moved, bound), violated.any(), num_steps + 1

    def unfinished(state: tuple) -> Array:
        return state[1] & (state[2] < max_steps) & jnp.isfinite(state[0]).all()

    bound, violated, _ = lax.while_loop(unfinished, step, (values, True, 0))
    return jnp.where(violated, sign * jnp.inf, bound)
