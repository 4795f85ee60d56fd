"""Running estimates of size, which make learning the same in any unit."""

import jax.numpy as jnp
from jax import Array, lax

from probjax._core.pytree import Pytree
from probjax._numerics.linalg import unless_zero

# A batch counts as at most this many times the estimate, so that a system that runs away while
# the policy is still bad does not set the scale for the rest of the run.
_FURTHEST = 2


def followed(power: Array, seen: Array, weight: Array) -> Array:
    """A running mean square after a batch. Zero stands for nothing known, on either side."""
    moved = power + weight * (jnp.minimum(seen, _FURTHEST**2 * power) - power)
    return jnp.where(power > 0, jnp.where(seen > 0, moved, power), seen)


def limited(shift: Array, scale: Array) -> Array:
    return jnp.clip(shift, -_FURTHEST * scale, _FURTHEST * scale)


class Moments(Pytree):
    """A running mean and variance of each feature. The variance is 0 until it has varied."""

    mean: Array
    variance: Array

    def updated(self, samples: Array, weight: Array) -> Moments:
        # Measured from one of the samples, a constant feature has no rounding to pass for detail.
        differences = samples - samples[0]
        middle = differences.mean(0)
        spread, shift = jnp.square(differences - middle).mean(0), samples[0] + middle - self.mean
        is_known = self.variance > 0
        seen = jnp.where(is_known & (spread > 0), spread + jnp.square(shift), spread)
        shift = jnp.where(is_known, weight * limited(shift, jnp.sqrt(self.variance)), shift)
        return lax.stop_gradient(Moments(self.mean + shift, followed(self.variance, seen, weight)))

    @property
    def precision(self) -> Array:
        """One over the standard deviation, or 0."""
        return unless_zero(lax.rsqrt, lax.stop_gradient(self.variance))

    def standardized(self, x: Array) -> Array:
        return (x - lax.stop_gradient(self.mean)) * self.precision
