"""Draws from discrete distributions by their cumulative sums. A zero is never drawn."""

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
    thresholds = _thresholds(probs)
    uniforms = jax.random.uniform(key, rows.shape, probs.dtype)
    size = max(_CHUNK_ENTRIES // probs.shape[1], 16)
    return map_chunks(lambda x: _pick(thresholds[x[0]], x[1][:, None]), (rows, uniforms), size)


def draw_chain(
    key: PRNGKeyArray, initial: Float[Array, " K"], transition: Float[Array, "*T K K"], length: int
) -> Int[Array, " T"]:
    uniforms = jax.random.uniform(key, (length + 1,), initial.dtype)
    varying, merge = split_varying(_thresholds(transition), 2)

    def step(state: Array, inputs: Any) -> tuple[Array, Array]:
        return _pick(merge(inputs[0])[state], inputs[1]), state

    return scan(step, _pick(_thresholds(initial), uniforms[0]), (varying, uniforms[1:]))


def _thresholds(probs: Array) -> Array:
    """Rising sums that stand still at each zero, and end at exactly 1."""
    probs = lax.stop_gradient(probs)
    sums = lax.cummax(jnp.where(probs > 0, probs.cumsum(-1), 0), probs.ndim - 1)
    return jnp.where(sums == sums[..., -1:], 1, sums)


def _pick(thresholds: Array, uniform: Array) -> Array:
    return (thresholds <= uniform).argmin(-1).astype(jnp.int32)
