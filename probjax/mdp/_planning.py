"""The discounted return: backups, the three solvers, and policy evaluation."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.arguments import ZERO_OR_POSITIVE, count
from probjax._core.kernel import kernel, warn_unless
from probjax.mdp._arguments import MODEL, OUTCOME, POLICY, VALUES
from probjax.mdp._bellman import Problem, log_policy, prepare, unless_literal_zero
from probjax.mdp._chain import TOO_SLOW
from probjax.mdp._derivatives import differentiable, differentiable_backups
from probjax.mdp._graph import first, unbounded_values
from probjax.mdp._model import MDP, Solution
from probjax.mdp._optimum import Optimum, optimize
from probjax.mdp._stopping import MAX_ITERS, Settings

_MAX_BACKUPS = 100_000
_UNBOUNDED = "the value of state {} is unbounded: at discount 1, its rewards may never end"
# On a mesh, tables [S, A] stay with their states.
_MODEL = MODEL._replace(row_axis=lambda rank: 0 if rank == 2 else None)

_solver = kernel(
    "raise max_iters or tol. At discount 1, very long episodes or a cycle whose rewards cancel "
    "can leave no error bound",
    model=_MODEL,
    outcome=OUTCOME,
    temperature=ZERO_OR_POSITIVE,
    max_iters=count(1),
)


@kernel(model=_MODEL, values=VALUES, outcome=OUTCOME)
def backup(
    model: MDP, values: Float[Array, " S"], *, outcome: str = "expected"
) -> Float[Array, "S A"]:
    """The value of each action when `values` holds from the next state on.

    Q(s, a) = R(s, a) + discount * sum over s' of P(s' | s, a) V(s'), or as `outcome` says.

    >>> backup(MDP([[[1.0]]], [1.0], 0.5), [2.0]).item()
    2.0
    """
    return prepare(model, outcome).backup(values).T


@_solver
def solve(
    model: MDP,
    *,
    tol: float | Array | None = None,
    outcome: str = "expected",
    temperature: float | Array = 0,
    max_iters: int = MAX_ITERS,
    progress: bool = False,
) -> Solution:
    """The optimal values and a policy that attains them, by the fastest sound method.

    That is modified policy iteration, which evaluates each policy only as far as pays.

    Args:
        model: the MDP.
        tol: the `error_bound` to reach, in units of reward. By default it is 1e-4 of the largest
            value in float32 and 1e-10 in float64, and 100 times that at discount 1.
            0 makes exactly `max_iters` iterations.
        outcome: "expected", or the "worst" or "best" of the successors that are possible.
        temperature: if positive, V(s) = temperature * log sum over a of exp(Q(s, a) / temperature).
        max_iters: the most backups to make.
        progress: whether to show a progress bar.

    >>> stay_or_move = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    >>> plan = solve(MDP(stay_or_move, [0, 1], 0.5))
    >>> plan.policy.tolist(), plan.values.round(3).tolist()
    ([1, 0], [1.0, 2.0])
    """
    return _solve(model, outcome, temperature, Settings("modified", tol, max_iters, progress))


@_solver
def value_iteration(
    model: MDP,
    *,
    tol: float | Array | None = None,
    outcome: str = "expected",
    temperature: float | Array = 0,
    max_iters: int = _MAX_BACKUPS,
    progress: bool = False,
) -> Solution:
    """Like `solve`, by repeated backups. With `tol=0` these are the textbook's, from zero.

    >>> value_iteration(MDP([[[1]]], [1], 0.5), tol=0, max_iters=3).values.item()
    1.75
    """
    return _solve(model, outcome, temperature, Settings("value", tol, max_iters, progress))


@_solver
def policy_iteration(
    model: MDP,
    *,
    tol: float | Array | None = None,
    outcome: str = "expected",
    temperature: float | Array = 0,
    max_iters: int = MAX_ITERS,
    progress: bool = False,
) -> Solution:
    """Like `solve`, by evaluating each greedy policy in full (Howard, 1960).

    >>> policy_iteration(MDP([[[1], [1]]], [[1, 3]], 0.5)).values.item()
    6.0
    """
    return _solve(model, outcome, temperature, Settings("policy", tol, max_iters, progress))


@kernel(TOO_SLOW, model=MODEL, policy=POLICY, outcome=OUTCOME, temperature=ZERO_OR_POSITIVE)
def evaluate(
    model: MDP,
    policy: Int[Array, " S"] | Float[Array, "S A"],
    *,
    outcome: str = "expected",
    temperature: float | Array = 0,
) -> Float[Array, " S"]:
    """The discounted return of `policy`: actions [S] or probabilities [S, A].

    V = R_policy + discount * P_policy V. States whose rewards never end get inf, -inf or NaN.
    Under the "worst" or "best" `outcome`, each action drawn is followed by that successor. A
    `temperature` pays for the policy's entropy, as the soft Bellman equation does.

    >>> evaluate(MDP([[[1], [1]]], [[1, 3]], 0.5), [[0.5, 0.5]]).item()
    4.0
    """
    problem = _prepare(model, outcome, temperature).following(policy.T)
    values, infinite = evaluate_forever(problem)
    warn_unless(~infinite.any(), _UNBOUNDED, first(infinite != 0))
    return jnp.where(infinite != 0, infinite, values)


def evaluate_forever(problem: Problem) -> tuple[Float[Array, " S"], Float[Array, " S"]]:
    """The values when the agent has no choice, and the `unbounded_values` that overrule them."""
    infinite = jnp.zeros_like(problem.rewards[0])
    if not problem.is_game:
        problem = problem.merged()
        infinite = unbounded_values(lax.stop_gradient(problem))
        problem = problem.unpaid_in(infinite != 0)
    found = _optimize(problem, Settings("policy", None, MAX_ITERS), certify=False)
    return found.values * jnp.where(found.converged, 1, jnp.nan), infinite


def solve_checked(model: MDP) -> Solution:
    """`solve` at its defaults, for other kernels."""
    return _solve(model, "expected", 0, Settings("modified", None, MAX_ITERS))


def _prepare(model: MDP, outcome: str, temperature: Array | float) -> Problem:
    problem = prepare(model, outcome, unless_literal_zero(temperature))
    if problem.temperature is None:
        return problem
    # An episode that is over earns no entropy, or at discount 1 every value would be infinite.
    over = lax.stop_gradient(problem).terminal() & (problem.discount == 1)
    return problem._replace(temperature=jnp.where(over, 0, problem.temperature))


def _optimize(problem: Problem, settings: Settings, certify: bool) -> Optimum:
    frozen = settings._replace(tol=lax.stop_gradient(settings.tol))
    found = optimize(lax.stop_gradient(problem), frozen, certify=certify)
    warn_unless(found.unbounded < 0, _UNBOUNDED, found.unbounded)
    warn_unless(found.converged | settings.never_stop)
    if settings.method == "value" and isinstance(settings.tol, int):  # The literal 0.
        return differentiable_backups(problem, found, settings.max_iters)
    return differentiable(problem, found)


def _solve(model: MDP, outcome: str, temperature: Array | float, settings: Settings) -> Solution:
    found = _optimize(_prepare(model, outcome, temperature), settings, certify=True)
    soft = unless_literal_zero(temperature)
    log_probs = None if soft is None else log_policy(found.advantages, found.policy, soft).T
    report = found.error_bound, found.num_iters, found.converged
    return Solution(found.values, found.policy, found.q_values.T, *report, log_probs)
