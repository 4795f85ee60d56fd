"""Making the result of bad traced input impossible to mistake for an answer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import any_in_batch

# Up to this many entries, a product costs less than the loop that avoids it.
_FEW = 256


def spoil_unless[R](valid: Array, result: R) -> R:
    """`result`, or if not `valid` the same with NaN for floats, -1 for integers and False."""
    leaves, structure = jax.tree.flatten(result)
    floats = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
    # A product, unlike a selection, spoils the derivative too.
    factor = jnp.where(valid, 1, jnp.nan)
    if sum(leaf.size for leaf in floats) <= _FEW:
        scaled = (leaf * factor.astype(leaf.dtype) for leaf in floats)
    else:
        scaled = iter(_scale(floats, factor.astype(floats[0].dtype)))

    def spoil(leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return next(scaled)
        if jnp.issubdtype(leaf.dtype, jnp.signedinteger):
            return jnp.where(valid, leaf, -1)
        return leaf & valid if leaf.dtype == bool else leaf

    return structure.unflatten(map(spoil, leaves))


@jax.custom_jvp
def _scale(arrays: list[Array], factor: Array) -> list[Array]:
    """Each array times `factor`, in a loop that runs at most once: 1 then costs no copy."""
    return lax.while_loop(
        lambda state: state[1],
        lambda state: ([array * factor for array in state[0]], jnp.array(False)),
        (arrays, any_in_batch(factor != 1)),
    )[0]


@_scale.defjvp
def _(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    return _scale(*primals), [tangent * primals[1] for tangent in tangents[0]]
