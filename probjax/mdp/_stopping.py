"""What a solve is asked for, what each backup proves, and when to stop."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from probjax._core.batching import select
from probjax._core.progress import ProgressBar
from probjax._core.reductions import largest
from probjax.mdp._bellman import Problem
from probjax.mdp._chain import MAX_WORK
from probjax.mdp._dynamics import pick
from probjax.mdp._endings import Endings
from probjax.mdp._rounding import soft_error, sum_roundoff, unit_roundoff

MAX_ITERS = 10_000
# The default tolerance as a share of the largest value. Iteration aims at a tenth of it, and
# leaves the rest to the bound's worst-case allowance for rounding.
_DEFAULT_TOLERANCE = {"float32": 1e-4, "float64": 1e-10}
# Where rounding allows, no state is resolved over this many times more coarsely than that share.
_UNEVEN = 100
# A soft policy feels small errors, and its last digits cost only one more Newton step.
_SOFT_AIM = 1000
# At discount 1, residuals are driven below rounding for episodes of this many steps.
_LONG_EPISODE = 1024


class Settings(NamedTuple):
    """`method` is "value", "policy" or "modified". A `tol` of None is the default."""

    method: str
    tol: Array | float | None
    max_iters: int
    progress: bool = False

    @property
    def never_stop(self) -> Array:
        return jnp.asarray(self.tol is not None and self.tol == 0)

    def allows(self, num_iters: Array, work: Array) -> Array:
        """Whether to go on after so many backups, and so many sweeps between them."""
        max_work = min(MAX_WORK * max(self.max_iters // MAX_ITERS, 1), 2**30)
        return (num_iters < self.max_iters) & ((work < max_work) | self.never_stop)


class Task(NamedTuple):
    """What stays the same throughout a solve.

    Attributes:
        episodic: whether the discount is 1, and only policies that end are tried.
        levelled: as in `Chain`.
        prior_iters: the backups that went into `first_guess`.
        warming: whether this is only a start for discount 1, which may stop whatever `tol` is.
    """

    problem: Problem
    settings: Settings
    episodic: Bool[Array, ""]
    endings: Endings
    levelled: Bool[Array, ""]
    reward_errors: Float[Array, "A S"] | None
    bar: ProgressBar | None
    first_guess: Float[Array, " S"]
    prior_iters: Int[Array, ""]
    warming: Bool[Array, ""]


class Stage(NamedTuple):
    """The MDP for the correction to `base`, whose rewards are off by at most `errors`.

    `rewards` are per successor if nature chooses. Stage 0 is the MDP itself.
    """

    base: Float[Array, " S"]
    rewards: Float[Array, "A S"] | Float[Array, "S A B"]
    errors: Float[Array, "A S"]
    number: Int[Array, ""]

    def of(self, problem: Problem) -> Problem:
        if problem.is_game:
            return problem._replace(payments=self.rewards)
        return problem._replace(rewards=self.rewards, payments=None)


class Parts(NamedTuple):
    """The quantities in a backup whose sizes bound its error."""

    residuals: Array
    guess: Array
    future: Array
    best: Array
    level: Array
    values: Array
    error: Array


class Verdict(NamedTuple):
    """What a backup proves. `spread` is its largest residual, and `aim` the one to reach."""

    bound: Float[Array, ""]
    spread: Float[Array, ""]
    aim: Float[Array, ""]
    converged: Bool[Array, ""]
    stalled: Bool[Array, ""]


def relative_tolerance(values: Array) -> float:
    return _DEFAULT_TOLERANCE[values.dtype.name]


def default_tolerance(task: Task, values: Array, policy: Array, slack: int = 1) -> Array:
    problem, size = task.problem, largest(values)
    # Values that vanish by cancellation are judged on the scale of what rounds in each step.
    if task.reward_errors is not None:
        size = jnp.maximum(size, pick(task.reward_errors, policy).max())
    tol = slack * relative_tolerance(size) * size
    if problem.temperature is None:
        return tol
    horizon = jnp.where(problem.discount == 1, _LONG_EPISODE, 1 / (1 - problem.discount))
    return jnp.maximum(tol, 4 * jnp.max(soft_error(problem)) * horizon)


def _finer(tol: Array, task: Task, values: Array, policy: Array) -> Array:
    """`tol`, or less if some states are so small beside others that it would drown them."""
    scales = jnp.maximum(jnp.abs(values), jnp.abs(pick(task.problem.rewards, policy)))
    smallest = jnp.where(scales > 0, scales, jnp.inf).min()
    return jnp.clip(_UNEVEN * relative_tolerance(tol) * smallest, unit_roundoff(tol) * tol, tol)


def judge(
    task: Task, stage: Stage, last: Verdict, parts: Parts, policy: Array, num_iters: Array
) -> Verdict:
    """Bound the error of a backup, and decide whether to stop."""
    spread, guess, future, best, level, size, error = map(largest, parts)
    problem, tol, u = task.problem, task.settings.tol, unit_roundoff(size)
    discount, noise = problem.discount, u * (guess + best)
    # The sums over successors and the rows' own sums, then the few operations around them.
    rounding = sum_roundoff(problem) * (guess + (best if problem.is_game else future))
    rounding += 8 * noise + error + jnp.max(soft_error(problem))
    drift = discount * spread * (1 + 8 * u) / (1 - discount)
    bound = drift + rounding / (1 - discount) + 5 * u * level + 2 * u * size
    bound = jnp.where(discount == 1, jnp.inf, bound)
    # Exact backups always shrink the spread, but on a periodic chain their rounding builds up.
    laps = jnp.minimum(1 / (1 - discount), num_iters / 8) if task.settings.method == "value" else 0
    within_rounding = spread <= rounding + 8 * noise * jnp.where(discount == 1, 0, laps)
    stalled = (spread <= 2 * noise) | (within_rounding & (spread >= last.spread))
    if problem.weights is not None:
        # A mean over actions rounds on the scale of its terms, which a correction does not shrink.
        stalled |= (stage.number > 0) & (spread >= last.spread)
    default_tol = default_tolerance(task, parts.values, policy)
    fine_tol = _finer(default_tol, task, parts.values, policy)
    if tol is None:
        aim = fine_tol / (10 if problem.temperature is None else _SOFT_AIM)
        converged = bound <= jnp.where(stage.number == 0, fine_tol, default_tol)
        converged &= (drift <= aim) | stalled
        # If only the allowance for rounding is in the way, more of the same is no use.
        stalled |= drift <= aim
    else:
        aim, converged = tol / 2, bound <= tol
    discounted = Verdict(
        bound, spread, aim * (1 - discount), converged & (bound < jnp.inf), stalled
    )

    # At discount 1 the bound is found afterwards, from values corrected once.
    aim = u * fine_tol / relative_tolerance(size) / _LONG_EPISODE
    stalled |= spread <= aim
    undiscounted = Verdict(bound, spread, aim, stalled & (stage.number > 0), stalled)
    verdict = select(task.episodic, undiscounted, discounted)
    may_stop = ~task.settings.never_stop | task.warming
    return verdict._replace(
        converged=verdict.converged & may_stop, stalled=verdict.stalled & may_stop
    )
