"""The E-step: one pass over the points, in chunks, that keeps nothing per point."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import all_in_batch
from probjax._core.hardware import CHUNK_ENTRIES, CORE_ENTRIES
from probjax._numerics import gaussian
from probjax._numerics.linalg import columns, inner
from probjax._numerics.mixing import mix
from probjax._numerics.scan import sum_chunks
from probjax.gmm._features import (
    can_expand,
    centred_moments,
    coefficients,
    features,
    joint_logs,
    pays_to_expand,
)
from probjax.gmm._model import GMM, Points, Statistics, overall_moments, variances
from probjax.gmm._scores import Scorer, Scores, with_scorer


def expect(model: GMM, points: Points, complete: Array, units: Array | float = 1.0) -> Statistics:
    """The expected moments about `model.means`, with the log-likelihood per `units`."""
    if not pays_to_expand(model, len(points.x)):
        return centred_statistics(model, points, complete, units)
    centre = lax.stop_gradient(overall_moments(model.weights, model.means, variances(model))[0])
    offsets, full = model.means - centre, model.covs.ndim == 3
    spreads = model.covs if full else variances(model)
    promising = all_in_batch(complete & (model.weights > 0).all() & can_expand(offsets, spreads))
    stats = lax.cond(
        promising,
        lambda: expanded_statistics(model, points, centre, units),
        lambda: Statistics(*map(jnp.zeros_like, (model.weights, offsets, spreads, centre[0]))),
    )
    # The points may be packed far more tightly than the model that scored them.
    shifts = stats.sums / stats.counts[:, None]
    covs = jax.vmap(jnp.divide)(stats.squares, stats.counts) - gaussian.outer(shifts, full=full)
    return lax.cond(
        promising & all_in_batch(can_expand(offsets + shifts, covs)),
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
    """The fast way: scores and moments are both matrix products with the points' features."""
    scales = lax.stop_gradient(jnp.sqrt(variances(model).max(0)))
    offsets, full = (model.means - centre) / scales, model.covs.ndim == 3
    weights = coefficients(model, offsets, scales, units)

    def raw_moments(chunk: Points, is_new: Array) -> tuple[Array, Array]:
        terms = features(columns((chunk.x - centre) * (1 / scales)), full=full)
        logs = joint_logs(model, weights, terms)
        shares, total = _assign(jnp.ones_like(model.weights), logs, chunk, is_new)
        return inner(terms, shares), total

    size, number = weights.shape
    # These chunks fit one core's cache, with products too small for XLA to share among cores.
    rows = max(min(CORE_ENTRIES // (number + 3 * size), CHUNK_ENTRIES // weights.size), 384)
    raw, total = sum_chunks(raw_moments, points, rows, max(rows * (number + size), weights.size))
    counts, sums, squares = centred_moments(raw.T, offsets, full=full)
    return Statistics(counts, sums * scales, squares * gaussian.outer(scales, full=full), total)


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
