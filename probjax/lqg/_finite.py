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
    A, B, last = system.transition, control_matrix(system), _terminal(costs)
    matrices = (x[::-1] if x.ndim == 3 else x for x in (A.mT, costs.state, B.mT, costs.control))
    dual = LDS(system.initial_mean, last, *matrices)
    steps = filter_steps(dual, horizon, ("gains", "covs", "precisions"))
    gain = matmul(steps.gains[::-1].mT, A)
    P, offset = symmetrize(sandwich(A.mT, steps.covs[::-1])) + costs.state, None
    if system.transition_offset is not None:
        pushes = matvec(jnp.concatenate([P[1:], last[None]]), system.transition_offset)
        slopes = _slopes(_loops(system, gain), pushes)
        offset = -matvec(steps.precisions[::-1], matvec(B.mT, slopes))
    controller = Controller(gain, offset)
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


def filter_steps(system: LDS, num_steps: int, wanted: tuple[str, ...]) -> Steps:
    """The filter's gains and covariances, which depend neither on readings nor on controls."""
    mean = jnp.zeros_like(system.initial_mean)
    centred = system.replace(initial_mean=mean, transition_offset=None, emission_offset=None)
    readings = jnp.zeros((num_steps, system.emission.shape[-2]), mean.dtype)
    return run_filter(as_series(centred, readings, None), wanted).steps


def _cost(system: LDS, costs: Costs, controller: Controller, cost_to_go: Array) -> Array:
    horizon = len(cost_to_go)
    steps = filter_steps(system, horizon, ("gains", "covs"))
    following = sandwich(system.transition, steps.covs) + system.transition_cov
    predicted = jnp.concatenate([system.initial_cov[None], following[:-1]])
    means, final_means = _mean_path(system, controller, diagonal(cost_to_go) > 0)
    terms = costs.of_noise(cost_to_go, system.emission, predicted, steps.gains, steps.covs)
    total = (terms + costs.of_means(controller, means)).sum()
    if costs.terminal is not None:
        total += quadratic(costs.terminal, final_means[-1]) + (costs.terminal * following[-1]).sum()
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


def _slopes(loops: Float[Array, "T n n"], pushes: Float[Array, "T n"]) -> Float[Array, "T n"]:
    """Half the slope of the next cost to go, at the state that the offset alone leads to."""

    def step(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        slope = later + inputs[1]
        return matvec(inputs[0].T, slope), slope

    return scan(step, jnp.zeros_like(pushes[0]), (loops, pushes), reverse=True)


def _loops(system: LDS, gain: Array) -> Float[Array, "*T n n"]:
    return system.transition - matmul(control_matrix(system), gain)


def _terminal(costs: Costs) -> Float[Array, "n n"]:
    zero = jnp.zeros(costs.state.shape[-2:], costs.state.dtype)
    return zero if costs.terminal is None else costs.terminal
