"""The optimum of a discounted or episodic problem: the iteration, and what follows it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from probjax._core.batching import update_if
from probjax._core.progress import ProgressBar
from probjax.mdp._bellman import Problem, Replies
from probjax.mdp._certificate import error_bound
from probjax.mdp._dynamics import greedy
from probjax.mdp._endings import plan_endings
from probjax.mdp._graph import first
from probjax.mdp._iteration import run_stages
from probjax.mdp._nature import reply
from probjax.mdp._rounding import reward_errors
from probjax.mdp._settling import NEARLY_ONE, Settled, settle
from probjax.mdp._stopping import Settings, Task, default_tolerance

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
    found = _iterate(task)
    if not problem.is_plain:
        found = update_if(undiscounted, lambda: _settle(problem, found, settings), found)
    if task.bar:
        task.bar.close(found.num_iters)
    if certify:
        due = undiscounted & found.converged
        found = update_if(due, lambda: _certify(problem, task, found), found)
    values, q_values, advantages = (jnp.where(found.unbounded < 0, x, jnp.nan) for x in found[:3])
    return found._replace(values=values, q_values=q_values, advantages=advantages)


def _plan(problem: Problem, settings: Settings, undiscounted: Array) -> Task:
    if not problem.is_plain:
        problem = problem._replace(discount=jnp.where(undiscounted, NEARLY_ONE, problem.discount))
    episodic = undiscounted & problem.is_plain
    # A terminal state that earns no entropy fixes the level of the values. Else it is estimated.
    terminal = problem.terminal()
    if problem.temperature is not None:
        terminal &= problem.temperature == 0
    levelled = ~(terminal.any() | (problem.discount == 1) | settings.never_stop)
    bar = ProgressBar("MDP", settings.max_iters) if settings.progress else None
    endings = plan_endings(problem, episodic)
    return Task(problem, settings, episodic, endings, levelled, reward_errors(problem), bar)


def _iterate(task: Task) -> Optimum:
    stage, found = run_stages(task)
    problem, q_values = stage.of(task.problem), found.q_values
    policy = jnp.where(task.episodic, found.policy, greedy(q_values)[1])
    return Optimum(
        found.values,
        stage.base + (q_values + found.level),
        q_values - problem.worth(q_values),
        policy,
        reply(problem.following(problem.choose(q_values, policy)), found.guess),
        task.endings.stranded,
        found.verdict.bound,
        found.num_iters,
        found.verdict.converged & (task.endings.stranded < 0),
    )


def _settle(problem: Problem, near: Optimum, settings: Settings) -> Optimum:
    choices = near.values, near.advantages, near.policy, near.replies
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
        found.stable & (found.stranded < 0),
    )


def _certify(problem: Problem, task: Task, found: Optimum) -> Optimum:
    tol = default_tolerance(task, found.values, found.policy)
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
