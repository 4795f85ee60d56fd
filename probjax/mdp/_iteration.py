"""Modified policy iteration, of which value and policy iteration are the two extremes.

Each iteration is a backup, then some evaluation of the greedy policy. With r = backup(V) - V,
the optimum lies within discount / (1 - discount) * [min r, max r] of the backup (MacQueen, 1966).
When rounding keeps that interval too wide, the values so far become a base, and the same
iteration solves for the small correction to it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core.batching import skip_unless, update_if
from probjax._core.reductions import extremes
from probjax._numerics.series import SLOW
from probjax.mdp._bellman import Problem
from probjax.mdp._chain import MAX_SWEEPS, Chain, solve_differences, sweeps_per_factorization
from probjax.mdp._dynamics import Dynamics, greedy, pick
from probjax.mdp._endings import improve
from probjax.mdp._nature import play_out, reply
from probjax.mdp._rounding import advantages, contention, payment_advantages, unit_roundoff
from probjax.mdp._stopping import Parts, Stage, Task, Verdict, judge

# Between backups, `solve` sweeps until the residual has fallen this far, or this many times.
_EVALUATION_RTOL = 0.003
_SWEEPS = 20
_SWEEPS_IF_STABLE = 500
# The values of a policy that ends are taken to be off by up to this many roundings.
_NOISE = 64


class Iterate(NamedTuple):
    """A backup of `guess`. It and `q_values` lack the stage's base and the common `level`."""

    guess: Float[Array, " S"]
    q_values: Float[Array, "A S"]
    level: Float[Array, ""]
    values: Float[Array, " S"]
    policy: Int[Array, " S"]
    verdict: Verdict
    num_iters: Int[Array, ""]
    work: Int[Array, ""]


def run_stages(task: Task) -> tuple[Stage, Iterate]:
    """The last stage, and its last backup."""
    problem = task.problem

    def run(state: tuple[Stage, Iterate, Array]) -> tuple[Stage, Iterate, Array]:
        stage, last, _ = state
        found = _iterate(task, stage, last)
        go_on = found.verdict.stalled & ~found.verdict.converged & (task.endings.stranded < 0)
        go_on &= ~(task.warming & problem.is_plain) & task.settings.allows(
            found.num_iters, found.work
        )
        go_on &= (stage.number < 2) | (found.verdict.bound < 0.9 * last.verdict.bound)
        return update_if(go_on, lambda: _next_stage(problem, stage, found), stage), found, go_on

    zeros, zero, no = jnp.zeros_like(problem.rewards[0]), jnp.int32(0), jnp.array(False)
    inf = jnp.full_like(problem.discount, jnp.inf)
    errors = jnp.zeros_like(problem.rewards) if task.reward_errors is None else task.reward_errors
    rewards = problem.rewards
    if problem.game_payments is not None:
        rewards = jnp.broadcast_to(problem.game_payments, problem.dynamics.probs.shape)
    stage = Stage(zeros, rewards, errors, zero)
    verdict = Verdict(inf, inf, inf, no, no)
    found = Iterate(
        zeros, problem.rewards, inf, zeros, task.endings.policy, verdict, task.prior_iters, zero
    )
    return lax.while_loop(lambda state: state[2], run, (stage, found, ~no))[:2]


def _next_stage(problem: Problem, stage: Stage, found: Iterate) -> Stage:
    values, u = found.values, unit_roundoff(found.values)
    if problem.is_game:
        payments, error = payment_advantages(problem, values)
        return Stage(values, payments, jnp.full_like(stage.errors, error), stage.number + 1)
    # The last backup nearly was that of `values`, which rules most actions out. Should one of
    # them count after all, the next stage rules out none.
    estimates = found.q_values - problem.worth(found.q_values)
    errors = (1 - problem.discount) * found.verdict.bound + stage.errors
    errors += 32 * u * jnp.abs(values).max() + 4 * u * jnp.abs(estimates)
    errors = jnp.where((stage.number == 0) & (problem.discount < 1), errors, jnp.inf)
    return Stage(values, *advantages(problem, values, estimates, errors), stage.number + 1)


def _iterate(task: Task, stage: Stage, found: Iterate) -> Iterate:
    """Iterate on one stage until it converges, stalls in rounding, or runs out of iterations."""
    settings = task.settings

    def advance(state: tuple[Array, Iterate, Array]) -> tuple[Array, Iterate, Array]:
        guess, last, _ = state
        # At discount 1 a stage opens by evaluating a policy that is known to end.
        opening = task.episodic & (last.num_iters == found.num_iters)
        latest, swept, residuals, resting = _back_up(task, stage, guess, last, opening)
        verdict = latest.verdict
        go_on = ~(verdict.converged | verdict.stalled) & settings.allows(
            latest.num_iters, last.work
        )
        go_on &= jnp.isfinite(verdict.spread) & (task.endings.stranded < 0)

        def evaluate() -> tuple[Array, Array]:
            held, chosen = (pick(latest.q_values, x.policy) for x in (last, latest))
            effort = functools.partial(_effort, task, latest, opening, (held == chosen).all())
            return _evaluate(task, stage, latest, residuals, resting, effort)

        due = go_on & (opening | (settings.method != "value"))
        guess, work = update_if(due, evaluate, (swept, jnp.int32(0)))
        if task.bar:
            task.bar.tick()
        return _centred(task, guess), latest._replace(work=last.work + work), go_on

    guess = jnp.where(stage.number == 0, task.first_guess, 0)
    fresh = found.verdict._replace(spread=jnp.full_like(found.level, jnp.inf))
    start = _centred(task, guess), found._replace(verdict=fresh), jnp.array(True)
    return lax.while_loop(lambda state: state[2], advance, start)[1]


