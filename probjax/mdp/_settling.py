"""Discount 1 with a soft maximum, or with nature choosing.

No one side can then see to it that episodes end. But a discount just below 1 shows each side
when to wait and when to go, and from there only strict improvements are made.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax.mdp._bellman import Problem, Replies
from probjax.mdp._chain import MAX_SWEEPS, Chain, solve_differences, sweeps_per_factorization
from probjax.mdp._dynamics import greedy, pick
from probjax.mdp._graph import ended, first, reaches
from probjax.mdp._nature import play_out, reply
from probjax.mdp._rounding import soft_error, unit_roundoff
from probjax.mdp._stopping import Settings

# States that never end get huge values of the right sign, so that the loser looks for a way out.
_ENDLESS_DISCOUNT = 1 - 2.0**-20
_ENDLESS_SWEEPS = 2**11
_LASTING = 2**10


class Settled(NamedTuple):
    """Both sides' choices and their values. `stranded` is a state that never ends, or -1."""

    values: Float[Array, " S"]
    q_values: Float[Array, "A S"]
    policy: Int[Array, " S"]
    replies: Replies | None
    stranded: Int[Array, ""]
    num_iters: Int[Array, ""]
    work: Int[Array, ""]
    stable: Bool[Array, ""]


def settle(problem: Problem, start: Settled, settings: Settings) -> Settled:
    """Policy iteration from the solution at a discount just below 1."""
    paid = problem.stakes() if problem.payments is None else jnp.abs(problem.payments)
    evaluate = functools.partial(_evaluate, paid.max())

    def improve(last: Settled) -> Settled:
        following = problem.following_choice(last.q_values, last.policy)
        values, work, replies = play_out(following, last.values, last.replies, evaluate)
        stranded = first(~_endings(following.against(replies))[1])
        q_values = problem.backup(values)
        best, policy = greedy(q_values)
        margin = 16 * unit_roundoff(best) * (jnp.abs(best) + jnp.abs(values))
        policy = jnp.where(best > pick(q_values, last.policy) + margin, policy, last.policy)
        followed = following.worth(following.backup(values))
        gaining = problem.worth(q_values) > followed + margin + 4 * soft_error(problem)
        if problem.weights is None:
            gaining |= policy != last.policy
        following = problem.following_choice(q_values, policy)
        answers = reply(following, values, replies)
        stable = ~gaining.any() & (replies is None or (answers == replies).all())
        effort = last.num_iters + 1, last.work + work
        return Settled(values, q_values, policy, answers, stranded, *effort, stable)

    def unfinished(last: Settled) -> Array:
        return (~last.stable | settings.never_stop) & settings.allows(last.num_iters, last.work)

    return lax.while_loop(unfinished, improve, start)


def _endings(fixed: Problem) -> tuple[Array, Array]:
    """The states in which the episode is over, and those from which it can be."""
    over = ended(fixed)
    return over, reaches(fixed.markov_chain(), over)


def _evaluate(largest_reward: Array, fixed: Problem, values: Array) -> tuple[Array, Array]:
    over, ending = _endings(fixed)
    discounts = jnp.where(over, 0, jnp.where(ending, fixed.discount, _ENDLESS_DISCOUNT))
    chain = Chain(fixed.markov_chain(), discounts, jnp.array(False))
    sweeps = sweeps_per_factorization(chain.dynamics)
    sweeps = sweeps or jnp.where(ending.all(), MAX_SWEEPS, _ENDLESS_SWEEPS)
    rewards = fixed.worth(fixed.rewards)
    # Sweeps go on far below rounding, for the sake of states that are small beside others.
    values, work = solve_differences(chain, rewards, sweeps, unit_roundoff(values) ** 2, True)
    # Unless they cancel, even tiny rewards that never end must outweigh any that do.
    lasting = jnp.abs(values) > _LASTING * jnp.where(ending, 0, jnp.abs(rewards)).max()
    beyond = 2 * (largest_reward + jnp.where(ending, jnp.abs(values), 0).max())
    return values + jnp.where(lasting & ~ending, jnp.sign(values) * beyond, 0), work
