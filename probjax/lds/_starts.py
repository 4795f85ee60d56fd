"""A starting point for EM, from the directions of the past that best predict the future."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from probjax._numerics.gaussian import column_moments, whitener
from probjax._numerics.linalg import smallest_variance, symmetrize
from probjax.lds._model import LDS

_MIN_LAGS = 4
# On standardised data: the ridge of the regressions, which is also the least starting noise, and
# the random part of the emission, without which a state that explains nothing would never start.
_RIDGE, _JITTER = 1e-3, 1e-2


def subspace_start(
    key: PRNGKeyArray, batch: Float[Array, "B T m"], weights: Float[Array, " B"], n: int
) -> LDS:
    """Canonical variate analysis (Larimore, 1990), with gaps bridged by straight lines."""
    (_, length, m), dtype = batch.shape, batch.dtype
    mean, variance = column_moments(batch.reshape(-1, m), jnp.repeat(weights, length))
    # A constant column needs noise that the filter can tell from none.
    eps = jnp.finfo(dtype).eps
    least = jnp.maximum((eps * mean) ** 2, smallest_variance(dtype) / eps) / _RIDGE
    deviation = jnp.sqrt(jnp.maximum(variance, least))
    y = _bridged((batch - mean) / deviation)
    lags = max(_MIN_LAGS, 2 * -(-n // m))
    is_known, y = ~jnp.isnan(y).all(2), jnp.nan_to_num(y)
    padded = jnp.pad(y, ((0, 0), (0, 2 * lags), (0, 0)))
    count = weights @ is_known.sum(1).astype(dtype)

    def autocovariance(lag: Array) -> Array:
        later = lax.dynamic_slice_in_dim(padded, lag, length, axis=1)
        return jnp.einsum("bti,btj->ij", later * weights[:, None, None], y) / count

    covs = lax.map(autocovariance, jnp.arange(2 * lags))
    covs = jnp.concatenate([covs, covs[:0:-1].mT])  # Negative lags index from the end.

    def between(times: Array, others: Array) -> Array:
        return covs[times[:, None] - others].swapaxes(1, 2).reshape(len(times) * m, -1)

    def whiten(times: Array) -> Array:
        return whitener(between(times, times) + _RIDGE * jnp.eye(lags * m, dtype=dtype))

    past, future = -1 - jnp.arange(lags), jnp.arange(lags)
    directions = jnp.linalg.svd(whiten(future) @ between(future, past) @ whiten(past).T)[2]
    state = directions[:n] @ whiten(past)
    transition = state @ between(past + 1, past) @ state.T
    emission = between(future[:1], past) @ state.T
    identity = jnp.eye(n, dtype=dtype)
    noise = covs[0] - emission @ emission.T + _RIDGE * jnp.eye(m, dtype=dtype)
    emission += _JITTER * jax.random.normal(key, emission.shape, dtype)
    return LDS(
        jnp.zeros(n, dtype),
        identity,
        transition,
        symmetrize((1 + _RIDGE) * identity - transition @ transition.T),
        deviation[:, None] * emission,
        symmetrize(noise) * jnp.outer(deviation, deviation),
        # With this offset free too, EM need not move the states' mean in small steps.
        transition_offset=jnp.zeros(n, dtype),
        emission_offset=mean,
    )


def _bridged(y: Float[Array, "B T m"]) -> Float[Array, "B T m"]:
    """Gaps at either end stay."""
    times, seen = jnp.arange(y.shape[1])[:, None], ~jnp.isnan(y)
    before = lax.cummax(jnp.where(seen, times, 0), 1)
    after = lax.cummin(jnp.where(seen, times, len(times) - 1), 1, reverse=True)
    first, last = (jnp.take_along_axis(y, index, 1) for index in (before, after))
    return first + (last - first) * ((times - before) / jnp.maximum(after - before, 1)).astype(
        y.dtype
    )
