"""Draws from discrete distributions. What has probability 0 is never drawn."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._numerics.scan import map_chunks, scan, split_varying

_CHUNK_ENTRIES = 2**18


def draw_from_rows(
    key: PRNGKeyArray, probs: Float[Array, "K V"], rows: Int[Array, " N"]
) -> Int[Array, " N"]:
    """One draw from each of the named `rows`."""
    bounds = thresholds(probs)
    uniforms = jax.random.uniform(key, rows.shape, probs.dtype)
    size = max(_CHUNK_ENTRIES // probs.shape[1], 16)
    return map_chunks(lambda x: pick(bounds[x[0]], x[1][:, None]), (rows, uniforms), size)


def draw_chain(
    key: PRNGKeyArray, initial: Float[Array, " K"], transition: Float[Array, "*T K K"], length: int
) -> Int[Array, " T"]:
    uniforms = jax.random.uniform(key, (length + 1,), initial.dtype)
    varying, merge = split_varying(thresholds(transition), 2)

    def step(state: Array, inputs: Any) -> tuple[Array, Array]:
        return pick(merge(inputs[0])[state], inputs[1]), state

    return scan(step, pick(thresholds(initial), uniforms[0]), (varying, uniforms[1:]))


def draw_counts(key: PRNGKeyArray, rates: Array) -> Array:
    """Poisson counts, or -1 for one that int32 cannot hold.

    JAX's rejection test cancels at large rates, where a skewed normal is right to rounding.
    """
    rates = lax.stop_gradient(rates)
    is_large, (small_key, large_key) = (
        rates > jnp.finfo(rates.dtype).eps ** -0.5,
        jax.random.split(key),
    )
    small = jax.random.poisson(small_key, jnp.where(is_large, 0, rates), dtype=jnp.int32)
    z, whole = jax.random.normal(large_key, rates.shape, rates.dtype), jnp.floor(rates)
    excess = jnp.round(rates - whole + jnp.sqrt(rates) * z + (z**2 - 1) / 6)
    large = jnp.where(
        whole + excess < 2.0**31, whole.astype(jnp.int32) + excess.astype(jnp.int32), -1
    )
    return jnp.where(is_large, large, small)


def thresholds(probs: Array) -> Array:
    """Rising sums that stand still at each zero, and end at exactly 1."""
    probs = lax.stop_gradient(probs)
    sums = lax.cummax(jnp.where(probs > 0, probs.cumsum(-1), 0), probs.ndim - 1)
    return jnp.where(sums == sums[..., -1:], 1, sums)


def pick(bounds: Array, uniform: Array) -> Array:
    """The draw that `uniform` stands for, given `thresholds` on the last axis."""
    return (bounds <= uniform).argmin(-1).astype(jnp.int32)
