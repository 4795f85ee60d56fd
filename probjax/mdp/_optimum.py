"""The optimum of a discounted or episodic problem: the iteration, and what follows it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core.batching import update_if
from probjax._core.progress import ProgressBar
from probjax.mdp._bellman import Problem, Replies
from probjax.mdp._certificate import error_bound, is_seen_to_end
from probjax.mdp._dynamics import greedy
from probjax.mdp._endings import plan_endings
from probjax.mdp._graph import first
from probjax.mdp._iteration import run_stages
from probjax.mdp._nature import reply
from probjax.mdp._rounding import reward_errors
from probjax.mdp._settling import Settled, settle
from probjax.mdp._stopping import Settings, Task, default_tolerance

# Discount 1 starts from the solution for this one, which shows when to wait and when to go.
_NEARLY_ONE = 1 - 2.0**-12
# At discount 1 the bound grows with the length of an episode, so a wider one is accepted.
_UNDISCOUNTED_SLACK = 100


class Optimum(NamedTuple):
    """A `Solution`, with tables [A, S], and what its derivatives and warnings need.

    Attributes:
        advantages: q_values - values, to more digits than their difference has.
        replies: nature's choices, in the problem that follows the policy.
        unbounded: a state whose value is not finite, or -1.
    """

    values: Float[Array, " S"]
    q_values: Float[Array, "A S"]
    advantages: Float[Array, "A S"]
    policy: Int[Array, " S"]
    replies: Replies | None
    unbounded: Int[Array, ""]
    error_bound: Float[Array, ""]
    num_iters: Int[Array, ""]
    converged: Bool[Array, ""]


def optimize(problem: Problem, settings: Settings, *, certify: bool = True) -> Optimum:
    """Solve `problem`. Unless asked to `certify`, discount 1 has no bound."""
    # A fixed number of backups is made as asked, whether or not they lead anywhere.
    undiscounted = (problem.discount == 1) & ~(settings.never_stop & (settings.method == "value"))
    task = _plan(problem, settings, undiscounted)
    if problem.is_plain:
        found = _iterate_plain(task)
    else:
        near = _iterate(_nearly_undiscounted(task, undiscounted))
        found = update_if(undiscounted, lambda: _settle(problem, near, settings), near)
    if task.bar:
        task.bar.close(found.num_iters)
    verify = _certify if certify else _check_ending
    found = update_if(undiscounted & found.converged, lambda: verify(task, found), found)
    values, q_values, advantages = (jnp.where(found.unbounded < 0, x, jnp.nan) for x in found[:3])
    return found._replace(values=values, q_values=q_values, advantages=advantages)


def _plan(problem: Problem, settings: Settings, undiscounted: Array) -> Task:
    # A terminal state that earns no entropy fixes the level of the values. Else it is estimated.
    terminal = problem.terminal()
    if problem.temperature is not None:
        terminal &= problem.temperature == 0
    levelled = ~(terminal.any() | (problem.discount == 1) | settings.never_stop)
    # The first backup, of zero, is at hand. Only value iteration has to count it.
    guess = jnp.where(settings.method == "value", 0, problem.worth(problem.rewards))
    bar = ProgressBar("MDP", settings.max_iters) if settings.progress else None
    endings, errors = plan_endings(problem, undiscounted), reward_errors(problem)
    start = guess, jnp.int32(0), jnp.array(False)
    return Task(problem, settings, undiscounted, endings, levelled, errors, bar, *start)


def _nearly_undiscounted(task: Task, flag: Array) -> Task:
    discount = jnp.where(flag, _NEARLY_ONE, task.problem.discount)
    problem = task.problem._replace(discount=discount)
    return task._replace(problem=problem, episodic=task.episodic & ~flag, warming=flag)


def _iterate_plain(task: Task) -> Optimum:
    """Discount 1 takes two passes, written as a loop so that they are compiled once."""
    settings = task.settings
    if len(task.problem.rewards) == 1 or settings.method == "value":
        return _iterate(task)

    def run(state: tuple[Optimum, Array, Array]) -> tuple[Optimum, Array, Array]:
        last, warming, _ = state
        start = task._replace(first_guess=last.values, prior_iters=last.num_iters)
        found = _iterate(_nearly_undiscounted(start, warming))
        bound = jnp.where(warming, jnp.inf, found.error_bound)
        found = found._replace(error_bound=bound, converged=found.converged & ~warming)
        return found, jnp.array(False), warming & (found.num_iters < settings.max_iters)

    table, guess, zero = task.problem.rewards, task.first_guess, task.prior_iters
    policy, no = task.endings.policy, jnp.array(False)
    blank = Optimum(guess, table, table, policy, None, zero, guess[0], zero, no)
    start = blank, task.episodic, ~no
    return lax.while_loop(lambda state: state[2], run, start)[0]


def _iterate(task: Task) -> Optimum:
    stage, found = run_stages(task)
    problem, q_values = stage.of(task.problem), found.q_values
    policy = jnp.where(task.episodic, found.policy, greedy(q_values)[1])
    return Optimum(
        found.values,
        stage.base + (q_values + found.level),
        q_values - problem.worth(q_values),
        policy,
        reply(problem.following_choice(q_values, policy), found.guess),
        task.endings.stranded,
        found.verdict.bound,
        found.num_iters,
        found.verdict.converged & (task.endings.stranded < 0),
    )


def _settle(problem: Problem, near: Optimum, settings: Settings) -> Optimum:
    choices = near.values, near.q_values, near.policy, near.replies
    start = Settled(*choices, near.unbounded, near.num_iters, jnp.int32(0), jnp.array(False))
    found = settle(problem, start, settings)
    values = problem.worth(found.q_values)
    return Optimum(
        values,
        found.q_values,
        found.q_values - values,
        found.policy,
        found.replies,
        jnp.where(found.stable, found.stranded, -1),
        jnp.full_like(near.error_bound, jnp.inf),
        found.num_iters,
        found.stable & (found.stranded < 0) & ~settings.never_stop,
    )


def _check_ending(task: Task, found: Optimum) -> Optimum:
    """A policy so slow to end that rounding hides it can leave no residual, and wrong values."""
    problem = task.problem
    fixed = problem.following_choice(found.q_values, found.policy).against(found.replies)
    return found._replace(converged=is_seen_to_end(fixed))


def _certify(task: Task, found: Optimum) -> Optimum:
    problem, tol = task.problem, default_tolerance(task, found.values, found.policy)
    # These are the values of ending. An action that still gains much can do so for ever.
    unbounded = first((found.q_values > found.values + tol).any(0) & problem.is_plain)
    resting = task.endings.rest.states & (found.values == 0)
    bound = update_if(
        unbounded < 0,
        lambda: error_bound(problem, found.values, found.policy, resting),
        found.error_bound,
    )
    tol = task.settings.tol
    if tol is None:
        tol = default_tolerance(task, found.values, found.policy, _UNDISCOUNTED_SLACK)
    return found._replace(unbounded=unbounded, error_bound=bound, converged=bound <= tol)
