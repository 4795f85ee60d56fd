"""The linear system x = b + discount * P x of one policy, by sweeps or by factorisation.

Near discount 1 the solution is a large common level plus small differences. Unless the chain
can end, the level is taken out, which leaves a system that is as easy as the chain mixes fast.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._core.batching import update_if
from probjax._numerics.fixed_point import Linear, sum_series
from probjax.mdp._bellman import Dynamics

# Beyond this a sparse model never becomes a matrix.
_MAX_FACTORED_SPARSE = 1024
# An LU factorisation of S states takes about as long as S^3 / this many successors in sweeps.
_LU_SPEED = 100
MAX_SWEEPS = 2**20


class Chain(NamedTuple):
    """One policy's dynamics.

    Attributes:
        discounts: the discount, or 0 at states whose value is held.
        levelled: whether the common level is taken out.
    """

    dynamics: Dynamics
    discounts: Float[Array, " S"]
    levelled: Bool[Array, ""]

    def look_ahead(self, x: Array) -> Array:
        return self.discounts * self.dynamics.expect(x)[0]

    def sweep(self, x: Array) -> Array:
        ahead = self.look_ahead(x)
        return ahead - self.level(ahead)

    def level(self, x: Array) -> Array:
        return jnp.where(self.levelled, x.mean(0), 0)

    def matrix(self) -> Float[Array, "S S"]:
        """The matrix of x - sweep(x)."""
        probs, successors, scales = self.dynamics
        identity = jnp.eye(scales.shape[1], dtype=probs.dtype)
        if successors is None:
            rows = probs[:, 0]
        else:
            states = jnp.arange(len(identity))
            rows = jnp.zeros_like(identity).at[states[:, None], successors[:, 0]].add(probs[:, 0])
        rows *= (self.discounts * scales[0])[:, None]
        return identity - rows + self.level(rows)


def sweeps_per_factorization(dynamics: Dynamics) -> int | None:
    """How many sweeps cost as much as an LU factorisation, or None if there can be none."""
    size = dynamics.scales.shape[1]
    if dynamics.successors is not None and size > _MAX_FACTORED_SPARSE:
        return None
    return 20 + size**2 // (_LU_SPEED * dynamics.probs.shape[2])


def solve_differences(
    chain: Chain, b: Array, max_sweeps: Array | int, rtol: Array | float, may_factor: Array | bool
) -> Array:
    """Approximate the x with x = b + chain.sweep(x), factorising if sweeps prove slow."""
    x, converged = sum_series(chain.sweep, b, max_sweeps, rtol)
    if sweeps_per_factorization(chain.dynamics) is None:
        return x

    def factor() -> Array:
        exact, horizons = jnp.linalg.solve(chain.matrix(), jnp.stack([b, jnp.ones_like(b)], 1)).T
        # At discount 1 a policy that never ends has a singular matrix.
        return jnp.where(jnp.abs(horizons).max() * jnp.finfo(b.dtype).eps < 0.5, exact, x)

    return update_if(~converged & may_factor, factor, x)


def solve_exactly(chain: Chain, b: Array) -> Array:
    """The x with x = b + chain.look_ahead(x), differentiable in every mode."""
    budget = sweeps_per_factorization(chain.dynamics)

    def differences(sweep: Linear, matrix: Callable[[], Array], b: Array) -> Array:
        x, converged = sum_series(sweep, b, budget or MAX_SWEEPS, jnp.finfo(b.dtype).eps)
        if budget is None:
            return jnp.where(converged, x, jnp.nan)
        return update_if(~converged, lambda: jnp.linalg.solve(matrix(), b), x)

    def add_level(x: Array) -> Array:
        decay = jnp.where(chain.levelled, 1 - chain.discounts[0], 1)
        return x + chain.level(chain.look_ahead(x)) / decay

    def transposed(function: Linear) -> Linear:
        return lambda x: jax.linear_transpose(function, x)(x)[0]

    # The level relies on rows that sum to 1, so it must stay out of what is differentiated.
    return lax.custom_linear_solve(
        lambda x: x - chain.look_ahead(x),
        b,
        lambda _, b: add_level(differences(chain.sweep, chain.matrix, b)),
        lambda _, b: differences(
            transposed(chain.sweep), lambda: chain.matrix().T, transposed(add_level)(b)
        ),
    )
