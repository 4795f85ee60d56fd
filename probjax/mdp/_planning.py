"""Backups, policy evaluation and the three solvers, with their implicit derivatives."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.arguments import count
from probjax._core.kernel import kernel, warn_unless
from probjax._numerics.fixed_point import fixed_point, known_value
from probjax.mdp._bellman import Problem, pick_rows, prepare
from probjax.mdp._chain import Chain, solve_exactly
from probjax.mdp._iteration import optimize
from probjax.mdp._model import MDP, MODEL, POLICY, VALUES, Solution, Sparse
from probjax.mdp._stopping import Settings
from probjax.mdp._undiscounted import ended

_MAX_ITERS = 10_000
_MAX_BACKUPS = 100_000

_solver = kernel(
    "raise max_iters or tol; at discount 1, the values may not be finite",
    model=MODEL,
    max_iters=count(1),
)


@kernel(model=MODEL, values=VALUES)
def backup(model: MDP, values: Float[Array, " S"]) -> Float[Array, "S A"]:
    """The value of each action when `values` holds from the next state on.

    Q(s, a) = R(s, a) + discount * sum over s' of P(s' | s, a) V(s')

    >>> backup(MDP([[[1.0]]], [1.0], 0.5), [2.0]).item()
    2.0
    """
    return prepare(model).backup(values).T


@_solver
def solve(
    model: MDP,
    *,
    tol: float | Array | None = None,
    max_iters: int = _MAX_ITERS,
    progress: bool = False,
) -> Solution:
    """The optimal values and a policy that attains them, by the fastest sound method.

    That is modified policy iteration, which evaluates each policy only as far as pays.

    Args:
        model: the MDP.
        tol: the `error_bound` to reach, in units of reward. By default it is 1e-4 of the largest
            value in float32 and 1e-10 in float64, and 100 times that at discount 1.
            0 makes exactly `max_iters` iterations.
        max_iters: the most backups to make.
        progress: whether to show a progress bar.

    >>> stay_or_move = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    >>> plan = solve(MDP(stay_or_move, [0, 1], 0.5))
    >>> plan.policy.tolist(), plan.values.round(3).tolist()
    ([1, 0], [1.0, 2.0])
    """
    return _solve(model, Settings("modified", tol, max_iters, progress))


@_solver
def value_iteration(
    model: MDP,
    *,
    tol: float | Array | None = None,
    max_iters: int = _MAX_BACKUPS,
    progress: bool = False,
) -> Solution:
    """Like `solve`, by repeated backups. With `tol=0` these are the textbook's, from zero.

    >>> value_iteration(MDP([[[1]]], [1], 0.5), tol=0, max_iters=3).values.item()
    1.75
    """
    return _solve(model, Settings("value", tol, max_iters, progress))


@_solver
def policy_iteration(
    model: MDP,
    *,
    tol: float | Array | None = None,
    max_iters: int = _MAX_ITERS,
    progress: bool = False,
) -> Solution:
    """Like `solve`, by evaluating each greedy policy in full (Howard, 1960).

    >>> policy_iteration(MDP([[[1], [1]]], [[1, 3]], 0.5)).values.item()
    6.0
    """
    return _solve(model, Settings("policy", tol, max_iters, progress))


@kernel("at discount 1, the policy may never end", model=MODEL, policy=POLICY)
def evaluate(model: MDP, policy: Int[Array, " S"] | Float[Array, "S A"]) -> Float[Array, " S"]:
    """The expected discounted return of `policy`: actions [S] or probabilities [S, A].

    V = R_policy + discount * P_policy V. The result is NaN if that has no finite solution.

    >>> evaluate(MDP([[[1], [1]]], [[1, 3]], 0.5), [[0.5, 0.5]]).item()
    4.0
    """
    problem = prepare(_with_one_action(model, policy))
    found = optimize(
        lax.stop_gradient(problem), Settings("policy", None, _MAX_ITERS), certify=False
    )
    warn_unless(found.converged)
    return _differentiable(problem, found) * jnp.where(found.converged, 1, jnp.nan)


def _solve(model: MDP, settings: Settings) -> Solution:
    problem = prepare(model)
    settings = settings._replace(tol=lax.stop_gradient(settings.tol))
    found = optimize(lax.stop_gradient(problem), settings)
    warn_unless(found.converged | settings.never_stop)
    values = _differentiable(problem, found)
    q_values = known_value(lambda pair: pair[0].backup(pair[1]), found.q_values, (problem, values))
    return found.replace(values=values, q_values=q_values.T)


def _with_one_action(model: MDP, policy: Array) -> MDP:
    """The MDP in which the only action is to follow `policy`."""
    if policy.ndim == 1:
        transitions, rewards = pick_rows((model.transitions, model.rewards), policy)
        return MDP(transitions, rewards, model.discount)
    problem = prepare(model)
    probs, successors, scales = problem.dynamics
    rewards = (policy * jnp.where(problem.rewards == -jnp.inf, 0, problem.rewards).T).sum(1)
    weights = policy * scales.T
    if successors is None:
        return MDP(weights[:, None] @ probs, rewards[:, None], model.discount)
    merged = (x.reshape(len(x), 1, -1) for x in (successors, weights[..., None] * probs))
    return MDP(Sparse(*merged), rewards[:, None], model.discount)


def _differentiable(problem: Problem, found: Solution) -> Array:
    """The values as the fixed point of their policy's backup, which near them is the optimum."""
    return fixed_point(_policy_backup, _solve_tangent, found.values, (problem, found.policy))


def _policy_backup(values: Array, params: Any) -> Array:
    problem, policy = params
    problem = problem.under(policy)
    return jnp.where(ended(lax.stop_gradient(problem)), 0, problem.backup(values)[0])


def _solve_tangent(_: Any, pushed: Array, __: Array, params: Any) -> Array:
    problem, policy = params
    problem = problem.under(policy)
    discounts = jnp.where(ended(lax.stop_gradient(problem)), 0, problem.discount)
    levelled = ~(problem.terminal().any() | (problem.discount == 1))
    return solve_exactly(Chain(problem.dynamics, discounts, levelled), pushed)
