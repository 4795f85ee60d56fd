"""The log-likelihood, whose gradient is one smoothing pass."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from probjax._core.arguments import Static
from probjax._core.kernel import full_precision
from probjax._numerics.linalg import diagonal, inner, sandwich
from probjax.lds._results import Hindsight, Request
from probjax.lds._series import Series
from probjax.lds._smoother import run_smoother
from probjax.lds._tangents import run_filter

# For each matrix: the two vectors whose outer product, less the spread, is its gradient.
_GRADIENTS = {
    "transition": ("move_slopes", "means", "move_couplings"),
    "transition_cov": ("move_slopes", "move_slopes", "move_curvatures"),
    "emission": ("sensor_slopes", "means", "sensor_couplings"),
    "emission_cov": ("sensor_slopes", "sensor_slopes", "sensor_curvatures"),
}
_SHIFTS = {"drifts": "move_slopes", "readings": "sensor_slopes"}
# A prior is vague about a variable if the data leave less than this share of its variance.
_VAGUE = 0.1


@jax.custom_jvp
def likelihood(series: Series, known: Array | None) -> Array:
    """The log-likelihood of an uncut series, which may be `known` already."""
    return run_filter(series, ()).log_likelihood if known is None else known


@functools.partial(likelihood.defjvp, symbolic_zeros=True)
@full_precision
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Fisher's identity: the gradient is that of the joint density, given all the readings."""
    series = primals[0]
    moving = {
        name: tangent
        for name, tangent in tangents[0]._asdict().items()
        if tangent is not None and not isinstance(tangent, SymbolicZero | Static)
    }
    each, summed = {_SHIFTS[name] for name in moving.keys() & _SHIFTS}, set()
    for name in moving.keys() & _GRADIENTS:
        *vectors, spread = _GRADIENTS[name]
        each |= set(vectors)
        (summed if moving[name].ndim == 2 else each).add(spread)
    prior_moves = bool(moving.keys() & {"mean", "cov"})
    if prior_moves:
        each, summed = each | {"means"}, summed | {"covs"}
    ones = jnp.ones_like(series.readings[:, 0])
    weights = jnp.stack([ones, ones * (jnp.arange(len(ones)) == 0)], axis=1)
    result, total = run_smoother(series, Request(frozenset(each), frozenset(summed)), weights)
    of_prior = _prior_gradients(series, result) if prior_moves else {}

    def gradient(name: str) -> Array:
        if name in _SHIFTS:
            return result.each[_SHIFTS[name]] * (-1 if name == "readings" else 1)
        if name in of_prior:
            return of_prior[name]
        left, right, spread = _GRADIENTS[name]
        left, right, share = result.each[left], result.each[right], 0.5 if left == right else 1
        if spread in summed:
            return share * (inner(left.T, right.T) - result.summed[spread][0])
        return share * (left[:, :, None] * right[:, None] - result.each[spread])

    if "readings" in moving:
        moving["readings"] = jnp.where(jnp.isnan(series.readings), 0, moving["readings"])
    parts = (
        (gradient(name) * moving[name]).sum()
        for name in moving
        if name not in ("remainder", "root")
    )
    return total, sum(parts, jnp.zeros_like(total))


def _prior_gradients(series: Series, result: Hindsight) -> dict[str, Array]:
    """Where the prior is vague its adjoint has cancelled, but the first smoothed state gives it:
    cov r = mean' - mean, and cov N cov = cov - cov'."""
    shift, cov = result.each["means"][0] - series.mean, result.summed["covs"][1]
    before, after = lax.stop_gradient((diagonal(series.cov), diagonal(cov)))
    is_vague = after < _VAGUE * before
    units = jnp.sqrt(jnp.where(before > 0, before, 1))
    squares = jnp.outer(units, units)
    # Any such weighting of the two sources is exact. This one favours the more accurate.
    least = jnp.finfo(cov.dtype).eps ** 2
    from_smoothed = jnp.where(is_vague, 1 / jnp.maximum(after / units**2, least), 0)
    identity = jnp.eye(len(units), dtype=cov.dtype)
    blend = jnp.linalg.inv(identity + from_smoothed[:, None] * series.cov / squares)
    slope = blend @ (result.slope * units + from_smoothed * shift / units) / units
    curvature = result.curvature * squares
    curvature = blend @ curvature + curvature @ blend.T - sandwich(blend, curvature)
    curvature += sandwich(blend * from_smoothed, (series.cov - cov) / squares)
    return {"mean": slope, "cov": (jnp.outer(slope, slope) - curvature / squares) / 2}
