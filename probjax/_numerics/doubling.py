"""The sum of A^k Q A'^k over k, by doubling the number of its terms."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._numerics.linalg import diagonal, matmul, sandwich


class Transition(NamedTuple):
    """The matrix diag(persists) + rest. A slow rate of change would be rounded away beside a 1,
    and a factor that has decayed would be rounded away beside a -1."""

    persists: Bool[Array, " n"]
    rest: Float[Array, "n n"]

    def matrix(self) -> Float[Array, "n n"]:
        return jnp.diag(self.persists) + self.rest

    def transposed(self) -> "Transition":
        return Transition(self.persists, self.rest.T)


def is_near_one(factors: Array) -> Array:
    return jnp.abs(factors - 1) < 0.5


def doubled(transition: Transition, noise: Float[Array, "n n"]) -> tuple[Transition, Array]:
    """The transition and the noise of two steps, given those of one."""
    matrix, (persists, rest) = transition.matrix(), transition
    ones = persists.astype(rest.dtype)
    rest = (ones[:, None] + ones) * rest + matmul(rest, rest)
    persists = is_near_one(ones + diagonal(rest))
    squared = Transition(persists, rest + jnp.diag(ones - persists))
    return squared, noise + sandwich(matrix, noise)


def solve_lyapunov(transition: Transition, noise: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The X with X = A X A' + noise, or NaN unless A is stable. For forward use only."""
    max_doublings = 3 * jnp.finfo(noise.dtype).nmant

    # Waiting for the power to underflow takes a few more steps, but is a test without units.
    def size(transition: Transition) -> Array:
        return jnp.abs(transition.matrix()).sum()

    transition, total, _ = lax.while_loop(
        lambda state: (size(state[0]) > 0) & (state[2] < max_doublings),
        lambda state: (*doubled(state[0], state[1]), state[2] + 1),
        (transition, noise, 0),
    )
    return jnp.where(size(transition) == 0, total, jnp.nan)
