"""Modified policy iteration, of which value and policy iteration are the two extremes.

Each iteration is a backup, then some evaluation of the greedy policy. With r = backup(V) - V,
the optimum lies within discount / (1 - discount) * [min r, max r] of the backup (MacQueen, 1966).
When rounding keeps that interval too wide, the values so far become a base, and the same
iteration solves for the small correction to it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.batching import update_if
from probjax._core.progress import ProgressBar
from probjax.mdp import _undiscounted
from probjax.mdp._bellman import Problem, greedy
from probjax.mdp._chain import MAX_SWEEPS, Chain, solve_differences, sweeps_per_factorization
from probjax.mdp._model import Solution
from probjax.mdp._rounding import advantages, reward_errors
from probjax.mdp._stopping import Parts, Settings, Stage, Task, Verdict, default_tolerance, judge

# At discount 1 the bound grows with the length of an episode, so a wider one is accepted.
_UNDISCOUNTED_SLACK = 100

# Between backups, `solve` sweeps until the residual has fallen this far, or this many times.
_EVALUATION_RTOL = 0.003
_SWEEPS = 20
_SWEEPS_IF_STABLE = 500


class _Iterate(NamedTuple):
    values: Float[Array, " S"]
    policy: Int[Array, " S"]
    q_values: Float[Array, "A S"]
    verdict: Verdict
    num_iters: Int[Array, ""]


def optimize(problem: Problem, settings: Settings, *, certify: bool = True) -> Solution:
    """Solve `problem`; `q_values` is [A, S]. Unless asked to `certify`, discount 1 has no bound."""
    undiscounted = problem.discount == 1
    endings = _undiscounted.plan_endings(problem)
    # A terminal state fixes the level of the values; without one it is estimated.
    levelled = ~(problem.terminal().any() | undiscounted | settings.never_stop)
    bar = ProgressBar("MDP", settings.max_iters) if settings.progress else None
    task = Task(problem, settings, endings, levelled, reward_errors(problem), bar)
    found = _run_stages(task)
    if bar:
        bar.close(found.num_iters)

    bound, converged = found.verdict.bound, found.verdict.converged & endings.possible
    finite = endings.possible
    if certify:
        settled = undiscounted & converged
        bound = update_if(
            settled,
            lambda: _undiscounted.error_bound(problem, endings, found.values, found.policy),
            bound,
        )
        tol = default_tolerance(task, found.values, found.policy)
        # These are the values of ending. An action that still gains much can do so for ever.
        finite &= ~settled | (found.q_values <= found.values + tol).all()
        converged &= bound <= (_UNDISCOUNTED_SLACK * tol if settings.tol is None else settings.tol)
    values, q_values = (jnp.where(finite, x, jnp.nan) for x in (found.values, found.q_values))
    return Solution(values, found.policy, q_values, bound, found.num_iters, converged)


def _run_stages(task: Task) -> _Iterate:
    problem = task.problem

    def run(state: tuple[Stage, _Iterate, Array]) -> tuple[Stage, _Iterate, Array]:
        stage, last, _ = state
        found = _iterate(task, stage, last)
        go_on = found.verdict.stalled & ~found.verdict.converged & task.endings.possible
        go_on &= found.num_iters < task.settings.max_iters
        go_on &= (stage.number == 0) | (found.verdict.bound < 0.9 * last.verdict.bound)

        def correct() -> Stage:
            return Stage(found.values, *advantages(problem, found.values), stage.number + 1)

        return update_if(go_on, correct, stage), found, go_on

    zeros, zero, no = jnp.zeros_like(problem.rewards[0]), jnp.int32(0), jnp.array(False)
    inf = jnp.full_like(problem.discount, jnp.inf)
    errors = jnp.zeros_like(problem.rewards) if task.reward_errors is None else task.reward_errors
    stage = Stage(zeros, problem.rewards, errors, zero)
    found = _Iterate(
        zeros, task.endings.policy, problem.rewards, Verdict(inf, inf, inf, no, no), zero
    )
    return lax.while_loop(lambda state: state[2], run, (stage, found, ~no))[1]


def _iterate(task: Task, stage: Stage, found: _Iterate) -> _Iterate:
    """Iterate on one stage until it converges, stalls in rounding, or runs out of iterations."""
    problem, settings, endings, levelled, _, bar = task
    discount, undiscounted = problem.discount, problem.discount == 1
    floor = jnp.where(endings.rest.states, -stage.base, -jnp.inf)

    def centred(x: Array) -> Array:
        return x - jnp.where(levelled, x.mean(), 0)

    def advance(state: tuple[Array, _Iterate, Array]) -> tuple[Array, _Iterate, Array]:
        guess, last, _ = state
        ahead = problem.dynamics.expect(guess)
        q_values = stage.rewards + discount * ahead
        # At discount 1 the first iteration evaluates a policy that is known to end.
        starting = undiscounted & (last.num_iters == 0)
        best, policy = update_if(
            undiscounted,
            lambda: _undiscounted.improve(problem, endings, q_values, floor, last.policy, starting),
            greedy(q_values),
        )
        rises = best - guess
        gain = jnp.where(levelled, rises.max() / 2 + rises.min() / 2, 0)
        residuals = rises - gain
        level = jnp.where(levelled, discount * gain / (1 - discount), 0)
        values = stage.base + (best + level)
        # An error in a reward matters only as far as it could make its action the best.
        errors = jnp.maximum(stage.errors - jnp.maximum(best - q_values, 0), 0)
        parts = Parts(residuals, guess, guess, ahead, best, level, values, errors)
        verdict = judge(task, stage, last.verdict, parts, default_tolerance(task, values, policy))
        verdict = verdict._replace(stalled=verdict.stalled & ~starting)
        num_iters = last.num_iters + 1
        go_on = ~(verdict.converged | verdict.stalled) & (num_iters < settings.max_iters)
        go_on &= jnp.isfinite(verdict.spread) & endings.possible

        def evaluate() -> Array:
            discounts = jnp.where(best <= floor, 0, discount)
            # Where nothing is known yet all actions tie. Taking turns lets news in from all sides.
            followed = jnp.where(undiscounted, policy, greedy(q_values, num_iters)[1])
            chain = Chain(problem.dynamics.under(followed), discounts, levelled)
            in_full = undiscounted | (settings.method == "policy")
            effort = _effort(chain, in_full, (policy == last.policy).all(), num_iters, verdict)
            return guess + solve_differences(chain, residuals, *effort)

        guess = update_if(go_on & (starting | (settings.method != "value")), evaluate, best - gain)
        if bar:
            bar.tick()
        latest = _Iterate(values, policy, stage.base + (q_values + level), verdict, num_iters)
        return centred(guess), latest, go_on

    guess = jnp.zeros_like(stage.base)
    if settings.method != "value":
        # The backup of zero needs no pass over the transitions.
        guess = jnp.where(undiscounted, 0, stage.rewards.max(0))
    fresh = found.verdict._replace(spread=jnp.full_like(discount, jnp.inf))
    start = centred(guess), found._replace(verdict=fresh), jnp.array(True)
    return lax.while_loop(lambda state: state[2], advance, start)[1]


def _effort(
    chain: Chain, in_full: Array, stable: Array, num_iters: Array, verdict: Verdict
) -> tuple[Array, Array, Array]:
    """The most sweeps, the fall in the residual to stop at, and whether to factorise after."""
    cost = sweeps_per_factorization(chain.dynamics)
    sweeps = jnp.where(stable & (cost is None), _SWEEPS_IF_STABLE, _SWEEPS)
    least_rtol = jnp.where(in_full, jnp.finfo(verdict.aim.dtype).eps, _EVALUATION_RTOL)
    rtol = jnp.maximum(verdict.aim / verdict.spread / 4, least_rtol)
    # Factorising starts once sweeps have cost as much, so neither choice can lose by much.
    may_factor = in_full | (num_iters * _SWEEPS >= (cost or 0))
    return jnp.where(in_full, cost or MAX_SWEEPS, sweeps), rtol, may_factor
