"""Relative value iteration, which finds a good first policy for the long-run average.

A poor policy can take an astronomical time to mix. Sweeps do not mind that; exact evaluation does.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.batching import update_if
from probjax._numerics.series import sum_in_rounds
from probjax.mdp._bellman import Problem
from probjax.mdp._chain import Chain
from probjax.mdp._dynamics import greedy, pick
from probjax.mdp._rounding import unit_roundoff

_SWEEPS = 32
_SWEEP_RTOL = 0.003
# How far the policy may be from the best gain. A dense model mixes in a step or two, so there a
# backup costs more than the exact evaluation that it might save.
_NEAR_IF_SPARSE = 1e-4
_NEAR_IF_DENSE = 1e-2


class Estimate(NamedTuple):
    """Values up to a constant, their greedy policy, and the number of backups made."""

    values: Float[Array, " S"]
    policy: Int[Array, " S"]
    num_iters: Int[Array, ""]


def first_estimate(problem: Problem) -> Estimate:
    best, policy = greedy(problem.rewards)
    return Estimate(best - best.mean(), policy, jnp.int32(0))


def sweep(problem: Problem, start: Estimate, min_iters: Array, max_iters: int) -> Estimate:
    """Iterate until the policy is nearly the best, or has not changed for a while."""
    near = _NEAR_IF_DENSE if problem.dynamics.successors is None else _NEAR_IF_SPARSE
    # News travels at least one state in each iteration.
    enough = 2 * len(start.values) + 20

    def advance(state: tuple[Estimate, Array, Array]) -> tuple[Estimate, Array, Array]:
        (guess, old, num_iters), changed, _ = state
        q_values = problem.backup(guess)
        # Where nothing is known yet all actions tie. Taking turns lets news in from all sides.
        best, policy = greedy(q_values, num_iters)
        rises = best - guess
        margin = 2 * _SWEEPS * unit_roundoff(best) * jnp.abs(best).max()
        changed = jnp.where((best > pick(q_values, old) + margin).any(), num_iters, changed)
        # The best gain lies among the rises. If they stay apart, news may still be on its way.
        apart = jnp.ptp(rises) > near * jnp.abs(rises).max() + margin
        go_on = apart & (num_iters <= 1.5 * changed) & (num_iters < enough)
        go_on = (go_on | (num_iters < min_iters)) & (num_iters + 1 < max_iters)

        def evaluate() -> Array:
            chain = Chain(problem.dynamics.under(policy), jnp.ones_like(guess), jnp.array(True))
            steps, b = [chain.sweeps()[1]], rises - rises.mean()
            return guess + sum_in_rounds(steps, b, _SWEEPS, _SWEEP_RTOL, tapered=True).total

        return Estimate(update_if(go_on, evaluate, guess), policy, num_iters + 1), changed, go_on

    state = start, start.num_iters, jnp.array(True)
    return lax.while_loop(lambda state: state[2], advance, state)[0]
