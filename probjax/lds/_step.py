"""The rest of the Kalman step, beside `sensing.condition`: moving the root, and the mean."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probjax._numerics.compensated import add_small
from probjax._numerics.doubling import is_near_one
from probjax._numerics.linalg import matmul, matvec
from probjax._numerics.roots import triangular_root


class Mean(NamedTuple):
    """A mean, and the rounding that it has dropped. Without that, changes below half a unit in
    the last place would never add up, and a well-known state would stop moving."""

    value: Float[Array, " n"]
    remainder: Float[Array, " n"]


def propagate(
    root: Float[Array, "J n"], transition: Float[Array, "n n"], noise_root: Float[Array, "n n"]
) -> Float[Array, "n n"]:
    """The root one step later."""
    return triangular_root(jnp.vstack([matmul(root, transition.T), noise_root]), hot=True)


def closed_loop(transition: Array, gain: Array, emission: Array) -> Float[Array, "*T n n"]:
    """What a step does to an error in its prediction."""
    return transition - matmul(matmul(transition, gain), emission)


def condition_mean(mean: Mean, responses: Float[Array, "n m"], parts: Float[Array, " m"]) -> Mean:
    return Mean(*add_small(mean.value, mean.remainder + matvec(responses, parts)))


def propagate_mean(mean: Mean, transition: Float[Array, "n n"], drift: Array | None) -> Mean:
    """transition @ mean + drift. Variables that persist are updated by their change."""
    identity = jnp.eye(len(transition), dtype=bool)
    persists = is_near_one(jnp.where(identity, transition, 0).sum(1))
    change = matvec(transition - (identity & persists), mean.value)
    change += jnp.where(persists, mean.remainder, 0) + (0 if drift is None else drift)
    return Mean(*add_small(jnp.where(persists, mean.value, 0), change))
