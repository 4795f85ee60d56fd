"""Control for a number of steps. The gains come from a Kalman filter that runs backwards."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probjax._core.kernel import warn_unless
from probjax._numerics.linalg import diagonal, matmul, matvec, repeated, sandwich, symmetrize
from probjax._numerics.scan import scan, split_varying
from probjax.lds._model import LDS
from probjax.lds._recursion import Steps
from probjax.lds._series import as_series, drifts
from probjax.lds._tangents import run_filter
from probjax.lqg._problem import (
    Controller,
    Costs,
    Solution,
    control_matrix,
    infinite_unless,
    quadratic,
)


def solve(system: LDS, costs: Costs, horizon: int) -> Solution:
    problem = system.transition, control_matrix(system), costs.state, _terminal(costs)
    if system.transition_offset is None:
        gain, P = _regulator(*problem, costs.control, horizon)
        controller = Controller(gain)
    else:
        gain, P = _regulator(
            *_with_constant(*problem, system.transition_offset), costs.control, horizon
        )
        controller, P = Controller(gain[..., :-1], -gain[..., -1]), P[:, :-1, :-1]
    cost = _cost(system, costs, controller, P)
    warn_unless(
        jnp.isfinite(cost),
        "the cost overflows over this horizon, as it does if a growing state is out of reach of "
        "every control, or hidden from every sensor",
    )
    return controller.solution(P, cost, jnp.int32(horizon), jnp.isfinite(cost))


def evaluate(system: LDS, costs: Costs, controller: Controller, horizon: int) -> Array:
    def step(following: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        loop, cost = inputs
        cost_to_go = sandwich(loop.T, following) + cost
        return cost_to_go, cost_to_go

    inputs = _loops(system, controller.gain), costs.under(controller.gain)
    inputs = tuple(repeated(matrix, horizon) for matrix in inputs)
    return _cost(system, costs, controller, scan(step, _terminal(costs), inputs, reverse=True))


def filter_steps(system: LDS, num_steps: int) -> Steps:
    """The filter's gains and covariances, which depend neither on readings nor on controls."""
    mean = jnp.zeros_like(system.initial_mean)
    centred = system.replace(initial_mean=mean, transition_offset=None, emission_offset=None)
    readings = jnp.zeros((num_steps, system.emission.shape[-2]), mean.dtype)
    return run_filter(as_series(centred, readings, None), ("gains", "covs")).steps


def _regulator(
    A: Array, B: Array, Q: Array, terminal: Array, R: Array, horizon: int
) -> tuple[Float[Array, "T k n"], Float[Array, "T n n"]]:
    """The gains and the costs to go."""
    matrices = (x[::-1] if x.ndim == 3 else x for x in (A.mT, Q, B.mT, R))
    steps = filter_steps(LDS(jnp.zeros_like(terminal[0]), terminal, *matrices), horizon)
    return matmul(steps.gains[::-1].mT, A), symmetrize(sandwich(A.mT, steps.covs[::-1])) + Q


def _with_constant(
    A: Array, B: Array, Q: Array, terminal: Array, offset: Array
) -> tuple[Array, Array, Array, Array]:
    """The same problem with a last state that stays 1 and supplies the offset. A separate
    recursion for the offset's effect would cancel under a large terminal cost."""

    def pad(matrix: Array, columns: int) -> Array:
        return jnp.pad(matrix, [(0, 0)] * (matrix.ndim - 2) + [(0, 1), (0, columns)])

    n = A.shape[-1]
    last_column = pad(offset[..., None], 0).at[..., n, 0].set(1)
    A = jnp.where(jnp.arange(n + 1) == n, last_column, pad(A, 1))
    return A, pad(B, 0), pad(Q, 1), pad(terminal, 1)


def _cost(system: LDS, costs: Costs, controller: Controller, cost_to_go: Array) -> Array:
    horizon = len(cost_to_go)
    steps = filter_steps(system, horizon)
    following = sandwich(system.transition, steps.covs) + system.transition_cov
    predicted = jnp.concatenate([system.initial_cov[None], following[:-1]])
    means, next_means = _mean_path(system, controller, diagonal(cost_to_go) > 0)
    terms = costs.of_noise(cost_to_go, system.emission, predicted, steps.gains, steps.covs)
    total = (terms + costs.of_means(controller, means)).sum()
    if costs.terminal is not None:
        total += quadratic(costs.terminal, next_means[-1]) + (costs.terminal * following[-1]).sum()
    return infinite_unless(True, total / horizon)


def _mean_path(system: LDS, controller: Controller, matters: Array) -> tuple[Array, Array]:
    """The expected state before and after each move. Its cost, unlike the quadratic form of the
    cost to go, does not cancel when a large state is already on course."""
    drift = drifts(system, controller.offset)
    fields = _loops(system, controller.gain), drift
    varying, merge = split_varying(fields, (2, None if drift is None else 1))

    def step(mean: Array, inputs: Any) -> tuple[Array, tuple[Array, Array]]:
        (loop, drift), matters = merge(inputs[0]), inputs[1]
        # A state that costs nothing is left to grow, and must not overflow into the others.
        mean = jnp.where(matters | jnp.isfinite(mean * mean), mean, 0)
        following = matvec(loop, mean) if drift is None else matvec(loop, mean) + drift
        return following, (mean, following)

    return scan(step, system.initial_mean, (varying, matters))


def _loops(system: LDS, gain: Array) -> Float[Array, "*T n n"]:
    return system.transition - matmul(control_matrix(system), gain)


def _terminal(costs: Costs) -> Float[Array, "n n"]:
    zero = jnp.zeros(costs.state.shape[-2:], costs.state.dtype)
    return zero if costs.terminal is None else costs.terminal
