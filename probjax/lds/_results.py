"""What is asked of a backward pass, and how its blocks add to the answer."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from probjax._numerics.compensated import accumulate
from probjax._numerics.linalg import dot
from probjax.lds._recursion import blocks_of
from probjax.lds._series import Series


class Request(NamedTuple):
    """The fields of `Vectors` and `Spreads` to keep for each step, and those of `Spreads` to sum
    over the steps, once for each column of a table of weights."""

    each: frozenset[str]
    summed: frozenset[str] = frozenset()


class Hindsight(NamedTuple):
    """What was requested, the adjoint of the first state, and the most by which the adjoint form
    may have magnified rounding."""

    each: dict[str, Array]
    summed: dict[str, Array]
    slope: Array
    curvature: Array
    growth: Array


def requested(
    request: Request, fields: dict[str, Array], weights: Any
) -> tuple[dict[str, Array], dict[str, Array]]:
    """`each` and `summed`, from the fields of a whole series."""

    def total(matrices: Array) -> Array:
        # A product over a long series would add up its terms in order, and lose digits.
        return (weights[:, :, None, None] * matrices[:, None]).sum(0)

    summed = {k: total(fields[k]) for k in sorted(request.summed)}
    return {k: fields[k] for k in request.each}, summed


def weighted_sums(
    fields: dict[str, Array], request: Request, weights: Any, count: Array
) -> dict[str, Array]:
    def weighted_sum(matrices: Array) -> Array:
        own = jnp.where(jnp.arange(len(weights))[:, None] < count, weights, 0)
        if matrices.ndim == 2:
            return own.sum(0)[:, None, None] * matrices
        return dot(own.T, matrices.reshape(len(own), -1)).reshape(-1, *matrices.shape[1:])

    return {name: weighted_sum(fields[name]) for name in sorted(request.summed)}


def store(series: Series, results: Any, parts: Any, index: Array) -> Any:
    (each, sums), (rows, terms) = results, parts
    written = blocks_of(series).write({name: each[name] for name in rows}, rows, index)
    return each | written, sums | {name: accumulate(sums[name], terms[name]) for name in terms}
