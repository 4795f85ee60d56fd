"""Small-matrix algebra that XLA can compile into the loop around it."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

# Above this many multiplications a library call beats inline code, though it splits the loop.
_INLINE_PRODUCT = 12**3 * 2
# Above this many rows, unrolled elimination makes a loop too large to be one kernel.
_UNROLLED_ROWS = 14
_PANEL = 8


def matmul(a: Float[Array, "... I J"], b: Float[Array, "... J K"]) -> Float[Array, "... I K"]:
    if a.shape[-2] * a.shape[-1] * b.shape[-1] > _INLINE_PRODUCT:
        return a @ b
    return (a[..., :, :, None] * b[..., None, :, :]).sum(-2)


def matvec(a: Float[Array, "... I J"], x: Float[Array, "... J"]) -> Float[Array, "... I"]:
    if a.ndim == 2 and (x.ndim > 1 or a.shape[1] >= 8):
        return x @ a.T
    return (a * x[..., None, :]).sum(-1)


def gram(rows: Float[Array, "... I J"]) -> Float[Array, "... I I"]:
    """rows @ rows.T: the covariance of which `rows` is a square root."""
    return matmul(rows, rows.mT)


def symmetrize(a: Float[Array, "... I I"]) -> Float[Array, "... I I"]:
    return a / 2 + a.mT / 2


def diagonal(a: Float[Array, "... I I"]) -> Float[Array, "... I"]:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def smallest_variance(dtype: jnp.dtype) -> float:
    """Below this, a sum of squares has lost terms to underflow."""
    info = jnp.finfo(dtype)
    return float(info.tiny / info.eps**0.5)


def correlation(cov: Float[Array, "... I I"]) -> tuple[Float[Array, "... I I"], Array]:
    """`cov` scaled to a unit diagonal where that is positive, and the standard deviations."""
    deviations = jnp.sqrt(jnp.maximum(diagonal(cov), 0))
    divisor = jnp.where(deviations > 0, deviations, 1)
    return cov / divisor[..., :, None] / divisor[..., None, :], deviations


def psd_root(cov: Float[Array, "... I I"]) -> Float[Array, "... I I"]:
    """A square root of a covariance that may be singular. Not differentiable there.

    Cholesky's method with pivoting, on the correlations, so that units do not decide the rank.
    """
    size = cov.shape[-1]
    scaled, deviations = correlation(cov)
    noise = size * jnp.finfo(cov.dtype).eps

    def peel(rest: Array, _: None) -> tuple[Array, Array]:
        variances = diagonal(rest)
        pivot = variances.max(-1, keepdims=True)
        chosen = jnp.arange(size) == variances.argmax(-1, keepdims=True)
        column = jnp.where(chosen[..., None, :], rest, 0).sum(-1)
        column *= jnp.where(pivot > noise, 1 / jnp.sqrt(pivot), 0)
        rest -= column[..., :, None] * column[..., None, :]
        return jnp.where(chosen[..., :, None] | chosen[..., None, :], 0, rest), column

    _, columns = lax.scan(peel, scaled, length=size)
    return jnp.moveaxis(columns, 0, -1) * deviations[..., :, None]


def triangular_root(rows: Float[Array, "I J"]) -> Float[Array, "I I"]:
    """The lower-triangular square root of `gram(rows)`, found without forming that product."""
    floors = jnp.full(len(rows), smallest_variance(rows.dtype), rows.dtype)
    _, products, variances = orthogonalize(rows, floors)
    return jnp.tril(products) * jnp.where(variances > 0, 1 / jnp.sqrt(variances), 0)


def orthogonalize(
    rows: Float[Array, "I J"], floors: Float[Array, " P"], width: int | None = None
) -> tuple[Float[Array, "I J"], Float[Array, "I P"], Float[Array, " P"]]:
    """Modified Gram-Schmidt: take each of the first P rows out of all the rows below it.

    A row whose squared length is not above its floor is passed over. Given a `width`, only that
    many columns enter the inner products and the others record the row operations. Entries
    that cancel are then also set to exactly zero.

    Returns the new rows, their inner products with each pivot row (valid from the diagonal
    down), and the squared length of each pivot row, 0 if it was passed over.
    """
    unrolled = len(rows) <= _UNROLLED_ROWS
    panel = 1 if unrolled else _PANEL
    done, products = [], []
    for start in range(0, len(floors), panel):
        panel_floors = floors[start : start + panel]
        if unrolled:
            pivot = rows[:1]
            rows, column = _project_out(rows, rows[0], 0, panel_floors[0], width, None)
            columns = column[None]
        else:
            rows, columns = _eliminate_panel(rows, panel_floors, width)
            pivot, rows = rows[: len(panel_floors)], rows[len(panel_floors) :]
        done.append(pivot)
        products.append(jnp.pad(columns, ((0, 0), (start, 0))))
    products = jnp.concatenate(products).T
    variances = diagonal(products)
    return jnp.concatenate([*done, rows]), products, jnp.where(variances > floors, variances, 0)


def _eliminate_panel(rows: Array, floors: Array, width: int | None) -> tuple[Array, Array]:
    def eliminate(rows: Array, x: tuple[Array, Array]) -> tuple[Array, Array]:
        index, floor = x
        return _project_out(rows, rows[index], index, floor, width, jnp.arange(len(rows)) > index)

    return lax.scan(eliminate, rows, (jnp.arange(len(floors), dtype=jnp.uint32), floors), unroll=2)


def _project_out(
    rows: Array,
    pivot: Array,
    index: Array | int,
    floor: Array,
    width: int | None,
    below: Bool[Array, " I"] | None,
) -> tuple[Array, Array]:
    counted = pivot if width is None else jnp.where(jnp.arange(len(pivot)) < width, pivot, 0)
    products = matvec(rows, counted)
    shares = products * jnp.where(products[index] > floor, 1 / products[index], 0)
    rows, shares = (rows[1:], shares[1:]) if below is None else (rows, jnp.where(below, shares, 0))
    rest = rows - shares[:, None] * pivot
    if width is not None:
        rest = jnp.where(jnp.abs(rest) <= 4 * jnp.finfo(rows.dtype).eps * jnp.abs(rows), 0, rest)
    return rest, products
