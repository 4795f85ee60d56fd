"""An error bound at discount 1, where no contraction gives one.

Values that no backup can raise are above the optimum, and values that no backup can lower are
below it, provided that no endless cycle is all that holds them up. Both are found by nudging
the solution, counting rounding against each.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax.mdp._bellman import Problem
from probjax.mdp._chain import solve_exactly
from probjax.mdp._graph import ended, reaches
from probjax.mdp._rounding import soft_error, sum_roundoff

# The search for a bound gives up after visiting about this many successors.
_MAX_WORK = 2**33
# Any positive share will do. What holds with a shade of discounting rests on no cycle.
_SHADE = 2.0**-60


def error_bound(
    problem: Problem, values: Float[Array, " S"], policy: Int[Array, " S"], resting: Array
) -> Array:
    """A proof of how close `values` is to the optimum, or inf if none is found.

    A plain problem's policy is known to be `resting` in some states, and must reach them.
    """
    following = problem.following_choice(problem.rewards, policy)
    upper = _nudge(problem, values, 1, jnp.zeros_like(resting), problem.is_plain)
    soft = problem.temperature is not None
    lower = _nudge(problem if soft else following, values, -1, resting, problem.is_plain)
    bound = jnp.maximum(upper - values, values - lower).max() * (1 + jnp.finfo(values.dtype).eps)
    if problem.is_plain:
        return jnp.where(reaches(following.dynamics, resting).all(), bound, jnp.inf)
    return bound


def is_seen_to_end(fixed: Problem) -> Bool[Array, ""]:
    """Whether the chance of ending, which is 1, comes out near that in this precision."""
    over = ended(fixed)
    discounts = jnp.where(over, 0, fixed.discount)
    chances = solve_exactly(fixed.markov_chain(), discounts, over.astype(discounts.dtype))
    return (jnp.abs(chances - 1) < 0.5).all()


def _nudge(
    problem: Problem, values: Array, sign: int, held: Bool[Array, " S"], ends: bool
) -> Array:
    dynamics, roundoff = problem.dynamics, 2 * sum_roundoff(problem)
    max_steps = min(max(_MAX_WORK // dynamics.probs.size, 2000), 10**6)
    stakes = problem.stakes()

    def rise(there: Array, here: Array, paid: Array | int = 0) -> Array:
        # In terms of differences, a cycle of equal values has no rounding at all.
        allowance = roundoff * (jnp.abs(there - here) + jnp.abs(paid))
        allowance += 0 if ends else _SHADE * jnp.maximum(-sign * there, 0)
        return paid + (there - here) + sign * allowance

    def step(state: tuple) -> tuple:
        bound, _, num_steps = state
        here = bound[:, None, None]
        if problem.game_payments is not None:
            future = problem.extreme(rise, bound, here, problem.game_payments)
        else:
            future = dynamics.average(rise, bound, here) + sign * roundoff * stakes
        excess = sign * problem.worth(problem.rewards + future) + soft_error(problem)
        violated = ~(excess <= 0) & ~held
        moved = jnp.maximum(sign * bound + excess, jnp.nextafter(sign * bound, jnp.inf))
        return jnp.where(violated, sign * moved, bound), violated.any(), num_steps + 1

    def unfinished(state: tuple) -> Array:
        return state[1] & (state[2] < max_steps) & jnp.isfinite(state[0]).all()

    bound, violated, _ = lax.while_loop(unfinished, step, (values, True, 0))
    return jnp.where(violated, sign * jnp.inf, bound)