def _back_up(
    task: Task, stage: Stage, guess: Array, last: Iterate, opening: Array
) -> tuple[Iterate, Array, Array, Bool[Array, " S"]]:
    """The iterate; the backup and its residuals, both less their level; the states that rest."""
    problem, num_iters = stage.of(task.problem), last.num_iters + 1
    # The backup of zero needs no pass over the transitions.
    needs_pass = problem.is_game | guess.any()
    future = skip_unless(needs_pass, lambda: problem.future(guess), jnp.zeros_like(stage.errors))
    q_values = problem.rewards + future
    # Where nothing is known yet all actions tie. Taking turns lets news in from all sides.
    best, policy = problem.worth(q_values), greedy(q_values, num_iters)[1]
    floor = jnp.where(task.endings.rest.states & task.episodic, -stage.base, -jnp.inf)
    if problem.is_plain:
        margin, starting = _margin(task, stage, guess, opening), opening & (stage.number == 0)
        choice = task.problem, task.endings, q_values, floor, last.policy, margin, starting
        best, policy = update_if(task.episodic, lambda: improve(*choice), (best, policy))
    rises = best - guess
    least, most = extremes(rises)
    gain = jnp.where(task.levelled, most / 2 + least / 2, 0)
    level = jnp.where(task.levelled, problem.discount * gain / (1 - problem.discount), 0)
    values = stage.base + (best + level)

    def reward_error() -> Array:
        # An error in a reward matters only as far as it could make its action count.
        return (stage.errors - jnp.maximum(best - contention(problem) - q_values, 0)).max()

    inexact = (stage.number > 0) | (task.reward_errors is not None)
    error = update_if(inexact, reward_error, jnp.zeros_like(gain))
    parts = Parts(rises - gain, guess, future, best, level, values, error)
    verdict = judge(task, stage, last.verdict, parts, policy, num_iters)
    verdict = verdict._replace(
        stalled=verdict.stalled & ~opening, converged=verdict.converged & ~opening
    )
    latest = Iterate(guess, q_values, level, values, policy, verdict, num_iters, last.work)
    return latest, best - gain, parts.residuals, best <= floor


def _margin(task: Task, stage: Stage, guess: Array, opening: Array) -> Array:
    """At discount 1, how much an action must gain to replace another."""
    margin = unit_roundoff(guess) * (jnp.abs(stage.base) + _NOISE * jnp.abs(guess))
    # A correction, and value iteration, open with no guess that they could choose by.
    blind = (stage.number > 0) | (task.settings.method == "value")
    return jnp.where(opening & blind, jnp.inf, margin)


def _centred(task: Task, x: Array) -> Array:
    return x - jnp.where(task.levelled, x.mean(), 0)


def _evaluate(
    task: Task, stage: Stage, latest: Iterate, residuals: Array, resting: Array, effort: Callable
) -> tuple[Array, Array]:
    """A guess that is some of the way to the values of the latest policy, and the work done."""
    problem = stage.of(task.problem)
    following = problem.following_choice(latest.q_values, latest.policy)

    def step(fixed: Problem, guess: Array) -> tuple[Array, Array]:
        rest = residuals
        if problem.is_game:
            rest = _centred(task, fixed.worth(fixed.backup(guess)) - guess)
        chain = Chain(fixed.markov_chain(), jnp.where(resting, 0, fixed.discount), task.levelled)
        rise, work = solve_differences(chain, rest, *effort(chain.dynamics))
        return guess + rise, work

    return play_out(following, latest.guess, reply(following, latest.guess), step)[:2]


def _effort(
    task: Task, latest: Iterate, opening: Array, stable: Array, chain: Dynamics
) -> tuple[Array, Array, Array]:
    """The most sweeps, the fall in the residual to stop at, and whether to factorise after."""
    cost, verdict = sweeps_per_factorization(chain), latest.verdict
    in_full = opening | (task.settings.method == "policy") | task.problem.is_game
    # A policy that no longer changes is worth solving for, if sweeps have proved slow.
    in_full |= stable & (task.episodic | ((latest.work >= SLOW) & (cost is None)))
    sweeps = jnp.where(stable & (cost is None), _SWEEPS_IF_STABLE, _SWEEPS)
    least_rtol = jnp.where(in_full, jnp.finfo(verdict.aim.dtype).eps, _EVALUATION_RTOL)
    rtol = jnp.maximum(verdict.aim / verdict.spread / 4, least_rtol)
    # Factorising starts once sweeps have cost as much, so neither choice can lose by much.
    may_factor = in_full | (latest.num_iters * _SWEEPS >= (cost or 0))
    return jnp.where(in_full, cost or MAX_SWEEPS, sweeps), rtol, may_factor
