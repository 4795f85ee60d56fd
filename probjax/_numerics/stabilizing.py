"""A first gain for the Riccati equation, which need only be stable.

It comes from the doubling algorithm (Anderson, 1978), applied to the equation itself or, where
that is singular or ill-conditioned, to one with other noises. With definite noises any such gain is
stable if one is, but which of them rounding spares depends on the system.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._numerics.linalg import diagonal, matmul, symmetrize

# The noise added to each variable, as a share of what the sensors can just resolve. Attempt 0 adds
# none; the weaker ones suit systems that change little in a step.
_ADDED_NOISE = 0, 1, 1e-4, 1e-8, 1e-12
NUM_ATTEMPTS = len(_ADDED_NOISE)
_SQUARINGS = 5


def first_noise(F: Array, Q: Array) -> Float[Array, " n"]:
    """The variance of each variable when noise first reaches it; 0 if none ever does."""
    return lax.fori_loop(1, len(F), lambda _, v: jnp.where(v > 0, v, F**2 @ v), diagonal(Q))


def units_of(F: Array, H: Array, R: Array, reached: Array) -> tuple[Array, Array]:
    """What the sensors can just resolve of each variable, 0 if they never see it, and the inverse
    of each sensor's spread."""
    spreads = diagonal(R) + H**2 @ reached
    weights = lax.rsqrt(jnp.where(spreads > 0, spreads, 1))
    steady = F / _growth(F)

    def look(rows: Array, _: None) -> tuple[Array, Array]:
        return matmul(rows, steady), (rows**2).sum(0)

    information = lax.scan(look, H * weights[:, None], length=len(F))[1].sum(0)
    return jnp.where(information > 0, lax.rsqrt(information), 0), weights


def stable_gain(
    F: Array, Q: Array, H: Array, R: Array, units: Array, weights: Array, attempt: Array
) -> Float[Array, "n m"]:
    """A gain that is stable, if this attempt succeeds. What is never seen gets none."""
    inverses, identity = jnp.where(units > 0, 1 / units, 0), jnp.eye(len(F), dtype=F.dtype)
    F, H = F * units * inverses[:, None], H * units * weights[:, None]
    added = jnp.asarray(_ADDED_NOISE, F.dtype)[attempt]
    Q = jnp.where(attempt == 0, Q * inverses * inverses[:, None], added * identity)
    R = jnp.where(attempt == 0, R * weights * weights[:, None], jnp.eye(len(H), dtype=F.dtype))
    eps, max_doublings = jnp.finfo(F.dtype).eps, jnp.finfo(F.dtype).nmant

    def double(state: tuple) -> tuple:
        A, G, P, count = state
        WA, WP = jnp.split(jnp.linalg.solve(identity + P @ G, jnp.hstack([A, P])), 2, axis=1)
        return A @ WA, symmetrize(G + A.T @ G @ WA), symmetrize(P + A @ WP @ A.T), count + 1

    P = lax.while_loop(
        lambda state: (jnp.abs(state[0]).max() > eps**0.5) & (state[3] < max_doublings),
        double,
        (F, H.T @ jnp.linalg.solve(R, H), Q, 0),
    )[2]
    return jnp.linalg.solve(H @ P @ H.T + R, H @ P).T * units[:, None] * weights


def _growth(F: Array) -> Array:
    """About the spectral radius, but at least 1. Products of mirrored entries have no unit."""

    def square(power: Array, _: None) -> tuple[Array, Array]:
        size = jnp.sqrt(jnp.maximum(jnp.abs(power * power.T).max(), 1))
        return matmul(power / size, power / size), jnp.log(size)

    logs = lax.scan(square, F, length=_SQUARINGS)[1]
    return jnp.exp((logs / 2 ** jnp.arange(_SQUARINGS)).sum())
