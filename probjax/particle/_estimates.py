"""Weighted means, and standard errors that allow for the kinship of particles.

Relatives lie side by side, so the sums over long blocks of particles are nearly independent, and
their spread includes the error that was inherited from earlier steps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.kernel import warn_unless
from probjax._numerics.linalg import columns
from probjax.particle._world import as_float

_BLOCKS, _SHORTEST_BLOCK = 64, 4
_FEW = 12
# Families are drawn anew once fewer than this share of them count.
_FAMILIES_LEFT = 1 / 8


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
    support = jnp.stack(supports).min().astype(weights.dtype)
    return Estimate(*map(structure.unflatten, (means, variances, errors)), support)


def effective_size(weights: Float[Array, " N"]) -> Float[Array, ""]:
    weights = lax.stop_gradient(weights)
    return weights.sum() ** 2 / (weights**2).sum()


def warn_if_few(supports: Float[Array, " T"], advice: str = "Use more particles") -> None:
    supports = lax.stop_gradient(supports)
    cause = "at step {} the estimate rests on about {:.1f} effective particles. " + advice
    warn_unless(~(supports < _FEW).any(), cause, supports.argmin(), supports.min())


def _num_blocks(num_particles: int) -> int:
    return min(_BLOCKS, num_particles // _SHORTEST_BLOCK)


def _estimate_array(values: Array, weights: Array, num_islands: int | None) -> Estimate:
    number, shape, weights = len(values), values.shape[1:], weights.astype(values.dtype)
    rows = jnp.where(weights > 0, columns(values.reshape(number, -1)), 0)
    # A second pass, over the deviations from a rough mean, keeps the digits below a large offset.
    rough = lax.stop_gradient((weights * rows).sum(-1))
    rough = jnp.where(jnp.isfinite(rough), rough, 0)
    deviations = rows - rough[:, None]
    size = -(-number // (num_islands or _num_blocks(number)))
    sums, shares = _block_sums(weights * deviations, size), _block_sums(weights, size)
    shift = sums.sum(-1)
    variance = jnp.maximum((weights * deviations**2).sum(-1) - shift**2, 0)
    residuals, shares = lax.stop_gradient((sums - shift[:, None] * shares, shares))
    error = _spread(residuals, shares, are_related=num_islands is None)
    # An error that is mere rounding says nothing about the particles.
    is_resolved = error > jnp.finfo(error.dtype).eps * jnp.abs(rough)
    support = jnp.where(is_resolved, lax.stop_gradient(variance) / error**2, jnp.inf).min()
    return Estimate(*(x.reshape(shape) for x in (rough + shift, variance, error)), support)


def _block_sums(terms: Array, size: int) -> Array:
    padding = [(0, 0)] * (terms.ndim - 1) + [(0, -terms.shape[-1] % size)]
    return jnp.pad(terms, padding).reshape(*terms.shape[:-1], -1, size).sum(-1)


def _spread(residuals: Array, shares: Array, are_related: bool) -> Array:
    """The standard error of the sum of `residuals`. It is unknown if one block has all weight."""
    squares = (residuals**2).sum(-1)
    if are_related:
        # A family that spans several blocks shows as a correlation between neighbours.
        products = (residuals[:, 1:] * residuals[:, :-1]).sum(-1)
        correlation = jnp.where(products > 0, products / squares, 0)
        squares *= (1 + correlation) / (1 - correlation)
    others = _chance_of_two(shares)
    return jnp.where(others > 0, jnp.sqrt(squares / others), jnp.inf)


def _chance_of_two(shares: Array) -> Array:
    """That two draws come from different groups."""
    shares = shares / shares.sum()
    return (shares * (1 - shares)).sum()


class Families(NamedTuple):
    """Groups of neighbours that were once of equal weight, followed through resampling.

    The variance of the log-likelihood is the log of the factor by which the chance that two
    particles are of different groups has fallen (Lee and Whiteley 2018). Before only a few groups
    are left, the variance so far is put aside and the particles are grouped anew.
    """

    ends: Int[Array, " G"]
    earlier_variance: Float[Array, ""]

    @classmethod
    def even(cls, num_particles: int, earlier_variance: Array) -> "Families":
        number = _num_blocks(num_particles)
        ends = [num_particles * (i + 1) // number for i in range(number)]
        return cls(jnp.array(ends, jnp.int32), earlier_variance)

    def resampled(self, offspring_ends: Int[Array, " N"]) -> "Families":
        ends = jnp.where(self.ends > 0, offspring_ends[self.ends - 1], 0)
        even = Families.even(len(offspring_ends), self.earlier_variance)
        diversity, at_first = self._diversity(ends), self._diversity(even.ends)
        are_few = (1 - diversity) * max(len(ends) * _FAMILIES_LEFT, 2) > 1
        variance = self.earlier_variance + jnp.where(are_few, jnp.log(at_first / diversity), 0)
        return Families(jnp.where(are_few, even.ends, ends), variance)

    def variance(self, num_particles: int) -> Float[Array, ""]:
        at_first = self._diversity(Families.even(num_particles, self.earlier_variance).ends)
        return self.earlier_variance + jnp.maximum(
            jnp.log(at_first / self._diversity(self.ends)), 0
        )

    def _diversity(self, ends: Array) -> Array:
        return _chance_of_two(jnp.diff(ends, prepend=0).astype(self.earlier_variance.dtype))
