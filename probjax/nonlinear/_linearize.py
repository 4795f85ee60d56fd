"""The affine map that stands in for a function over a Gaussian belief."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._numerics.linalg import diagonal, matmul, matvec
from probjax._numerics.roots import root_and_whitener
from probjax.nonlinear._angles import wrap

# A pivot of the covariance below this many roundings for each variable is too rough to divide by.
_THIN_ROUNDINGS = 16
# A function's values are trusted to this many roundings of its inputs and outputs.
_VALUE_ROUNDINGS = 2


class Affine(NamedTuple):
    """f(s) is taken as value + shift + matrix (s - mean) + noise.

    Attributes:
        value: f(mean).
        shift: the mean of f(s) less `value`. Kept apart, it survives a large offset.
        misfit: a square root of the covariance of the noise, which is what the map leaves out.
    """

    value: Float[Array, " D"]
    shift: Float[Array, " D"]
    matrix: Float[Array, "D n"]
    misfit: Float[Array, "J D"]


def exact(value: Array, matrix: Array) -> Affine:
    return Affine(value, jnp.zeros_like(value), matrix, jnp.zeros((0, len(value)), value.dtype))


def extended(
    function: Callable[[Array], Array], mean: Array, cov: Array, angles: tuple[int, ...]
) -> Affine:
    """The tangent at the mean."""
    matrix, value = jax.jacfwd(lambda state: (function(state),) * 2, has_aux=True)(mean)
    return exact(*lax.optimization_barrier((value, matrix)))


def unscented(
    function: Callable[[Array], Array], mean: Array, cov: Array, angles: tuple[int, ...]
) -> Affine:
    """The regression of the function on 2n + 1 sigma points.

    It is found as a correction to the tangent. So the tangent serves wherever the points say
    nothing: along a direction with no variance, or across a spread that rounding would swamp.
    """
    value, _, tangent, _ = extended(function, mean, cov, angles)
    tangent = jnp.where(jnp.isfinite(tangent), tangent, 0)  # At a kink the points do all the work.
    # A squared radius of 3 matches a Gaussian's fourth moments; one below n has a negative weight.
    n, radius = len(mean), math.sqrt(max(len(mean), 3))
    # With pivoting, a change of order would make the sigma points jump.
    floors = _THIN_ROUNDINGS * n * jnp.finfo(cov.dtype).eps * diagonal(cov)
    root, whitener = root_and_whitener(cov, floors, thin=0)
    steps = radius * jnp.vstack([root, -root])
    values = lax.optimization_barrier(jax.vmap(function)(mean + steps))
    # Only what the tangent misses is wrapped, so a belief in an angle may be wider than a turn.
    bends = wrap(values - value - matmul(steps, tangent.T), angles)

    sizes = jnp.abs(values) + jnp.abs(value) + matvec(jnp.abs(tangent), jnp.abs(mean))
    sizes += matmul(jnp.abs(steps), jnp.abs(tangent).T)
    is_rounding = jnp.abs(bends) < _VALUE_ROUNDINGS * jnp.finfo(mean.dtype).eps * sizes
    # A bend of zero may still have a derivative.
    bends = lax.optimization_barrier(bends - lax.stop_gradient(jnp.where(is_rounding, bends, 0)))

    odd, even = (bends[:n] - bends[n:]) / 2, (bends[:n] + bends[n:]) / 2
    shift = even.sum(0) / radius**2
    centre = math.sqrt(max(3 - n, 0)) * shift
    misfit = jnp.vstack([even - shift, centre]) / radius
    matrix = tangent + matmul(odd.T, whitener) / radius
    return lax.optimization_barrier(Affine(value, shift, matrix, misfit))


METHODS = {"extended": extended, "unscented": unscented}
