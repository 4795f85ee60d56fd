"""The standard error of the log-likelihood."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from probjax._core.batching import select
from probjax.particle._estimates import num_blocks

# Families are drawn anew once about this share of them is left.
_FAMILIES_LEFT = 1 / 8


class Families(NamedTuple):
    """Groups of neighbours that were once of equal weight, followed through resampling.

    The variance of the log-likelihood is the log of the factor by which the chance that two
    particles are of different groups has fallen (after Lee and Whiteley 2018). Before only a few
    groups are left, the variance so far is put aside and the particles are grouped anew.
    """

    ends: Int[Array, " G"]
    earlier_variance: Float[Array, ""]

    @classmethod
    def even(cls, num_particles: int, dtype: Any) -> Families:
        return cls(jnp.asarray(_even_ends(num_particles)), jnp.zeros((), dtype))

    def resampled(self, offspring_ends: Int[Array, " N"]) -> tuple["Families", Float[Array, ""]]:
        """The families among the offspring, and the variance of the log-likelihood so far."""
        number, even = len(offspring_ends), _even_ends(len(offspring_ends))
        ends = jnp.where(self.ends > 0, offspring_ends[self.ends - 1], 0)
        sizes = jnp.diff(ends, prepend=0).astype(self.earlier_variance.dtype)
        first_sizes = np.diff(even, prepend=0).astype(sizes.dtype)
        # Counted from the first sizes, a small loss keeps its digits and no loss is exactly 0.
        lost = ((sizes - first_sizes) * (sizes + first_sizes)).sum()
        pairs = number**2 - float(np.square(first_sizes, dtype=float).sum())
        variance = self.earlier_variance - jnp.log1p(-jnp.clip(lost / pairs, 0, 1))
        are_few = lost / pairs > 1 / max(len(ends) * _FAMILIES_LEFT, 2)
        anew = Families(jnp.asarray(even), variance)
        return select(are_few, anew, self._replace(ends=ends)), variance


def _even_ends(num_particles: int) -> np.ndarray:
    number = num_blocks(num_particles)
    return (num_particles * np.arange(1, number + 1) // number).astype(np.int32)
