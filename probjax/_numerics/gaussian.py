"""Gaussian algebra: valid covariances, log densities, conditioning and moments."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._core.checks import require
from probjax._numerics.linalg import (
    correlation,
    gram,
    inner,
    smallest_variance,
    symmetrize,
    unless_zero,
)
from probjax._numerics.roots import psd_root, root_and_whitener

# How far a correlation may be from a valid one and still count as rounding.
_CORRELATION_TOLERANCE = 1e-4
# Up to this size a call of LAPACK costs more than it saves.
_INLINE_CHOLESKY = 8


def checked_cov(name: str, cov: Array, *, singular: bool) -> Array:
    """A covariance or a stack of them, exactly symmetric. `singular` allows zero variances."""
    if singular:
        require(name, "be symmetric and positive semi-definite", _is_semidefinite, cov)
    else:
        require(name, "be symmetric and positive definite", _is_definite, cov)
    return symmetrize(cov)


def _is_near(cov: Array, valid: Array) -> Array:
    deviations = correlation(cov)[1]
    slack = _CORRELATION_TOLERANCE * deviations[..., :, None] * deviations[..., None, :]
    return ((jnp.abs(cov - valid) <= slack) & jnp.isfinite(cov)).all((-2, -1))


def _is_semidefinite(cov: Array) -> Array:
    cov = lax.stop_gradient(cov)
    return _is_near(cov, gram(psd_root(symmetrize(cov))))


def _is_definite(cov: Array) -> Array:
    cov = lax.stop_gradient(cov)
    return _is_near(cov, cov.mT) & has_cholesky(cov)


def log_density(squared_distance: Array, log_determinant: Array, dimension: Array | int) -> Array:
    """The log density at a squared Mahalanobis distance from the mean."""
    return -0.5 * squared_distance - 0.5 * (log_determinant + dimension * math.log(2 * math.pi))


def cholesky(cov: Float[Array, "... D D"]) -> Float[Array, "... D D"]:
    """The lower-triangular L with L L' = cov. It ends in NaN unless `cov` is definite."""
    if cov.shape[-1] <= _INLINE_CHOLESKY:
        return root_and_whitener(symmetrize(cov))[0].mT
    return jnp.linalg.cholesky(cov)


def has_cholesky(cov: Float[Array, "... D D"]) -> Bool[Array, "..."]:
    return cholesky(lax.stop_gradient(cov))[..., -1, -1] > 0


def whitener(cov: Float[Array, "... D D"]) -> Float[Array, "... D D"]:
    """The lower-triangular W with W cov W' = I."""
    if cov.shape[-1] <= _INLINE_CHOLESKY:
        return root_and_whitener(symmetrize(cov))[1]
    identity = jnp.broadcast_to(jnp.eye(cov.shape[-1], dtype=cov.dtype), cov.shape)
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(cov), identity, lower=True)


def condition_on_seen(
    covs: Float[Array, "K D D"], deviations: Float[Array, "K D N"], seen: Bool[Array, "D N"]
) -> tuple[Array, Array, Array, Array]:
    """Condition K centred Gaussians on the coordinates that each of N points has.

    `deviations` is zero where not seen. Returns each seen coordinate's innovation given the
    earlier ones and its variance, both [K, D, N], then the deviations with their gaps filled by
    the conditional means, and the conditional covariances [K, D, D, N].
    """

    def observe(state: tuple[Array, Array], index: Array) -> tuple[tuple, tuple]:
        residuals, covs = state
        column, innovation = covs[:, index], residuals[:, index]
        variance = jnp.where(seen[index], column[:, index], 1)
        gain = jnp.where(seen[index], column / variance[:, None], 0)
        state = residuals - gain * innovation[:, None], covs - gain[:, :, None] * column[:, None]
        return state, (jnp.where(seen[index], innovation, 0), variance)

    covs = jnp.broadcast_to(covs[..., None], (*covs.shape, seen.shape[1]))
    (residuals, covs), steps = lax.scan(observe, (deviations, covs), jnp.arange(len(seen)))
    innovations, variances = (jnp.moveaxis(x, 0, 1) for x in steps)
    filled = jnp.where(seen, deviations, -residuals)
    return innovations, variances, filled, jnp.where(seen[:, None] | seen, 0, covs)


def weighted_moments(
    weights: Float[Array, "K N"], deviations: Float[Array, "K D N"], *, full: bool
) -> tuple[Array, Array, Array]:
    """Weighted sums of 1, of the deviations, and of their outer products or just squares."""
    weighted = deviations * weights[:, None]
    squares = inner(weighted, deviations) if full else (weighted * deviations).sum(-1)
    return weights.sum(-1), weighted.sum(-1), squares


def column_moments(x: Float[Array, "N D"], weights: Float[Array, " N"]) -> tuple[Array, Array]:
    """The mean and the variance, made positive, of what is seen in each column."""
    shares = weights[:, None] * ~jnp.isnan(x)

    def moment(centre: Array, power: int) -> Array:
        total = (shares * jnp.where(shares > 0, x - centre, 0) ** power).sum(0)
        return total * unless_zero(jnp.reciprocal, shares.sum(0))

    # Measured from one of its values, the mean of a constant column is exact.
    anchor = lax.stop_gradient(jnp.nan_to_num(x[shares.argmax(0), jnp.arange(x.shape[1])]))
    mean = anchor + moment(anchor, 1)
    return mean, jnp.maximum(moment(mean, 2), smallest_variance(x.dtype))


def outer(a: Float[Array, "... D"], *, full: bool) -> Array:
    """a a', or just its diagonal."""
    return a[..., :, None] * a[..., None, :] if full else a * a
