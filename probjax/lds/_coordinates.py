"""Coordinates for the state of an LDS whose start cannot be learned from a few sequences.

Holding `initial_cov` still is not enough: EM would enlarge the states without end, until the
start was certain. So each iteration moves to coordinates in which the states have mean 0 and
covariance I over time, and `initial_cov` is I in those.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from probjax._numerics.linalg import gram, symmetrize, unless_zero
from probjax._numerics.roots import root_and_whitener

# The states had unit variances an iteration ago, so a narrower direction than this is rounding.
_RIDGE_ROUNDINGS = 100


def standardized(
    fields: dict[str, Array],
    centre: Float[Array, " n"],
    moments: Float[Array, "1+n 1+n"],
    is_wanted: Bool[Array, ""],
) -> tuple[dict[str, Array], Array]:
    """All the `fields` of a model and its states' mean `centre`, in the new coordinates.

    `moments` are the sums of products of (1, state), about any point near `centre`.
    """
    identity = jnp.eye(len(centre), dtype=centre.dtype)
    moments *= unless_zero(jnp.reciprocal, moments[0, 0])
    cov = moments[1:, 1:] - gram(moments[:1, 1:])
    cov += _RIDGE_ROUNDINGS * jnp.finfo(cov.dtype).eps * (1 + jnp.trace(moments)) * identity
    root, whitener = root_and_whitener(jnp.where(is_wanted, cov, identity))
    origin = jnp.where(is_wanted, centre, 0)

    transition, emission = fields["transition"], fields["emission"]
    offset = fields["transition_offset"] + (transition - identity) @ origin
    moved = {
        "initial_mean": whitener @ (fields["initial_mean"] - origin),
        "initial_cov": jnp.where(is_wanted, identity, fields["initial_cov"]),
        "transition": whitener @ transition @ root.T,
        "transition_cov": symmetrize(whitener @ fields["transition_cov"] @ whitener.T),
        "transition_offset": whitener @ offset,
        "emission": emission @ root.T,
        "emission_offset": fields["emission_offset"] + emission @ origin,
    }
    if "control" in fields:
        moved["control"] = whitener @ fields["control"]
    return fields | moved, centre - origin
