"""What a solve is asked for, what each backup proves, and when to stop."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from probjax._core.batching import select, update_if
from probjax._core.progress import ProgressBar
from probjax.mdp._bellman import Problem, pick
from probjax.mdp._rounding import sum_roundoff, unit_roundoff
from probjax.mdp._undiscounted import Endings

# The default tolerance as a share of the largest value. Iteration aims at a tenth of it, and
# leaves the rest to the bound's worst-case allowance for rounding.
_DEFAULT_TOLERANCE = {"float32": 1e-4, "float64": 1e-10}
# At discount 1, residuals are driven below rounding for episodes of this many steps.
_LONG_EPISODE = 1024
# From this many successors on, the allowance for a sum's rounding can decide convergence.
_LONG_SUM = 128
# The most backups whose rounding value iteration takes to have built up.
_MAX_LAPS = 100


class Settings(NamedTuple):
    """`method` is "value", "policy" or "modified". A `tol` of None is the default."""

    method: str
    tol: Array | float | None
    max_iters: int
    progress: bool = False

    @property
    def never_stop(self) -> Array:
        return jnp.asarray(self.tol is not None and self.tol == 0)


class Task(NamedTuple):
    """What stays the same throughout a solve. `levelled` is as in `Chain`."""

    problem: Problem
    settings: Settings
    endings: Endings
    levelled: Bool[Array, ""]
    reward_errors: Float[Array, "A S"] | None
    bar: ProgressBar | None


class Stage(NamedTuple):
    """The MDP for the correction to `base`, whose rewards are off by at most `errors`."""

    base: Float[Array, " S"]
    rewards: Float[Array, "A S"]
    errors: Float[Array, "A S"]
    number: Int[Array, ""]


class Parts(NamedTuple):
    """The quantities in a backup whose sizes bound its error.

    `terms` is at least the expectation of |guess| under any action.
    """

    residuals: Array
    guess: Array
    terms: Array
    ahead: Array
    best: Array
    level: Array
    values: Array
    errors: Array


class Verdict(NamedTuple):
    """What a backup proves. `spread` is its largest residual, and `aim` the one to reach."""

    bound: Float[Array, ""]
    spread: Float[Array, ""]
    aim: Float[Array, ""]
    converged: Bool[Array, ""]
    stalled: Bool[Array, ""]


def default_tolerance(task: Task, values: Array, policy: Array) -> Array:
    size = jnp.abs(values).max()
    if task.reward_errors is not None:
        # Values that vanish by cancellation are judged on the scale of the rewards' rounding.
        size = jnp.maximum(size, pick(task.reward_errors, policy).max())
    return _DEFAULT_TOLERANCE[size.dtype.name] * size


def judge(task: Task, stage: Stage, last: Verdict, parts: Parts, default_tol: Array) -> Verdict:
    """Where only the allowance for long sums is in the way, pay one more pass to narrow it."""
    dynamics, verdict = task.problem.dynamics, _judge(task, stage, last, parts, default_tol)
    if dynamics.probs.shape[2] < _LONG_SUM:
        return verdict

    def narrowed() -> Verdict:
        terms = dynamics.expect(jnp.abs(parts.guess))
        return _judge(task, stage, last, parts._replace(terms=terms), default_tol)

    close = (verdict.stalled | (verdict.spread <= verdict.aim)) & ~verdict.converged
    return update_if(close & task.levelled, narrowed, verdict)


def _judge(task: Task, stage: Stage, last: Verdict, parts: Parts, default_tol: Array) -> Verdict:
    """Bound the error of a backup, and decide whether to stop."""
    spread, guess, terms, ahead, best, level, size, error = (jnp.abs(x).max() for x in parts)
    discount, tol, u = task.problem.discount, task.settings.tol, unit_roundoff(size)
    noise = u * (guess + best)
    # The sums over successors and the rows' own sums, then the few operations around them.
    rounding = sum_roundoff(task.problem.dynamics) * (terms + ahead) + 8 * noise + error
    drift = discount * spread * (1 + 8 * u) / (1 - discount)
    bound = drift + rounding / (1 - discount) + 5 * u * level + 2 * u * size
    # Exact backups always shrink the spread, but on a periodic chain their rounding builds up.
    laps = jnp.minimum(1 / (1 - discount), _MAX_LAPS) if task.settings.method == "value" else 0
    within_rounding = spread <= rounding + 8 * noise * jnp.where(discount == 1, 0, laps)
    stalled = (spread <= 2 * noise) | (within_rounding & (spread >= last.spread))
    if tol is None:
        aim = default_tol / 10
        converged = (bound <= default_tol) & ((drift <= aim) | stalled)
    else:
        aim, converged = tol / 2, bound <= tol
    discounted = Verdict(
        bound, spread, aim * (1 - discount), converged & (bound < jnp.inf), stalled
    )

    # At discount 1 the bound is found afterwards, from values corrected once.
    aim = u * size / _LONG_EPISODE
    stalled |= spread <= aim
    undiscounted = Verdict(
        jnp.full_like(bound, jnp.inf), spread, aim, stalled & (stage.number > 0), stalled
    )
    verdict = select(discount == 1, undiscounted, discounted)
    may_stop = ~task.settings.never_stop
    return verdict._replace(
        converged=verdict.converged & may_stop, stalled=verdict.stalled & may_stop
    )
