"""Square roots of covariances.

A root is a matrix with `root.T @ root == cov`: each row is an independent source of noise, and
each column is one variable.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._numerics.linalg import (
    correlation,
    diagonal,
    dot,
    inverse_root,
    smallest_variance,
    unless_zero,
)

# Above this many columns, unrolled elimination makes a loop too large to be one kernel.
_UNROLLED_COLUMNS = 12
_PANEL = 16
_LARGE_PIVOT = 0.3


def psd_root(cov: Float[Array, "... I I"]) -> Float[Array, "... I I"]:
    """A root of a covariance. A singular one is differentiated at fixed rank.

    Cholesky's method with pivoting, on the correlations, so that units do not decide the rank.
    """
    size = cov.shape[-1]
    scaled, deviations = correlation(cov)
    noise = size * jnp.finfo(cov.dtype).eps

    def peel(rest: Array, _: None) -> tuple[Array, Array]:
        variances = diagonal(rest)
        # Taking the first large pivot, not the largest, keeps rounding from deciding the order.
        large = variances >= _LARGE_PIVOT * variances.max(-1, keepdims=True)
        chosen = jnp.arange(size) == large.argmax(-1, keepdims=True)
        pivot = jnp.where(chosen, variances, 0).sum(-1, keepdims=True)
        row = jnp.where(chosen[..., None, :], rest, 0).sum(-1)
        row *= jnp.where(pivot > noise, lax.rsqrt(jnp.maximum(pivot, noise)), 0)
        rest -= row[..., :, None] * row[..., None, :]
        return jnp.where(chosen[..., :, None] | chosen[..., None, :], 0, rest), row

    _, rows = lax.scan(peel, scaled, length=size)
    return jnp.moveaxis(rows, 0, -2) * deviations[..., None, :]


def root_and_whitener(
    cov: Float[Array, "... I I"], floors: Float[Array, "... I"] | float = 0, thin: float = np.nan
) -> tuple[Float[Array, "... I I"], Float[Array, "... I I"]]:
    """The upper-triangular root and its inverse transpose, by Cholesky's method with no library
    call. A row whose pivot is not above its floor is multiplied by `thin`."""
    size = cov.shape[-1]

    def eliminate(rest: Array, chosen: Array) -> tuple[Array, Array]:
        row = jnp.where(chosen[:, None], rest, 0).sum(-2)
        pivot = jnp.where(chosen, row[..., :size], 0).sum(-1, keepdims=True)
        is_wide = pivot > jnp.where(chosen, floors, 0).sum(-1, keepdims=True)
        row *= jnp.where(is_wide, inverse_root(jnp.where(is_wide, pivot, 1)), thin)
        return rest - row[..., :size, None] * row[..., None, :], row

    identity = jnp.eye(size, dtype=bool)
    joined = jnp.concatenate([cov, jnp.broadcast_to(identity, cov.shape)], -1)
    rows = jnp.moveaxis(lax.scan(eliminate, joined, identity)[1], 0, -2)
    return jnp.triu(rows[..., :size]), rows[..., size:]


def triangular_root(root: Float[Array, "J I"], *, hot: bool = False) -> Float[Array, "I I"]:
    """The upper-triangular root of the same covariance, found without forming it."""
    return split_root(root, root.shape[1], hot=hot)[0]


def split_root(
    root: Float[Array, "J I"], size: int, *, hot: bool = False
) -> tuple[Float[Array, "P I"], Float[Array, "J I-P"]]:
    """The first `size` rows of the triangular root, and a root of the other variables given the
    first `size`."""
    floors = jnp.full(size, smallest_variance(root.dtype), root.dtype)
    _, rest, products, variances = orthogonalize(root, floors, hot=hot)
    return jnp.triu(products) * unless_zero(lax.rsqrt, variances)[:, None], rest


def pivot_order(root: Float[Array, "J I"]) -> Int[Array, " I"]:
    """The columns, each the first long one once those before it are taken out.

    In this order, a small change in the covariance's root is a small one in its triangular root.
    """

    def peel(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        rest, is_used = state
        variances = jnp.where(is_used, -1, (rest**2).sum(0))
        index = (variances >= _LARGE_PIVOT * variances.max()).argmax()
        chosen = jnp.arange(len(is_used)) == index
        pivot = jnp.where(chosen, rest, 0).sum(1, keepdims=True)
        shares = (rest * pivot).sum(0) * unless_zero(jnp.reciprocal, (pivot**2).sum())
        return (rest - pivot * shares, is_used | chosen), index

    return lax.scan(peel, (root, jnp.zeros(root.shape[1], bool)), length=root.shape[1])[1]


def split_in_order(
    root: Float[Array, "J I"], order: Int[Array, " P"]
) -> tuple[Float[Array, "P I"], Float[Array, "J I-P"]]:
    """`split_root`, with the first P columns taken out in the given order."""
    columns = jnp.concatenate([order, jnp.arange(len(order), root.shape[1])])
    rows, rest = split_root(root[:, columns], len(order))
    places = (columns == jnp.arange(len(columns))[:, None]).argmax(1)
    return rows[:, places], rest


def orthogonalize(
    root: Float[Array, "J I"], floors: Float[Array, " P"], height: int | None = None, *, hot: bool
) -> tuple[Float[Array, "J P"], Float[Array, "J I-P"], Float[Array, "P I"], Float[Array, " P"]]:
    """Modified Gram-Schmidt: take each of the first P columns out of all those after it.

    A column whose squared length is not above its floor is passed over. Given a `height`, only
    that many rows enter the inner products and the others record the column operations. Entries
    that cancel are then also set to exactly zero. `hot` spends compile time on speed.

    Returns the P pivot columns, the other columns, the inner products of each pivot with all
    columns (valid from the diagonal on), and its squared length, 0 if it was passed over.
    """
    if hot and root.shape[1] <= _UNROLLED_COLUMNS:
        pivots, rest, products, variances = _unrolled(root, floors, height)
    else:
        pivots, rest, products = _in_panels(root, floors, height, hot)
        variances = diagonal(products)
    return pivots, rest, products, jnp.where(variances <= floors, 0, variances)


def _unrolled(rest: Array, floors: Array, height: int | None) -> tuple[Array, ...]:
    pivots, products, variances = [], [], []
    for index, floor in enumerate(floors):
        pivot = rest[:, :1]
        inner = (rest * _counted(pivot[:, 0], height)[:, None]).sum(0)
        rest = _subtract(rest[:, 1:], pivot * _shares(inner, 0, floor)[1:], height)
        # Without a barrier XLA repeats each elimination inside all the later ones.
        rest = lax.optimization_barrier(rest)
        pivots.append(pivot)
        products.append(jnp.pad(inner, (index, 0)))
        variances.append(inner[0])
    return jnp.hstack(pivots), rest, jnp.stack(products), jnp.stack(variances)


def _in_panels(root: Array, floors: Array, height: int | None, hot: bool) -> tuple[Array, ...]:
    def step(columns: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        index, floor = inputs
        inner = dot(columns, _counted(columns[index], height))
        shares = jnp.where(jnp.arange(len(columns)) > index, _shares(inner, index, floor), 0)
        return _subtract(columns, shares[:, None] * columns[index], height), inner

    # Long columns vectorise best when each is contiguous, and a whole number of vectors.
    columns, pivots, products = jnp.pad(root.T, ((0, 0), (0, -len(root) % 8))), [], []
    size = _PANEL if hot else len(floors)
    for start in range(0, len(floors), size):
        panel = floors[start : start + size]
        indices = jnp.arange(len(panel), dtype=jnp.uint32)
        # Two steps at a time need no copy of the columns.
        columns, inner = lax.scan(step, columns, (indices, panel), unroll=2 if hot else 1)
        pivots.append(columns[: len(panel)])
        columns = columns[len(panel) :]
        products.append(jnp.pad(inner, ((0, 0), (start, 0))))
    return jnp.concatenate(pivots).T[: len(root)], columns.T[: len(root)], jnp.concatenate(products)


def _counted(pivot: Array, height: int | None) -> Array:
    return pivot if height is None else jnp.where(np.arange(len(pivot)) < height, pivot, 0)


def _shares(inner: Array, index: Array | int, floor: Array) -> Array:
    return inner * (1 / jnp.where(inner[index] > floor, inner[index], jnp.inf))


def _subtract(columns: Array, parts: Array, height: int | None) -> Array:
    rest = columns - parts
    if height is None:
        return rest
    is_rounding = jnp.abs(rest) <= 4 * jnp.finfo(rest.dtype).eps * jnp.abs(columns)
    # An entry that is 0 keeps its derivative.
    return jnp.where(is_rounding, rest - lax.stop_gradient(rest), rest)
