"""A mixture's log densities and moments as linear functions of quadratic features.

The features of a point are 1, its coordinates, and their products or, for diagonal covariances,
just their squares. Points and means are measured from a centre, in units of `scales`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from probjax._numerics import gaussian
from probjax._numerics.linalg import diagonal, dot, inverse_root, matvec
from probjax.gmm._model import GMM, variances
from probjax.gmm._scores import log_determinants

# Where expanding the quadratic form pays for its set-up and its extra features.
_MAX_FULL_DIMENSION = 16
_MIN_POINTS = 2**13
# Expanding multiplies rounding errors by the square of a component's distance from the centre,
# in its own standard deviations. In float32 these limits, in any one direction and in all
# together, keep covariances right to about 7e-5 and log densities to about 2e-4.
_MAX_GROWTH, _MAX_TOTAL_GROWTH = 600, 3000


def pays_to_expand(model: GMM, num_points: int) -> bool:
    is_small = model.covs.ndim < 3 or model.means.shape[1] <= _MAX_FULL_DIMENSION
    return is_small and num_points >= _MIN_POINTS


def can_expand(offsets: Float[Array, "K D"], covs: Array) -> Array:
    """Whether components at these `offsets` from the centre keep enough digits."""
    offsets, covs = lax.stop_gradient((offsets, covs))
    if covs.ndim == 3:
        reach = jnp.abs(offsets) + jnp.sqrt(diagonal(covs))
        growth = jnp.square(matvec(jnp.abs(gaussian.whitener(covs)), reach))
    else:
        growth = jnp.square(jnp.abs(offsets) * lax.rsqrt(covs) + 1)
    return (growth <= _MAX_GROWTH).all() & (growth.sum(-1) <= _MAX_TOTAL_GROWTH).all()


def features(x: Float[Array, "D N"], *, full: bool) -> Float[Array, "F N"]:
    products = [x[i] * x[i:] for i in range(len(x))] if full else [x * x]
    return jnp.concatenate([jnp.ones_like(x[:1]), x, *products])


def coefficients(
    model: GMM, offsets: Array, scales: Array, units: Array | float
) -> Float[Array, "K F"]:
    """Of the features, in the logarithm of each component's weight times its density."""
    dimension = len(scales)
    if model.covs.ndim == 3:
        whiteners, (left, right) = gaussian.whitener(model.covs), np.triu_indices(dimension + 1)
        scaled, determinants = whiteners * scales, log_determinants(whiteners, units)
        affine = jnp.concatenate([-matvec(scaled, offsets)[..., None], scaled], axis=-1)
        form = (affine.mT @ affine)[:, left, right] * np.where(left == right, 1, 2)
    else:
        precisions = jnp.square(scales * inverse_root(variances(model)))
        determinants = jnp.log(variances(model) / units**2).sum(1, keepdims=True)
        distances = (precisions * offsets**2).sum(1, keepdims=True)
        form = jnp.hstack([distances, -2 * precisions * offsets, precisions])
    constant = gaussian.log_density(form[:, :1], determinants, dimension)
    return jnp.hstack([constant + jnp.log(model.weights)[:, None], -0.5 * form[:, 1:]])


def joint_logs(model: GMM, weights: Array, terms: Float[Array, "F N"]) -> Float[Array, "K N"]:
    """`coefficients` times `features`. A spherical component weighs all squares alike."""
    if model.covs.ndim > 1:
        return dot(weights, terms)
    first = 1 + model.means.shape[1]
    return dot(weights[:, : first + 1], jnp.vstack([terms[:first], terms[first:].sum(0)]))


def centred_moments(
    raw: Float[Array, "K F"], offsets: Float[Array, "K D"], *, full: bool
) -> tuple[Array, Array, Array]:
    """The counts, sums and squares about each component's mean, from its sums of the features."""
    dimension = offsets.shape[1]
    counts, raw_sums, products = raw[:, 0], raw[:, 1 : 1 + dimension], raw[:, 1 + dimension :]
    sums = raw_sums - counts[:, None] * offsets
    if not full:
        return counts, sums, products - offsets * raw_sums - sums * offsets
    left, right = np.triu_indices(dimension)
    position = np.zeros((dimension, dimension), int)
    position[left, right] = position[right, left] = np.arange(len(left))
    squares = products[:, position] - offsets[..., None] * raw_sums[:, None]
    return counts, sums, squares - sums[..., None] * offsets[:, None]
