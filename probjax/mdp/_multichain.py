"""Policy iteration for the long-run average, with any number of recurrent classes.

An action is better if it leads to a larger gain or, at equal gains, to a larger bias (Howard,
1960). When the bias is so large that its rounding hides the gain, it becomes a base, and the
same iteration solves for the correction to it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.batching import update_if
from probjax._numerics.fixed_point import sum_tapered
from probjax.mdp._bellman import Problem
from probjax.mdp._chain import Chain
from probjax.mdp._dynamics import greedy, is_chosen, pick
from probjax.mdp._long_run import gain_and_bias
from probjax.mdp._model import AverageSolution
from probjax.mdp._rounding import unit_roundoff
from probjax.mdp._stopping import relative_tolerance

# The first policy comes from rounds of this many sweeps, and may be this far from the best gain.
_SWEEPS = 32
_SWEEP_RTOL = 0.003
_NEAR = 1e-4


class _Iterate(NamedTuple):
    """`rewards` are the model's plus the drift of `base`, which leaves every gain as it is."""

    base: Float[Array, " S"]
    rewards: Float[Array, "A S"]
    noise: Float[Array, ""]
    found: AverageSolution


def optimize_average(problem: Problem, max_iters: int) -> AverageSolution:
    """Solve `problem`, whose discount is 1."""
    stakes = problem.stakes()
    u, rtol = unit_roundoff(stakes), relative_tolerance(stakes) / 10

    def iterate(state: tuple[_Iterate, Array]) -> tuple[_Iterate, Array]:
        base, rewards, last_noise, last = state[0]
        chain = problem.dynamics.under(last.policy)
        gain, correction = gain_and_bias(chain, pick(rewards, last.policy), base)
        q_values = rewards + problem.future(correction)
        size, stake, bias = jnp.abs(gain).max(), pick(stakes, last.policy), base + correction
        noise = jnp.abs(pick(q_values, last.policy) - correction - gain).max()
        noise += 8 * u * (size + jnp.abs(correction).max())
        # A gain that vanishes by cancellation is judged on the scale of the rewards' rounding.
        precise = noise <= jnp.maximum(rtol * size, 4 * u * stake.max())
        margin = 2 * noise + rtol / 4 * jnp.maximum(jnp.abs(gain), stake)
        policy = _improve(problem, gain, q_values, last.policy, noise, margin)
        policy = jnp.where(precise, policy, last.policy)
        converged, num_iters = precise & (policy == last.policy).all(), last.num_iters + 1
        go_on = ~converged & (precise | (noise < last_noise / 2)) & (num_iters < max_iters)
        policy = jnp.where(go_on, policy, last.policy)
        base, rewards = update_if(
            go_on & ~precise,
            lambda: (bias, problem.rewards + problem.dynamics.drift(bias)),
            (base, rewards),
        )
        found = AverageSolution(gain, bias, policy, num_iters, converged)
        return _Iterate(base, rewards, jnp.where(precise, jnp.inf, noise), found), go_on

    zeros, no = jnp.zeros_like(stakes[0]), jnp.array(False)
    found = AverageSolution(zeros, zeros, *_first_policy(problem, max_iters // 2), no)
    start = _Iterate(zeros, problem.rewards, jnp.full_like(problem.discount, jnp.inf), found)
    return lax.while_loop(lambda state: state[1], iterate, (start, ~no))[0].found


def _improve(
    problem: Problem, gain: Array, q_values: Array, old: Array, noise: Array, margin: Array
) -> Array:
    """Switch where gains rise by more than `noise` explains, or q-values by over `margin`."""

    def compare_gains() -> tuple[Array, Array]:
        # A step between equal gains is exact, so even a tiny chance of a better one counts.
        changes = problem.dynamics.drift(gain)
        doubts = 2 * noise * problem.dynamics.average(jnp.not_equal, gain, gain[:, None, None])
        return changes - doubts, (changes + doubts >= 0) | is_chosen(q_values, old)

    level = jnp.zeros_like(q_values), jnp.ones_like(q_values, bool)
    rises, no_loss = update_if((gain != gain[0]).any(), compare_gains, level)
    best, by_bias = greedy(jnp.where(no_loss, q_values, -jnp.inf))
    rise, by_gain = greedy(rises)
    policy = jnp.where(best > pick(q_values, old) + margin, by_bias, old)
    return jnp.where(rise > jnp.maximum(pick(rises, old), 0), by_gain, policy)


def _first_policy(problem: Problem, max_iters: int) -> tuple[Int[Array, " S"], Int[Array, ""]]:
    """A good policy by relative value iteration, and the number of backups made.

    A poor policy can take an astronomical time to mix, which only sweeps do not mind.
    """
    guess, policy = greedy(problem.rewards)
    if len(problem.rewards) == 1:
        return policy, jnp.int32(0)
    # A dense model mixes in a step or two, so a backup costs more than an exact evaluation.
    near = _NEAR if problem.dynamics.successors is not None else _NEAR**0.5

    def advance(state: tuple) -> tuple:
        guess, old, num_iters, changed, _ = state
        q_values = problem.backup(guess)
        # Where nothing is known yet all actions tie. Taking turns lets news in from all sides.
        best, policy = greedy(q_values, num_iters)
        rises = best - guess
        margin = 2 * _SWEEPS * unit_roundoff(best) * jnp.abs(best).max()
        changed = jnp.where((best > pick(q_values, old) + margin).any(), num_iters, changed)
        # The best gain lies among the rises. If they stay apart, news may still be on its way.
        go_on = jnp.ptp(rises) > near * jnp.abs(rises).max() + margin
        go_on &= (num_iters <= 1.5 * changed) & (num_iters < min(max_iters, 2 * len(guess) + 20))

        def evaluate() -> Array:
            chain = Chain(problem.dynamics.under(policy), jnp.ones_like(guess), jnp.array(True))
            return (
                guess
                + sum_tapered(chain.sweeps()[1], rises - rises.mean(), _SWEEPS, _SWEEP_RTOL)[0]
            )

        return update_if(go_on, evaluate, guess), policy, num_iters + 1, changed, go_on

    start = guess - guess.mean(), policy, jnp.int32(0), jnp.int32(0), jnp.array(True)
    return lax.while_loop(lambda state: state[4], advance, start)[1:3]
