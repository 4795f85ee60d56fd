"""Policy iteration for the long-run average, with any number of recurrent classes.

An action is better if it leads to a larger gain or, at equal gains, to a larger bias (Howard,
1960). When the bias is so large that its rounding hides the gain, it becomes a base, and the
same iteration solves for the correction to it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._core.batching import update_if
from probjax.mdp._bellman import Problem
from probjax.mdp._dynamics import greedy, is_chosen, pick
from probjax.mdp._long_run import gain_and_bias
from probjax.mdp._model import AverageSolution
from probjax.mdp._relative import Estimate, first_estimate, sweep
from probjax.mdp._rounding import unit_roundoff
from probjax.mdp._stopping import relative_tolerance

# An action that has lost on gain this often no longer has the benefit of the doubt.
_MAX_SETBACKS = 2


class _Stage(NamedTuple):
    """What is known already, so that only a correction is solved for.

    Attributes:
        rewards: the model's plus the drift of `bias`, which leaves every gain as it is.
        gain: the current policy's, or 0.
        excess: the largest ratio of noise to tolerance in what is known.
    """

    bias: Float[Array, " S"]
    rewards: Float[Array, "A S"]
    gain: Float[Array, " S"]
    excess: Float[Array, ""]


class _Evaluation(NamedTuple):
    """A policy's worth. Each state's `noise` is its rounding, and `margin` a gain worth having."""

    gain: Float[Array, " S"]
    bias: Float[Array, " S"]
    q_values: Float[Array, "A S"]
    noise: Float[Array, " S"]
    margin: Float[Array, " S"]
    excess: Float[Array, ""]
    acceptable: Bool[Array, ""]


def optimize_average(problem: Problem, max_iters: int) -> AverageSolution:
    """Solve `problem`, whose discount is 1."""
    estimate = first_estimate(problem)
    if len(problem.rewards) == 1:
        return _iterate(problem, estimate, max_iters)

    def attempt(state: tuple[Estimate, AverageSolution]) -> tuple[Estimate, AverageSolution]:
        # If some policy could not be evaluated, sweeps go on for much longer before the next try.
        spent = state[1].num_iters
        start = state[0]._replace(num_iters=spent)
        estimate = sweep(problem, start, 4 * spent, max_iters - max_iters // 8 - 1)
        return estimate, _iterate(problem, estimate, max_iters)

    def unfinished(state: tuple[Estimate, AverageSolution]) -> Array:
        return ~state[1].converged & (state[1].num_iters <= max_iters // 2)

    return lax.while_loop(unfinished, attempt, (estimate, _unsolved(estimate)))[1]


def _unsolved(start: Estimate) -> AverageSolution:
    return AverageSolution(start.values, *start, jnp.array(False))


def _iterate(problem: Problem, start: Estimate, max_iters: int) -> AverageSolution:
    stakes = problem.stakes()
    zeros, inf = jnp.zeros_like(stakes[0]), jnp.full_like(problem.discount, jnp.inf)

    def advance(state: tuple) -> tuple:
        stage, last, setbacks, _ = state
        found = _evaluate(problem, stage, last.policy, pick(stakes, last.policy))
        refining = (found.excess > 1) & (found.excess < stage.excess / 2)
        settled = found.acceptable & ~refining
        policy, on_gain = _improve(problem, found, last.policy, setbacks < _MAX_SETBACKS)
        setbacks += is_chosen(setbacks, last.policy) & on_gain & settled
        converged, num_iters = settled & (policy == last.policy).all(), last.num_iters + 1
        go_on = ~converged & (settled | refining) & (num_iters < max_iters)

        def rebase() -> _Stage:
            rewards = problem.rewards + problem.dynamics.drift(found.bias)
            return _Stage(found.bias, rewards, found.gain, found.excess)

        stage = update_if(go_on & refining, rebase, stage._replace(gain=zeros, excess=inf))
        policy = jnp.where(go_on & settled, policy, last.policy)
        latest = AverageSolution(found.gain, found.bias, policy, num_iters, converged)
        return stage, latest, setbacks, go_on

    stage, setbacks = _Stage(zeros, problem.rewards, zeros, inf), jnp.zeros_like(stakes, jnp.uint8)
    state = stage, _unsolved(start), setbacks, jnp.array(True)
    return lax.while_loop(lambda state: state[3], advance, state)[1]


def _evaluate(problem: Problem, stage: _Stage, policy: Array, stakes: Array) -> _Evaluation:
    chain, rewards = problem.dynamics.under(policy), pick(stage.rewards, policy)
    rise, correction = gain_and_bias(chain, rewards - stage.gain, stage.bias)
    gain, bias = stage.gain + rise, stage.bias + correction
    q_values = stage.rewards + problem.future(correction)
    u, rtol = unit_roundoff(gain), relative_tolerance(gain) / 10
    noise = jnp.abs(pick(q_values, policy) - correction - gain)
    noise += 8 * u * (jnp.abs(gain) + jnp.abs(correction))
    # Each state is judged on its own scale if it can be, lest one huge reward excuse all others.
    # Where the gain vanishes, that is the scale of the rewards' rounding.
    scale = jnp.maximum(stakes, jnp.minimum(jnp.abs(bias), stakes.max()))
    floor = 64 * u * u * stakes.max()
    tol = rtol * jnp.abs(gain) + 4 * u * scale + floor
    excess = jnp.where(noise == 0, 0, noise / tol).max()
    margin = 2 * noise + rtol / 4 * jnp.maximum(jnp.abs(gain), scale) + floor
    return _Evaluation(
        gain, bias, q_values, noise + floor, margin, excess, (noise <= tol.max()).all()
    )


def _improve(
    problem: Problem, found: _Evaluation, old: Array, trusted: Array
) -> tuple[Array, Array]:
    """The next policy, and the states in which it switches for the sake of the gain."""
    gain, q_values = found.gain, found.q_values

    def doubt(there: Array, here: Array, noise: Array) -> Array:
        # A step between equal gains is exact, so even a tiny chance of a better one counts.
        return (there != here) * (2 * noise + 16 * unit_roundoff(gain) * jnp.abs(there))

    def compare_gains() -> tuple[Array, Array]:
        changes = problem.dynamics.drift(gain)
        doubts = problem.dynamics.average(
            doubt, gain, *(x[:, None, None] for x in (gain, found.noise))
        )
        return changes - doubts, (changes + trusted * doubts >= 0) | is_chosen(q_values, old)

    level = jnp.zeros_like(q_values), jnp.ones_like(q_values, bool)
    rises, no_loss = update_if((gain != gain[0]).any(), compare_gains, level)
    best, by_bias = greedy(jnp.where(no_loss, q_values, -jnp.inf))
    rise, by_gain = greedy(rises)
    on_gain = rise > jnp.maximum(pick(rises, old), 0)
    policy = jnp.where(best > pick(q_values, old) + found.margin, by_bias, old)
    return jnp.where(on_gain, by_gain, policy), on_gain
