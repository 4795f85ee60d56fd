"""Implicit derivatives of fixed points: their memory does not grow with the iterations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.kernel import full_precision

T = TypeVar("T")
Linear = Callable[[Array], Array]

_FIRST_ROUND = 16


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def fixed_point(
    step: Callable[[T, Any], T],
    solve: Callable[[Callable[[T], T], T, T, Any], T],
    solution: T,
    params: Any,
) -> T:
    """`solution`, found by any means, differentiated as the x with x = step(x, params).

    `solve(jacobian, b, solution, params)` returns the dx with dx = jacobian(dx) + b, and is
    linear in b. Neither function may close over traced values.
    """
    return solution


@fixed_point.defjvp
@full_precision
def _(step: Any, solve: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    solution, params = primals
    # The rule calls the function, not its value, so that higher derivatives are right too.
    solution = fixed_point(step, solve, solution, params)
    _, pushed = jax.jvp(lambda p: step(solution, p), (params,), (tangents[1],))

    def jacobian(tangent: Any) -> Any:
        return jax.jvp(lambda x: step(x, params), (solution,), (tangent,))[1]

    return solution, solve(jacobian, pushed, solution, params)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def known_value(function: Callable[[Any], T], value: T, params: Any) -> T:
    """`value`, which is at hand already, differentiated as `function(params)`."""
    return value


@known_value.defjvp
@full_precision
def _(function: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    value, params = primals
    return known_value(function, value, params), jax.jvp(function, (params,), (tangents[1],))[1]


class Series(NamedTuple):
    """A partial sum, its last term, whether that is small enough, and the number of terms."""

    total: Array
    last: Array
    converged: Array
    num_terms: Array


def largest(x: Array) -> Array:
    return jnp.abs(x).max()


def total_size(x: Array) -> Array:
    """The size that suits a measure, such as the visits to each state, which may spread thin."""
    return jnp.abs(x).sum()


def sum_series(
    steps: list[Linear], b: Array, max_terms: int | Array, rtol: Any, norm: Linear = largest
) -> Series:
    """b + A b + A A b + ..., until the terms fall to `rtol` of the first.

    Each of the `steps` applies A. They take turns, and a term is measured only after the last.
    """
    return _partial_sum(steps, b, max_terms, rtol * norm(b), norm)


def sum_tapered(
    apply: Linear, b: Array, max_terms: int, rtol: Any, norm: Linear = largest
) -> tuple[Array, Array]:
    """The total of `sum_series` and whether it converged, if terms may also go round in circles.

    Each round adds n terms in full and n with falling weights, and starts again from what they
    leave. That cancels any period up to about n, so n doubles whenever a round gains little.
    """
    small = rtol * norm(b)

    def add_round(state: Any) -> Any:
        total, rest, size, n, num_terms = state
        head, last, converged, _ = _partial_sum([apply], rest, n, small, norm)

        def add_term(k: Array, sums: Any) -> Any:
            tail, terms, term = sums
            term = apply(term)
            return tail + (n - 1 - k) / n * term, terms + term, term

        start = jnp.zeros_like(b), jnp.zeros_like(b), last
        tail, terms, _ = lax.fori_loop(0, jnp.where(converged, 0, n), add_term, start)
        longer = jnp.where(norm(terms) / n > size / 8, 2 * n, n)
        return total + (head + tail), terms / n, norm(terms) / n, longer, num_terms + 2 * n

    total, _, size, _, _ = lax.while_loop(
        lambda state: (state[2] > small) & (state[4] < max_terms),
        add_round,
        (jnp.zeros_like(b), b, norm(b), _FIRST_ROUND, 0),
    )
    return total, size <= small


def _partial_sum(
    steps: list[Linear], b: Array, max_terms: Any, small: Array, norm: Linear
) -> Series:
    def add_term(state: Any) -> Any:
        total, term, _, num_terms = state
        for step in steps:
            term = step(term)
            total += term
        return total, term, norm(term), num_terms + len(steps)

    total, term, size, num_terms = lax.while_loop(
        lambda state: (state[2] > small) & (state[3] < max_terms), add_term, (b, b, norm(b), 0)
    )
    return Series(total, term, size <= small, num_terms)


def transposed(function: Linear) -> Linear:
    """The transpose of a linear map from vectors to vectors of the same size."""
    return lambda x: jax.linear_transpose(function, x)(x)[0]


def solve_contraction(apply: Linear, b: Array, max_terms: int) -> Array:
    """The x with x = apply(x) + b, differentiable in every mode; NaN if it is not reached."""

    def solve(matvec: Linear, rhs: Array) -> Array:
        rtol = jnp.finfo(rhs.dtype).eps
        total, _, converged, _ = sum_series([lambda x: x - matvec(x)], rhs, max_terms, rtol)
        return jnp.where(converged, total, jnp.nan)

    return lax.custom_linear_solve(lambda x: x - apply(x), b, solve, solve)
