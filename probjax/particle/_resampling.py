"""Systematic resampling in linear time. Particles keep their order, so relatives stay together."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, UInt32


def offspring_ends(weights: Float[Array, " N"], offset: UInt32[Array, ""]) -> Int[Array, " N"]:
    """For each particle, how many offspring it and those before it have. The last entry is N.

    A running sum of floats would round by much of an offspring among a million. Here the fractions
    of an offspring add up exactly, in 32 bits from a random `offset`, and each overflow is a birth.
    """
    number, weights = len(weights), lax.stop_gradient(weights)
    expected = lax.optimization_barrier(weights * (number / weights.sum()))
    whole = jnp.floor(expected)
    fractions = ((expected - whole) * 2.0**32).astype(jnp.uint32)
    overflows = offset + jnp.cumsum(fractions, dtype=jnp.uint32) < fractions
    ends = jnp.cumsum(whole.astype(jnp.int32) + overflows, dtype=jnp.int32)
    # The rounding of `expected` may leave a place over, which goes to the last parent.
    return jnp.where(ends >= jnp.minimum(ends[-1], number), number, ends)


def parents(ends: Int[Array, " N"]) -> Int[Array, " N"]:
    """The parent of each offspring: how many particles have had all of theirs before it."""
    finished = jnp.zeros_like(ends).at[ends].add(1, mode="drop", indices_are_sorted=True)
    return jnp.cumsum(finished, dtype=jnp.int32)
