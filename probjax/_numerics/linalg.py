"""Small-matrix algebra that XLA can compile into the loop around it."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from probjax._core.hardware import tuned

# Above so many multiplications a library call beats inline code: on a stack of matrices, and on a
# single one, where the call also splits the loop around it.
_INLINE_PRODUCT, _LOOP_PRODUCT = 2000, 8000
_INLINE_TERMS = 16
# XLA adds up a product this narrow one term at a time, which is slow and gathers rounding.
_NARROW = 4
_FEW_COLUMNS = 8


def dot(a: Array, b: Array, precision: str = "highest") -> Array:
    """a @ b, by default in full precision. A CPU has no other, and asking for it stops XLA from
    vectorising products with a vector."""
    return lax.platform_dependent(
        a,
        b,
        cpu=functools.partial(jnp.matmul, precision="default"),
        default=functools.partial(jnp.matmul, precision=precision),
    )


def matmul(a: Float[Array, "... I J"], b: Float[Array, "... J K"]) -> Float[Array, "... I K"]:
    size, is_single = a.shape[-2] * a.shape[-1] * b.shape[-1], a.ndim == b.ndim == 2
    if size > (_LOOP_PRODUCT if is_single else _INLINE_PRODUCT) or a.shape[-1] > _INLINE_TERMS:
        return a @ b
    if is_single and size <= _INLINE_PRODUCT:
        return lax.optimization_barrier((a[:, :, None] * b).sum(1))
    return lax.optimization_barrier(_outer_sum(a, b))


def matvec(a: Float[Array, "... I J"], x: Float[Array, "... J"]) -> Float[Array, "... I"]:
    if a.ndim == 2 and x.ndim > 1:
        return x @ a.T
    if a.ndim == 2 and a.shape[1] >= 8:
        return dot(a, x)
    if a.shape[-1] > _INLINE_TERMS:
        return (a * x[..., None, :]).sum(-1)
    product = _outer_sum(a, x[..., None])[..., 0]
    # So few terms are cheaper to recompute at each use than to store.
    return product if a.shape[-2] * a.shape[-1] <= 4 else lax.optimization_barrier(product)


def inner(a: Float[Array, "... I N"], b: Float[Array, "... J N"]) -> Float[Array, "... I J"]:
    """a @ b.T over a long last axis."""
    if max(a.shape[-2], b.shape[-2]) <= _NARROW:
        return (a[..., :, None, :] * b[..., None, :, :]).sum(-1)
    return dot(a, b.mT)


def _outer_sum(a: Array, b: Array) -> Array:
    """a @ b term by term, which stays fast on stacks of small matrices."""
    terms = (a[..., k, None] * b[..., None, k, :] for k in range(b.shape[-2]))
    return functools.reduce(jnp.add, terms)


def sum_last(function: Callable[..., Any], *arrays: Array) -> Array:
    """function(*arrays).sum(-1), for an elementwise function, fast also on a short last axis."""
    return _reduce_last(jnp.add, function, arrays)


def min_last(function: Callable[..., Any], *arrays: Array) -> Array:
    return _reduce_last(jnp.minimum, function, arrays)


def _reduce_last(combine: Any, function: Callable[..., Array], arrays: Any) -> Array:
    *shape, width = arrays[0].shape

    def reduce(is_written_out: bool) -> Array:
        if not is_written_out:
            return combine.reduce(function(*arrays), axis=-1)
        # Written out over flat rows, and kept apart from its consumers, this is one vector loop.
        flat = [array.reshape(-1, width) for array in jnp.broadcast_arrays(*arrays)]
        terms = (function(*(array[:, i] for array in flat)) for i in range(width))
        return lax.optimization_barrier(functools.reduce(combine, terms)).reshape(shape)

    is_short = width <= _INLINE_TERMS
    return tuned(lambda tuning: is_short and arrays[0].size <= tuning.written_out_entries, reduce)


def fold(combine: Callable[[Any, Any], Any], terms: Any) -> Any:
    """Combine a list, or the entries along an array's first axis, in pairs.

    Written out, this vectorises along the other axes and calls no library.
    """
    if isinstance(terms, Array) and len(terms) > _INLINE_TERMS:
        size = len(terms) // _INLINE_TERMS
        groups = [terms[i * size : (i + 1) * size] for i in range(_INLINE_TERMS)]
        rest = jnp.concatenate([fold(combine, groups), terms[size * _INLINE_TERMS :]])
        return fold(combine, lax.optimization_barrier(rest))
    terms = [terms[i] for i in range(len(terms))]
    while len(terms) > 1:
        odd = terms[len(terms) // 2 * 2 :]
        terms = [*map(combine, terms[::2], terms[1::2], strict=False), *odd]
    return terms[0]


def larger(a: Array, b: Array) -> Array:
    """The maximum in one instruction, since it need not pass NaN on."""
    return jnp.where(a > b, a, b)


def repeated(matrix: Float[Array, "*T I J"], length: int) -> Float[Array, "T I J"]:
    """`matrix` with a time axis. Copying it as one flat row vectorises better."""
    if matrix.ndim == 3:
        return matrix
    rows = jnp.broadcast_to(lax.optimization_barrier(matrix.ravel()), (length, matrix.size))
    return lax.optimization_barrier(rows).reshape(length, *matrix.shape)


def transposed(x: Float[Array, "I J"]) -> Float[Array, "J I"]:
    """x.T, really stored so. Left to itself, XLA reads it with a stride at every use."""
    return lax.optimization_barrier(x.T.reshape(-1)).reshape(x.shape[::-1])


def columns(x: Float[Array, "N D"]) -> Float[Array, "D N"]:
    """`transposed`, for many points."""
    if x.shape[1] <= _FEW_COLUMNS:
        return lax.optimization_barrier(jnp.stack([x[:, i] for i in range(x.shape[1])]))
    return transposed(x)


def gram(root: Float[Array, "... J I"]) -> Float[Array, "... I I"]:
    """root.T @ root."""
    return matmul(root.mT, root)


def symmetrize(a: Float[Array, "... I I"]) -> Float[Array, "... I I"]:
    return a / 2 + a.mT / 2


def diagonal(a: Float[Array, "... I I"]) -> Float[Array, "... I"]:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def diagonal_matrices(diagonals: Float[Array, "... I"]) -> Float[Array, "... I I"]:
    return diagonals[..., None] * np.eye(diagonals.shape[-1], dtype=diagonals.dtype)


def sandwich(outer: Float[Array, "... I J"], inner: Float[Array, "... J J"]) -> Array:
    return matmul(matmul(outer, inner), outer.mT)


def unless_zero(function: Callable[[Array], Array], x: Array) -> Array:
    """function(x) where x is positive, and elsewhere 0, with a derivative of 0."""
    return jnp.where(x > 0, function(jnp.where(x > 0, x, 1)), 0)


def inverse_root(x: Array) -> Array:
    """1 / sqrt(x). The derivative of `lax.rsqrt` leaves the range of floats long before x does."""
    unit = lax.rsqrt(lax.stop_gradient(x))
    return unit * lax.rsqrt(x * unit * unit)


def smallest_variance(dtype: jnp.dtype) -> float:
    """Below this, a sum of squares has lost terms to underflow."""
    info = jnp.finfo(dtype)
    return float(info.tiny / info.eps**0.5)


def correlation(cov: Float[Array, "... I I"]) -> tuple[Float[Array, "... I I"], Array]:
    """`cov` scaled to a unit diagonal where that is positive, and the standard deviations."""
    positive = diagonal(cov) > 0
    divisor = jnp.sqrt(jnp.where(positive, diagonal(cov), 1))
    return cov / divisor[..., :, None] / divisor[..., None, :], jnp.where(positive, divisor, 0)
