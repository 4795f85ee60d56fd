"""The E-step: one pass over the points, in chunks, that keeps nothing per point."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probjax._core.batching import all_in_batch
from probjax._numerics import gaussian
from probjax._numerics.linalg import columns, diagonal, dot, inner, matvec
from probjax._numerics.mixing import mix
from probjax._numerics.scan import sum_chunks
from probjax.gmm._model import GMM, Points, Statistics, overall_moments, variances
from probjax.gmm._scores import Scorer, Scores, log_determinants, with_scorer

# Where expanding the quadratic form pays for its set-up and its extra features.
_EXPANDED_MAX_DIMENSION = 16
_EXPANDED_MIN_POINTS = 2**13
# Its chunks fit one core's cache, with products too small for XLA to share among cores.
_CHUNK_ENTRIES, _CHUNK_PRODUCTS = 2**17, 2**19
# Expanding multiplies rounding errors by the square of a component's distance from the centre,
# in its own standard deviations. In float32 these limits, in any one direction and in all
# together, keep covariances right to about 5e-5 and log densities to about 2e-4.
_MAX_GROWTH, _MAX_TOTAL_GROWTH = 600, 3000


def expect(model: GMM, points: Points, complete: Array, units: Array | float = 1.0) -> Statistics:
    """The expected moments about `model.means`, with the log-likelihood per `units`."""
    num_points, dimension = points.x.shape
    if (
        model.covs.ndim < 3
        or dimension > _EXPANDED_MAX_DIMENSION
        or num_points < _EXPANDED_MIN_POINTS
    ):
        return centred_statistics(model, points, complete, units)
    centre = lax.stop_gradient(overall_moments(model.weights, model.means, variances(model))[0])
    offsets = model.means - centre
    promising = all_in_batch(
        complete & (model.weights > 0).all() & _can_expand(offsets, model.covs)
    )
    stats = lax.cond(
        promising,
        lambda: expanded_statistics(model, points, centre, units),
        lambda: Statistics(*map(jnp.zeros_like, (model.weights, offsets, model.covs, centre[0]))),
    )
    # The points may be packed far more tightly than the model that scored them.
    shifts = stats.sums / stats.counts[:, None]
    covs = stats.squares / stats.counts[:, None, None] - gaussian.outer(shifts, full=True)
    return lax.cond(
        promising & all_in_batch(_can_expand(offsets + shifts, covs)),
        lambda: stats,
        lambda: centred_statistics(model, points, complete, units),
    )


def centred_statistics(
    model: GMM, points: Points, complete: Array, units: Array | float
) -> Statistics:
    """The general way: subtract each mean from each point."""

    def run(score: Scorer, size: int) -> Statistics:
        def statistics(chunk: Points, is_new: Array) -> Statistics:
            scores = score(columns(chunk.x))
            shares, total = _assign(model.weights, scores.log_densities, chunk, is_new)
            return Statistics(*moments(model, scores, shares), total)

        return sum_chunks(statistics, points, size)

    return with_scorer(model, units, complete, run)


def moments(model: GMM, scores: Scores, shares: Array) -> tuple[Array, Array, Array]:
    """The counts, sums and squares of scored points, with `shares` [K, N] in each component."""
    full = model.covs.ndim == 3
    counts, sums, squares = gaussian.weighted_moments(shares, scores.deviations, full=full)
    if scores.gap_covs is not None:
        squares += jnp.einsum("kn,k...n->k...", shares, scores.gap_covs)
    return counts, sums, squares


def expanded_statistics(
    model: GMM, points: Points, centre: Array, units: Array | float
) -> Statistics:
    """The fast way: scores and moments are both linear in the features [1, x] [1, x]'."""
    size, dimension = model.means.shape
    scales = lax.stop_gradient(jnp.sqrt(variances(model).max(0)))
    offsets = (model.means - centre) / scales
    left, right = np.triu_indices(dimension + 1)

    whiteners = gaussian.whitener(model.covs)
    scaled = whiteners * scales
    affine = jnp.concatenate([-matvec(scaled, offsets)[..., None], scaled], axis=-1)
    form = (affine.mT @ affine)[:, left, right] * np.where(left == right, 1, 2)
    constant = gaussian.log_density(form[:, :1], log_determinants(whiteners, units), dimension)
    coefficients = jnp.concatenate(
        [constant + jnp.log(model.weights)[:, None], -0.5 * form[:, 1:]], axis=1
    )

    def raw_moments(chunk: Points, is_new: Array) -> tuple[Array, Array]:
        x = columns((chunk.x - centre) * (1 / scales))
        products = (x[i] * x[i:] for i in range(dimension))
        features = jnp.concatenate([jnp.ones_like(x[:1]), x, *products])
        shares, total = _assign(
            jnp.ones_like(model.weights), dot(coefficients, features), chunk, is_new
        )
        return inner(features, shares), total

    chunk_size = min(_CHUNK_ENTRIES // (len(left) + 3 * size), _CHUNK_PRODUCTS // coefficients.size)
    packed, total = sum_chunks(raw_moments, points, max(chunk_size, 384))
    position = np.zeros((dimension + 1, dimension + 1), int)
    position[left, right] = position[right, left] = np.arange(len(left))
    raw = packed.T[:, position]
    counts, raw_sums = raw[:, 0, 0], raw[:, 0, 1:]
    sums = raw_sums - counts[:, None] * offsets
    squares = (
        raw[:, 1:, 1:] - offsets[..., None] * raw_sums[:, None] - sums[..., None] * offsets[:, None]
    )
    return Statistics(counts, sums * scales, squares * gaussian.outer(scales, full=True), total)


def _can_expand(offsets: Array, covs: Array) -> Array:
    offsets, covs = lax.stop_gradient((offsets, covs))
    reach = jnp.abs(offsets) + jnp.sqrt(diagonal(covs))
    growth = jnp.square(matvec(jnp.abs(gaussian.whitener(covs)), reach))
    return (growth <= _MAX_GROWTH).all() & (growth.sum(-1) <= _MAX_TOTAL_GROWTH).all()


def _assign(
    priors: Array, log_densities: Array, chunk: Points, is_new: Array
) -> tuple[Array, Array]:
    """Share each point's weight among the components; also the chunk's log-likelihood."""
    if chunk.labels is not None:
        allowed = (chunk.labels < 0) | (chunk.labels == jnp.arange(len(priors))[:, None])
        log_densities = jnp.where(allowed, log_densities, -jnp.inf)
    probs, log_probs = mix(priors, log_densities)
    weights = is_new if chunk.weights is None else is_new * chunk.weights
    weights = weights.astype(probs.dtype)
    return probs * weights, (log_probs * weights).sum()
