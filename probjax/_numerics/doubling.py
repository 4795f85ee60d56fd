"""The sums of A^k Q A'^k and of A^k b over k, by doubling the number of their terms."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._numerics.linalg import diagonal, diagonal_matrices, matmul, matvec, sandwich


class Transition(NamedTuple):
    """The matrix diag(persists) + rest. A slow rate of change would be rounded away beside a 1,
    and a factor that has decayed would be rounded away beside a -1."""

    persists: Bool[Array, "... n"]
    rest: Float[Array, "... n n"]

    def matrix(self) -> Float[Array, "... n n"]:
        return diagonal_matrices(self.persists) + self.rest

    def transposed(self) -> Transition:
        return Transition(self.persists, self.rest.T)


def is_near_one(factors: Array) -> Array:
    return jnp.abs(factors - 1) < 0.5


def closed_loop(matrix: Float[Array, "n n"], feedback: Float[Array, "n n"]) -> Transition:
    """matrix - feedback, in which a weak feedback is not rounded away."""
    persists = is_near_one(diagonal(matrix - feedback))
    return Transition(persists, (matrix - jnp.diag(persists)) - feedback)


def doubled(transition: Transition, noise: Float[Array, "... n n"]) -> tuple[Transition, Array]:
    """The transition and the noise of two steps, given those of one."""
    return _squared(transition), noise + sandwich(transition.matrix(), noise)


def solve_lyapunov(transition: Transition, noise: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The X with X = A X A' + noise, or NaN unless A is stable. For forward use only."""
    return _sum_powers(sandwich, transition, noise)


def settled_cov(transition: Transition, noise: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`solve_lyapunov`, differentiable in every mode."""
    return _settled(sandwich, transition, noise)


def settled_mean(transition: Transition, drift: Float[Array, " n"]) -> Float[Array, " n"]:
    """The x with x = A x + drift, for a stable A. It takes no pivots, so units play no part."""
    # Half steps have the same fixed point, and damp a cycle on the edge of stability.
    change = jnp.diag(~transition.persists) - transition.rest
    half_step = closed_loop(jnp.eye(len(drift), dtype=drift.dtype), change / 2)
    return _settled(matvec, half_step, drift / 2)


def _settled(apply: Callable[[Array, Array], Array], transition: Transition, first: Array) -> Array:
    matrix, fixed = transition.matrix(), lax.stop_gradient(transition)
    return lax.custom_linear_solve(
        lambda x: x - apply(matrix, x),
        first,
        lambda _, b: _sum_powers(apply, fixed, b),
        lambda _, b: _sum_powers(apply, fixed.transposed(), b),
    )


def _squared(transition: Transition) -> Transition:
    ones, rest = transition.persists.astype(transition.rest.dtype), transition.rest
    rest = (ones[..., None] + ones[..., None, :]) * rest + matmul(rest, rest)
    persists = is_near_one(ones + diagonal(rest))
    return Transition(persists, rest + diagonal_matrices(ones - persists))


def _sum_powers(
    apply: Callable[[Array, Array], Array], transition: Transition, first: Array
) -> Array:
    """The sum of apply(A^k, first) over k."""
    max_doublings = 3 * jnp.finfo(first.dtype).nmant

    # Waiting for the power to underflow takes a few more steps, but is a test without units.
    def size(transition: Transition) -> Array:
        return jnp.abs(transition.matrix()).sum()

    def double(state: tuple[Transition, Array, int]) -> tuple[Transition, Array, int]:
        power, total, count = state
        return _squared(power), total + apply(power.matrix(), total), count + 1

    transition, total, _ = lax.while_loop(
        lambda state: (size(state[0]) > 0) & (state[2] < max_doublings),
        double,
        (transition, first, 0),
    )
    return jnp.where(size(transition) == 0, total, jnp.nan)
