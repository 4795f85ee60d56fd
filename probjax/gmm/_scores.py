"""How well each component explains each point of a chunk. Points lie on the last axis."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._core.batching import all_in_batch
from probjax._core.hardware import CHUNK_ENTRIES
from probjax._numerics import gaussian
from probjax._numerics.linalg import diagonal, dot, fold, inverse_root
from probjax.gmm._model import GMM, variances

_INLINE_COLUMNS = 4


class Scores(NamedTuple):
    """Per component and point: the log density of what is seen, x - mean with its gaps filled
    by their conditional means, and the conditional covariance of the gaps, if there are any."""

    log_densities: Float[Array, "K N"]
    deviations: Float[Array, "K D N"]
    gap_covs: Float[Array, "K D D N"] | Float[Array, "K D N"] | None


Scorer = Callable[[Float[Array, "D N"]], Scores]


def chunk_size(entries_per_point: int) -> int:
    return max(64, min(CHUNK_ENTRIES // entries_per_point, 2**14))


def is_complete(x: Array) -> Array:
    """Whether `x` surely has no gaps."""
    return ~jnp.isnan(x.sum())


def with_scorer[T](
    model: GMM,
    units: Array | float,
    complete: Array,
    run: Callable[[Scorer, int], T],
    whiteners: Array | None = None,
) -> T:
    """`run(scorer, chunk_size)` with the cheapest scorer for data that is `complete` or not.

    Densities are per `units` of each coordinate. The model's `whiteners` may be at hand already.
    """
    dimension = model.means.shape[1]
    units = jnp.broadcast_to(units, dimension)
    points = chunk_size(model.means.size)
    if model.covs.ndim < 3:
        return run(_diagonal_scorer(model, units), points)
    return lax.cond(
        all_in_batch(complete),
        lambda: run(_complete_scorer(model, units, whiteners), points),
        # Otherwise complete data would fill all that this stores for a derivative with zeros.
        jax.checkpoint(lambda: run(_gap_scorer(model, units), max(16, points // dimension))),
    )


def scorer_with_gaps(model: GMM) -> Scorer:
    """The scorer that always gives `gap_covs`."""
    scorer = _gap_scorer if model.covs.ndim == 3 else _diagonal_scorer
    return scorer(model, jnp.ones_like(model.means[0]))


def whiteners_of(model: GMM) -> Array | None:
    return gaussian.whitener(model.covs) if model.covs.ndim == 3 else None


def log_determinants(whiteners: Float[Array, "K D D"], units: Array | float) -> Float[Array, "K 1"]:
    return -2 * jnp.log(diagonal(whiteners) * units).sum(-1, keepdims=True)


def _complete_scorer(model: GMM, units: Array, whiteners: Array | None) -> Scorer:
    whiteners = gaussian.whitener(model.covs) if whiteners is None else whiteners
    determinants = log_determinants(whiteners, units)

    def score(x: Array) -> Scores:
        deviations = x - model.means[..., None]
        if len(x) > _INLINE_COLUMNS:
            distances = jnp.square(dot(whiteners, deviations)).sum(1)
        else:
            terms = [
                [whiteners[:, i, j, None] * deviations[:, j] for j in range(i + 1)]
                for i in range(len(x))
            ]
            distances = fold(jnp.add, [jnp.square(fold(jnp.add, row)) for row in terms])
        return Scores(gaussian.log_density(distances, determinants, len(x)), deviations, None)

    return score


def _diagonal_scorer(model: GMM, units: Array) -> Scorer:
    spreads = variances(model)

    def score(x: Array) -> Scores:
        seen, deviations = _seen_deviations(model, x)
        distances = jnp.square(deviations * inverse_root(spreads)[..., None]).sum(1)
        determinants = jnp.log(spreads / units**2) @ seen.astype(x.dtype)
        log_densities = gaussian.log_density(distances, determinants, seen.sum(0, dtype=x.dtype))
        return Scores(log_densities, deviations, jnp.where(seen, 0, spreads[..., None]))

    return score


def _gap_scorer(model: GMM, units: Array) -> Scorer:
    # In these units no variance is far from 1, so the derivatives of quotients cannot overflow.
    scales = lax.stop_gradient(jnp.sqrt(variances(model)))[..., None]
    squared_scales = scales * scales.mT

    def score(x: Array) -> Scores:
        seen, deviations = _seen_deviations(model, x)
        innovations, spreads, filled, gap_covs = gaussian.condition_on_seen(
            model.covs / squared_scales, deviations / scales, seen
        )
        determinants = jnp.log(spreads * (scales / units[:, None]) ** 2)
        terms = gaussian.log_density(innovations**2 / spreads, determinants, 1)
        log_densities = jnp.where(seen, terms, 0).sum(1)
        return Scores(log_densities, filled * scales, gap_covs * squared_scales[..., None])

    return score


def _seen_deviations(model: GMM, x: Array) -> tuple[Array, Array]:
    seen = ~jnp.isnan(x)
    return seen, jnp.where(seen, x - model.means[..., None], 0)
