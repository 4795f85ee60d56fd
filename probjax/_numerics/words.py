"""Random 32-bit words, made in bulk, and the draws that they stand for.

A word is a function of the key, of a step's number and of its place in the step. So a run makes
all that it needs in one operation, outside its loop, and can be taken up again at any step.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Float, Int, PRNGKeyArray, UInt32

from probjax._core.arrays import default_float


def seed_of(key: PRNGKeyArray) -> UInt32[Array, " 2"]:
    """The seed of the words, from a key of any kind."""
    if jax.random.key_impl(key) == "threefry2x32":
        return jax.random.key_data(key)
    return jax.random.bits(key, (2,), jnp.uint32)


def words_at(
    seed: Array, steps: Int[Array, "*T"], number: int, *, first: Array | int = 0
) -> UInt32[Array, "W ..."]:
    """`number` words for each of the numbered `steps`, from their places `first` and on."""
    shape = (-(-number // 2), *jnp.shape(steps))
    places = lax.broadcasted_iota(jnp.uint32, shape, 0) + jnp.asarray(first).astype(jnp.uint32)
    steps = jnp.broadcast_to(jnp.asarray(steps).astype(jnp.uint32), shape)
    # `jax.random.split` counts (0, 0), (0, 1) and so on: keep clear of the keys that it makes.
    return jnp.concatenate(threefry2x32_p.bind(seed[0], seed[1], ~places, steps))[:number]


def draw_words(key: PRNGKeyArray, *shape: int) -> UInt32[Array, "..."]:
    return words_at(seed_of(key), jnp.int32(0), math.prod(shape)).reshape(shape)


def stream(seed: UInt32[Array, " 2"], *shape: int) -> UInt32[Array, "..."]:
    """Many words from two, by a keyed hash of each one's place (Wellons' lowbias32, twice).

    XLA computes these inside the kernel that uses them; Threefry takes five passes over memory.
    """
    words = lax.iota(jnp.uint32, math.prod(shape))
    for word in seed:
        words += word
        words = (words ^ words >> 16) * np.uint32(0x7FEB352D)
        words = (words ^ words >> 15) * np.uint32(0x846CA68B)
        words ^= words >> 16
    return words.reshape(shape)


def as_key(words: UInt32[Array, " 2"]) -> PRNGKeyArray:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def uniform(words: Array, dtype: jnp.dtype | None = None) -> Float[Array, "..."]:
    """Draws strictly between 0 and 1. They are the same in either precision."""
    return ((words >> 8) | 1).astype(jnp.int32).astype(dtype or default_float()) * 2.0**-24


def normal(words: Array, dtype: jnp.dtype | None = None) -> Float[Array, "..."]:
    return math.sqrt(2) * lax.erf_inv(2 * uniform(words, dtype) - 1)


def below(words: Array, stop: Array | int) -> Int[Array, "..."]:
    """Whole numbers from 0 to `stop` - 1."""
    # jax 0.11 cannot compile `mulhi` for several devices.
    by_halves = jax.__version_info__ < (0, 12) and not jax.sharding.get_abstract_mesh().empty
    high = _high_word if by_halves else lax.mulhi
    return high(words, jnp.asarray(stop).astype(jnp.uint32)).astype(jnp.int32)


def _high_word(a: Array, b: Array) -> Array:
    """The upper 32 bits of a product, from those of 16-bit halves."""
    (a1, a0), (b1, b0) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)
