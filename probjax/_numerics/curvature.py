"""What the second derivatives of a log-likelihood say about a point.

Each parameter is first scaled by its own curvature, so nothing here depends on units.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._numerics.ascent import Objective, Point
from probjax._numerics.linalg import diagonal, symmetrize

# A curvature counts only above this many roundings of the largest, and this many times its drift.
_ROUNDINGS = 16
_DRIFTS = 4
# A parameter is undetermined if flat directions would add even this share to its variance.
_FLAT_SHARE = 0.01
_SET_APART = 1 / 32
_SCALING_PASSES, _SCALING_SAMPLES = 6, 4
_MAX_CG_STEPS = 1000


class Survey(NamedTuple):
    """The shape of the log-likelihood around `point`.

    Attributes:
        scales: how far each parameter alone can move for half a nat.
        straight: the parameters in which there is no curvature at all.
        basis: columns in which the curvature is about 1; only the diagonal without the Hessian.
        distance: the length of Newton's step in standard errors, known as the Newton decrement.
        concave: whether no direction curves upwards.
        probes: steps of one standard error, along which to check that the function does fall.
        flat: the columns of `basis` that have no curvature.
        undetermined: the parameters that those move.
    """

    point: Point
    scales: Float[Array, " n"]
    straight: Bool[Array, " n"]
    basis: Float[Array, "n n"] | Float[Array, " n"]
    distance: Float[Array, ""]
    concave: Bool[Array, ""]
    probes: Float[Array, "k n"]
    flat: Bool[Array, " n"]
    undetermined: Bool[Array, " n"]


def information(objective: Objective, x: Array, steps: Float[Array, "k n"]) -> tuple[Point, Array]:
    """The point, and minus the Hessian times each of `steps`."""
    (values, gradients), (_, products) = lax.map(
        lambda step: jax.jvp(objective, (x,), (step,)), steps
    )
    return Point(x, values[0], gradients[0]), -products


def survey_densely(objective: Objective, x: Array, scales: Array, tol: Array) -> Survey:
    """From the Hessian. `scales` is a guess, which only keeps the numbers in range."""
    eps = jnp.finfo(x.dtype).eps

    def measure(shift: Array, _: None) -> tuple[Array, tuple[Point, Array]]:
        point, products = information(objective, x + shift, jnp.diag(scales))
        matrix = symmetrize(products * scales)
        errors = scales * _inverse_root(diagonal(matrix))
        # Near the top, a parameter on a plateau must not be moved so far that it upsets the rest.
        limit = jnp.where(jnp.abs(point.gradient * errors).max() < 1, jnp.abs(x) / 16, jnp.inf)
        length = jnp.clip(tol * errors, 4 * eps * jnp.abs(x), limit)
        return jnp.where(diagonal(matrix) == 0, 0, length * _pattern(x, 1)[0]), (point, matrix)

    # Beside a curved ridge the Hessian is regular, but only by the distance from the crest. So it
    # is measured again a tolerance away, which also shows how much of it is rounding.
    points, matrices = lax.scan(measure, jnp.zeros_like(x), length=2)[1]
    point = jax.tree.map(lambda leaf: leaf[0], points)
    factors = _inverse_root(diagonal(matrices[0]))
    drifts = jnp.abs(jnp.log(diagonal(matrices[1]) / diagonal(matrices[0])))
    # Equal curvatures would let the eigenvectors mix an unsteady parameter with the steady ones.
    factors *= jnp.where(2 * _DRIFTS * drifts > 1, _SET_APART, 1)
    matrix, nearby = matrices * factors[:, None] * factors
    scales = scales * factors
    curvatures, axes = jnp.linalg.eigh(matrix)
    rounding = _ROUNDINGS * eps * jnp.maximum(jnp.abs(curvatures).max(), 1)
    noise = rounding + _DRIFTS * jnp.abs((axes * ((nearby - matrix) @ axes)).sum(0))
    flat, sizes = jnp.abs(curvatures) <= noise, jnp.maximum(jnp.abs(curvatures), rounding)

    # The part of the gradient that comes of rounding the parameters cannot be removed.
    gradient = point.gradient * scales
    excess = jnp.maximum(jnp.abs(gradient) - jnp.abs(matrix) @ (eps * jnp.abs(x) / scales), 0)
    slopes = (jnp.sign(gradient) * excess) @ axes
    distance = jnp.sqrt((slopes**2 / jnp.where(flat, 1, sizes)).sum())

    # On a plateau, such as the log of a negligible variance, a standard error is a huge step. Far
    # from the top, no parameter is sent much further than its curvature holds.
    reach = jnp.where((distance > 1) & (drifts > tol) & jnp.isfinite(drifts), tol / drifts, 1)
    basis = (reach * scales)[:, None] * axes * lax.rsqrt(sizes)
    return Survey(
        point,
        scales,
        diagonal(matrix) == 0,
        basis,
        distance,
        (curvatures >= -noise).all() & (diagonal(matrix) >= 0).all(),
        basis.T,
        flat,
        axes**2 @ (flat / noise) > _FLAT_SHARE * axes**2 @ (~flat / sizes),
    )


def survey_by_products(objective: Objective, x: Array, scales: Array, tol: Array) -> Survey:
    """From products with the Hessian, in memory that is linear in the number of parameters."""

    def balance(scales: Array, signs: Array) -> tuple[Array, tuple[Point, Array]]:
        point, products = information(objective, x, signs * scales)
        sizes = jnp.abs(products * scales).mean(0)
        return scales * _inverse_root(sizes), (point, sizes)

    signs = _pattern(x, _SCALING_PASSES * _SCALING_SAMPLES).reshape(_SCALING_PASSES, -1, len(x))
    scales, passes = lax.scan(balance, scales, signs)
    point, sizes = jax.tree.map(lambda leaf: leaf[-1], passes)
    gradient = point.gradient * scales
    excess = jnp.maximum(jnp.abs(gradient) - jnp.finfo(x.dtype).eps * jnp.abs(x) / scales, 0)
    # The gradient may have no part along an upward curve, but an arbitrary vector has.
    sides = jnp.stack([jnp.sign(gradient) * excess, signs[0, 0]])
    apply = scaled_information(objective, x, scales)
    steps, upward, last = lax.map(lambda side: conjugate_gradients(apply, side, tol), sides)
    distance = jnp.sqrt(jnp.abs(sides[0] @ steps[0]) + jnp.square(sides[0] - apply(steps[0])).sum())
    probes = jnp.stack([steps[0], last[1]])
    probes *= _inverse_root((probes**2).sum(1, keepdims=True)) * scales
    none = jnp.zeros(len(x), bool)
    return Survey(point, scales, sizes == 0, scales, distance, ~upward.any(), probes, none, none)


def scaled_information(objective: Objective, x: Array, scales: Array) -> Callable[[Array], Array]:
    """Multiplication by minus the Hessian, in units of `scales`."""
    return lambda step: information(objective, x, (step * scales)[None])[1][0] * scales


def conjugate_gradients(
    apply: Callable[[Array], Array], b: Array, rtol: Array | float
) -> tuple[Array, Array, Array]:
    """The x with apply(x) = b, for a matrix of size about 1, unless a direction has no curvature.

    Also whether the last direction had a negative one, and that direction.
    """
    rounding, size = _ROUNDINGS * jnp.finfo(b.dtype).eps, jnp.abs(b).max()
    b = b / jnp.where(size > 0, size, 1)

    def iterate(state: tuple) -> tuple:
        x, residual, direction, _, count = state
        product, square = apply(direction), residual @ residual
        curvature = direction @ product / (direction @ direction)
        is_curved = curvature > rounding
        length = jnp.where(is_curved, square / (direction @ product), 0)
        residual -= length * product
        following = residual + residual @ residual / square * direction
        following = jnp.where(is_curved, following, direction)
        return x + length * direction, residual, following, curvature, count + 1

    def unfinished(state: tuple) -> Array:
        _, residual, _, curvature, count = state
        is_large = residual @ residual > rtol**2 * (b @ b)
        return is_large & (curvature > rounding) & (count < _MAX_CG_STEPS)

    start = jnp.zeros_like(b), b, b, jnp.ones_like(size), 0
    x, _, direction, curvature, count = lax.while_loop(unfinished, iterate, start)
    return jnp.where(count < _MAX_CG_STEPS, x * size, jnp.nan), ~(curvature >= -rounding), direction


def _inverse_root(curvatures: Array) -> Array:
    """1 / sqrt |curvature|, or 1 where that says nothing."""
    known = jnp.isfinite(curvatures) & (curvatures != 0)
    return lax.rsqrt(jnp.where(known, jnp.abs(curvatures), 1))


def _pattern(x: Array, count: int) -> Float[Array, "count n"]:
    """Fixed vectors with entries of size about 1, which no structure is likely to cancel."""
    draws = np.random.default_rng(0).uniform(-1, 1, (count, len(x)))
    return jnp.asarray(draws + np.sign(draws) / 2, x.dtype)
