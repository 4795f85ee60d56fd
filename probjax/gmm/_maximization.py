"""The M-step: from expected moments to a mixture whose covariances are never singular."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from probjax._numerics.gaussian import has_cholesky, outer
from probjax._numerics.linalg import diagonal, diagonal_matrices, smallest_variance, symmetrize
from probjax.gmm._model import GMM, Statistics, overall_moments, variances

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")
FIELDS = ("weights", "means", "covs")

# A correlation matrix whose smallest eigenvalue is under this many roundings counts as singular.
_SINGULAR_ROUNDINGS = 100
# A variance within this factor of its floor owes its size to the floor.
_AT_FLOOR = 2


class Constraints(NamedTuple):
    """The type of covariance, and the fields that may change."""

    covariance: str
    learn: frozenset[str] = frozenset(FIELDS)


def covariance_type(model: GMM) -> str:
    return {1: "spherical", 2: "diag", 3: "full"}[model.covs.ndim]


def with_covariance(model: GMM, covariance: str) -> GMM:
    """`model` with its covariances made into the given type."""
    spreads = variances(model)
    if covariance == "spherical":
        covs = model.covs if model.covs.ndim == 1 else spreads.mean(1)
    elif covariance == "diag":
        covs = spreads
    else:
        covs = model.covs if model.covs.ndim == 3 else diagonal_matrices(spreads)
    if covariance == "tied":
        covs = jnp.broadcast_to(
            covs[0] + jnp.tensordot(model.weights, covs - covs[0], 1), covs.shape
        )
    return model.replace(covs=covs)


def maximize(
    model: GMM, stats: Statistics, ridge: Array, constraints: Constraints, given: GMM
) -> GMM:
    """The most likely mixture, from moments about `model.means`.

    Fields that are not learned, and components without data, are taken from `given`.
    """
    full = stats.squares.ndim == 3
    weights = stats.counts / stats.counts.sum()
    alive = weights > jnp.finfo(weights.dtype).eps ** 2
    counts = jnp.where(alive, stats.counts, 1)
    shifts = stats.sums / counts[:, None]
    means = given.means
    if "means" in constraints.learn:
        means = jnp.where(alive[:, None], model.means + shifts, means)

    seconds = stats.squares / counts.reshape(-1, *[1] * (stats.squares.ndim - 1))
    # The scatter is about the mean as stored, which differs from the sample's by rounding.
    scatter = seconds - outer(shifts, full=full) + outer(shifts - (means - model.means), full=full)
    if constraints.covariance == "tied":
        scatter, seconds = (
            jnp.broadcast_to(jnp.tensordot(weights, x, 1), x.shape) for x in (scatter, seconds)
        )
    covs = _regularize(GMM(weights, means, scatter), seconds, ridge)
    covs = with_covariance(GMM(weights, means, covs), constraints.covariance).covs
    if constraints.covariance != "tied":
        kept = with_covariance(given, constraints.covariance).covs
        covs = jnp.where(alive.reshape(-1, *[1] * (covs.ndim - 1)), covs, kept)
    return GMM(
        weights if "weights" in constraints.learn else given.weights,
        means,
        covs if "covs" in constraints.learn else given.covs,
    )


def collapsed(model: GMM) -> Bool[Array, "K D"]:
    """Where a component has shrunk onto one value of a column that has others."""
    floor, overall = _floor(model)
    is_varied = overall > _AT_FLOOR * floor.max(0)
    # A spherical variance is the mean of its columns' floors. EM gives none that is lower still.
    ratios = variances(model) / floor
    is_at_floor = (ratios <= _AT_FLOOR) & (ratios * len(overall) >= 1 / _AT_FLOOR)
    return is_at_floor & is_varied & (model.weights[:, None] > 0)


def _floor(model: GMM) -> tuple[Float[Array, "K D"], Float[Array, " D"]]:
    """The least variances, and the overall ones.

    Each floor is far below any variance that the data can show: the rounding of the mean, that
    of the other components' spread, and for columns where all have collapsed, their distances.
    """
    spreads, eps = variances(model), float(jnp.finfo(model.covs.dtype).eps)
    _, overall = overall_moments(model.weights, model.means, spreads)
    floor = jnp.maximum(jnp.square(eps / 4 * model.means), eps**2 * (model.weights @ spreads))
    least = jnp.maximum(eps**3 * overall, smallest_variance(spreads.dtype))
    return jnp.maximum(floor, least), overall


def _regularize(model: GMM, seconds: Array, ridge: Array) -> Array:
    """Add the ridge, and lift covariances that are singular to working precision."""
    eps = float(jnp.finfo(seconds.dtype).eps)
    spreads, (floor, overall) = variances(model), _floor(model)
    lift = ridge * overall + jnp.where(spreads < floor, floor - spreads, 0)
    noise = _SINGULAR_ROUNDINGS * eps * (diagonal(seconds) if seconds.ndim == 3 else seconds)
    if seconds.ndim == 2:
        return spreads + lift + jnp.where(spreads + lift < noise, noise, 0)
    covs = symmetrize(model.covs) + diagonal_matrices(lift)
    noise = diagonal_matrices(noise)
    return covs + jnp.where(has_cholesky(covs - noise)[:, None, None], 0, noise)
