"""Weighted means, and standard errors that allow for the kinship of particles.

Relatives lie side by side, so the sums over long blocks of particles are nearly independent, and
their spread includes the error that was inherited from earlier steps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from probjax._core.kernel import warn_unless
from probjax._numerics.linalg import columns
from probjax.particle._world import as_float

_BLOCKS, _SHORTEST_BLOCK = 64, 4
# Fewer effective particles than a share of all, within these limits, draw a warning.
_FEW_SHARE, _FEW_LIMITS = 0.01, (12, 100)


class Estimate(NamedTuple):
    """`support` is how many independent draws the least precise mean is worth."""

    mean: Any
    variance: Any
    standard_error: Any
    support: Float[Array, ""]


def estimate(values: Any, weights: Float[Array, " N"], num_islands: int | None = None) -> Estimate:
    """Of a pytree of arrays [N, ...], from one population or from independent ones end to end."""
    leaves, structure = jax.tree.flatten(values)
    parts = zip(*(_estimate_array(as_float(x), weights, num_islands) for x in leaves), strict=True)
    means, variances, errors, supports = parts
    support = jnp.stack(supports).min()
    mean, variance, error = map(structure.unflatten, (means, variances, errors))
    return Estimate(mean, variance, error, support)


def effective_size(weights: Float[Array, " N"]) -> Float[Array, ""]:
    weights = lax.stop_gradient(weights)
    return weights.sum() ** 2 / (weights**2).sum()


def warn_if_few(
    supports: Float[Array, " T"], num_particles: int, advice: str = "Use more particles"
) -> None:
    supports = jnp.maximum(lax.stop_gradient(supports), 1)
    cause = "at step {} the estimate rests on about {:.1f} effective particles. " + advice
    few = np.clip(_FEW_SHARE * num_particles, *_FEW_LIMITS)
    warn_unless(~(supports < few).any(), cause, supports.argmin(), supports.min())


def num_blocks(num_particles: int) -> int:
    return min(_BLOCKS, num_particles // _SHORTEST_BLOCK)


def _estimate_array(values: Array, weights: Array, num_islands: int | None) -> Estimate:
    number, shape = len(values), values.shape[1:]
    rows = jnp.where(weights > 0, columns(values.reshape(number, -1)), 0)
    # A second pass, over the deviations from a rough mean, keeps the digits below a large offset.
    rough = lax.stop_gradient((weights * rows).sum(-1))
    rough = jnp.where(jnp.isfinite(rough), rough, 0)
    deviations = rows - rough[:, None]
    size = -(-number // (num_islands or num_blocks(number)))
    sums, shares = _block_sums(weights * deviations, size), _block_sums(weights, size)
    shift = sums.sum(-1)
    variance = jnp.maximum((weights * deviations**2).sum(-1) - shift**2, 0)
    residuals, shares = lax.stop_gradient((sums - shift[:, None] * shares, shares))
    error = _spread(residuals, shares, are_related=num_islands is None)
    # An error that is mere rounding says nothing about the particles.
    is_resolved = error > jnp.finfo(error.dtype).eps * jnp.abs(rough)
    support = jnp.where(is_resolved, lax.stop_gradient(variance) / error**2, jnp.inf).min()
    mean, variance, error = (x.reshape(shape) for x in (rough + shift, variance, error))
    return Estimate(mean, variance, error, support)


def _block_sums(terms: Array, size: int) -> Array:
    padding = [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % size)]
    return jnp.pad(terms, padding).reshape(*terms.shape[:-1], -1, size).sum(-1)


def _spread(residuals: Array, shares: Array, are_related: bool) -> Array:
    """The standard error of the sum of `residuals`. Fewer than two blocks cannot tell it."""
    squares = (residuals**2).sum(-1)
    if are_related:
        # A family that spans several blocks shows as a correlation between neighbours.
        products = (residuals[:, 1:] * residuals[:, :-1]).sum(-1)
        correlation = jnp.where(products > 0, products / squares, 0)
        squares *= (1 + correlation) / (1 - correlation)
    shares = shares / shares.sum()
    others = (shares * (1 - shares)).sum()
    return jnp.where(others > 1 / 2, jnp.sqrt(squares / others), jnp.inf)
