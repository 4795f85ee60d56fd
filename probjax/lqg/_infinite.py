"""Control for ever: one Riccati equation for the controller, and one for the filter."""

import jax.numpy as jnp
from jax import Array

from probjax._core.kernel import warn_unless
from probjax._numerics import riccati
from probjax._numerics.doubling import Transition, closed_loop, settled_cov, settled_mean
from probjax._numerics.linalg import matmul
from probjax._numerics.riccati import Riccati, innovation_precision, solve_riccati
from probjax.lds._model import LDS
from probjax.lds._series import drifts
from probjax.lqg._problem import Controller, Costs, Solution, control_matrix, infinite_unless

Tolerance = Array | float | None

_UNSTABILISABLE = (
    "the system is not stabilisable: a state that does not decay is out of reach of every control"
)
_UNDETECTABLE = (
    "the system is not detectable: a state that does not decay is hidden from every sensor, so "
    "the cost is infinite"
)
_UNSETTLED = (
    "the mean state does not settle: give a cost to every state that does not decay, or use float64"
)


def solve(system: LDS, costs: Costs, max_iters: int, tol: Tolerance) -> Solution:
    A, B = system.transition, control_matrix(system)
    equation = Riccati(A.T, costs.state, B.T, costs.control)
    found, is_usable = _solve_or_warn(equation, max_iters, tol, _UNSTABILISABLE)
    # Near an unstabilisable system, unfinished iterates look like answers.
    factor = jnp.where(is_usable, 1, jnp.nan).astype(A.dtype)
    gain, P, offset = factor * matmul(found.gain.T, A), factor * found.predicted_cov, None
    if system.transition_offset is not None:
        # Half the slope of the cost to go, at the state that the offset alone leads to.
        slope = settled_mean(_loop(system, gain).transposed(), P @ system.transition_offset)
        offset = -innovation_precision(equation, P) @ (B.T @ slope)
    controller = Controller(gain, offset)
    cost, steady = _cost(system, costs, controller, P, max_iters, tol)
    warn_unless(jnp.isfinite(cost) | (tol == 0), _UNSETTLED)
    converged = found.converged & steady.converged & jnp.isfinite(cost)
    return controller.solution(P, cost, jnp.maximum(found.num_iters, steady.num_iters), converged)


def evaluate(
    system: LDS, costs: Costs, controller: Controller, max_iters: int, tol: Tolerance
) -> Array:
    cost_to_go = settled_cov(
        _loop(system, controller.gain).transposed(), costs.under(controller.gain)
    )
    return _cost(system, costs, controller, cost_to_go, max_iters, tol)[0]


def _cost(
    system: LDS,
    costs: Costs,
    controller: Controller,
    cost_to_go: Array,
    max_iters: int,
    tol: Tolerance,
) -> tuple[Array, riccati.Solution]:
    """The cost per step, and the steady filter."""
    H = system.emission
    equation = Riccati(system.transition, system.transition_cov, H, system.emission_cov)
    steady, is_usable = _solve_or_warn(equation, max_iters, tol, _UNDETECTABLE)
    cost = costs.of_noise(cost_to_go, H, steady.predicted_cov, steady.gain, steady.cov)
    drift = drifts(system, controller.offset)
    if drift is not None:
        cost += costs.of_means(controller, settled_mean(_loop(system, controller.gain), drift))
    return infinite_unless(is_usable, cost), steady


def _loop(system: LDS, gain: Array) -> Transition:
    return closed_loop(system.transition, matmul(control_matrix(system), gain))


def _solve_or_warn(
    equation: Riccati, max_iters: int, tol: Tolerance, cause: str
) -> tuple[riccati.Solution, Array]:
    found = solve_riccati(equation, max_iters, tol)
    is_usable = found.converged | (tol == 0)
    advice = "raise max_iters or tol, or use float64"
    warn_unless(is_usable | (found.num_iters < max_iters), f"{advice}; or else {cause}")
    warn_unless(is_usable, f"{cause}. If it is only nearly so, use float64")
    return found, is_usable
