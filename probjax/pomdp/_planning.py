"""The solvers."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PRNGKeyArray

from probjax._core.arguments import NON_NEGATIVE, count
from probjax._core.batching import member_by_member
from probjax._core.kernel import full_precision, kernel, raise_unless, warn_unless
from probjax._numerics.linalg import dot
from probjax.mdp._planning import solve_checked
from probjax.pomdp._arguments import MODEL
from probjax.pomdp._evaluation import differentiable
from probjax.pomdp._exact import solve_exactly
from probjax.pomdp._informed import upper_bound
from probjax.pomdp._model import POMDP, FiniteSolution, Solution, fully_observed
from probjax.pomdp._problem import Problem
from probjax.pomdp._search import Settings, search


@kernel(
    "the lower bound was still rising: raise max_iters or tol", model=MODEL, max_alphas=count(1)
)
def solve(
    key: PRNGKeyArray,
    model: POMDP,
    *,
    max_alphas: int = 512,
    tol: float | Array = 0.02,
    max_iters: int = 500,
    progress: bool = False,
) -> Solution:
    """A good policy from the initial belief, by point-based policy iteration, with true bounds.

    Args:
        key: it draws the beliefs at which the policy is improved.
        model: the POMDP, with a discount below 1.
        max_alphas: the most alpha vectors to keep.
        tol: the search ends when several rounds together gain less than this share of the gap
            between the bounds or, if that is less, of all the gain so far. 0 makes exactly
            `max_iters` rounds.
        max_iters: the most rounds to make. Each backs up 512 beliefs.
        progress: whether to show a progress bar.

    >>> import jax
    >>> from probjax.problems import tiger
    >>> plan = solve(jax.random.key(0), tiger())
    >>> print(f"{plan.lower_bound:.2f} with {plan.num_alphas} vectors")
    19.37 with 5 vectors
    """
    problem = Problem.of(model)
    lasts = (problem.discount >= 0) & (problem.discount < 1)
    raise_unless(lasts, "model.discount must be below 1: at 1, use solve_finite")
    _refuse_overflow(problem, 1 / (1 - problem.discount))
    settings = Settings(max_alphas, max_iters, len(model.emissions) == 1, progress)
    frozen = lax.stop_gradient(problem._replace(discount=jnp.where(lasts, problem.discount, 0)))
    run = member_by_member(full_precision(functools.partial(search, settings=settings)))
    (controller, alphas, _), informed, num_iters, converged = run(
        key, frozen, lax.stop_gradient(tol)
    )
    warn_unless(converged | (tol == 0))

    rows = jnp.where(controller.in_use(), jnp.arange(len(alphas)), 0)[:max_alphas]
    alphas = differentiable(problem, controller, alphas)[rows]
    values = dot(alphas, problem.initial)
    bounds = values[values.argmax()], upper_bound(problem, informed)
    return Solution(
        alphas, controller.actions[rows], *bounds, controller.used, num_iters, converged
    )


@kernel(model=MODEL, horizon=count(1), tol=NON_NEGATIVE, max_alphas=count(1))
def solve_finite(
    model: POMDP, horizon: int, *, tol: float | Array = 0, max_alphas: int | None = None
) -> FiniteSolution:
    """The best policy for `horizon` steps, exact at every belief, by incremental pruning.

    Args:
        model: the POMDP.
        horizon: the number of actions taken.
        tol: the value that may be given up, at any belief, to keep fewer vectors.
        max_alphas: to need more vectors than this is an error. Their number can grow exponentially
            with the horizon. By default it is 65,536 / S, but from 256 to 4,096.

    >>> from probjax.problems import tiger
    >>> plan = solve_finite(tiger(discount=1), 3)
    >>> print(f"{plan.lower_bound:.2f} with {plan.num_alphas} vectors")
    2.72 with 7 vectors
    """
    max_alphas = max_alphas or min(max(2**16 // len(model.initial), 256), 4096)
    problem = Problem.of(model)
    _refuse_overflow(problem, horizon)
    return solve_exactly(problem, horizon, jnp.asarray(tol), max_alphas)


@kernel("the values of the fully observed model have no error bound", model=MODEL)
def qmdp(model: POMDP) -> Solution:
    """The policy that acts as if the state would be seen from the next step on.

    It has a vector for each action, the Q-values of the MDP, and never acts just to learn. Its
    values are upper bounds; `lower_bound` is merely what any policy earns.

    >>> from probjax.problems import tiger
    >>> print(f"{qmdp(tiger()).upper_bound:.0f}")
    189
    """
    seen = solve_checked(fully_observed(model))
    alphas = seen.q_values.T
    upper = dot(alphas, model.initial).max() + lax.stop_gradient(seen.error_bound)
    least, lasts = Problem.of(model).rewards.min(), model.discount < 1
    lower = least / jnp.where(lasts, 1 - model.discount, 1)
    lower = jnp.where(lasts | (least >= 0), lower, -jnp.inf)
    actions = jnp.arange(len(alphas), dtype=jnp.int32)
    size = jnp.int32(len(alphas))
    return Solution(alphas, actions, lower, upper, size, seen.num_iters, seen.converged)


def _refuse_overflow(problem: Problem, num_steps: Array | int) -> None:
    largest, dtype = jnp.abs(problem.rewards).max(), problem.rewards.dtype
    message = f"model.rewards reach {{:.3g}}, so sums of them may overflow {dtype}: scale them down"
    raise_unless(largest * num_steps < float(jnp.finfo(dtype).max) / 16, message, largest)
