"""Implicit derivatives of fixed points: their memory does not grow with the iterations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.kernel import full_precision
from probjax._numerics.series import Linear, sum_series


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def fixed_point[T](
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
def known_value[T](function: Callable[[Any], T], value: T, params: Any) -> T:
    """`value`, which is at hand already, differentiated as `function(params)`."""
    return value


@known_value.defjvp
@full_precision
def _(function: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    value, params = primals
    return known_value(function, value, params), jax.jvp(function, (params,), (tangents[1],))[1]


def solve_contraction(apply: Linear, b: Array, max_terms: int | Array) -> Array:
    """The x with x = apply(x) + b, differentiable in every mode; NaN if it is not reached."""

    def solve(matvec: Linear, rhs: Array) -> Array:
        rtol = jnp.finfo(rhs.dtype).eps
        total, converged, _ = sum_series([lambda x: x - matvec(x)], rhs, max_terms, rtol)
        return jnp.where(converged, total, jnp.nan)

    return lax.custom_linear_solve(lambda x: x - apply(x), b, solve, solve)
