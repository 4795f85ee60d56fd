"""The series b + A b + A A b + ..., which solves x = b + A x without the matrix A."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import select, update_if
from probjax._core.reductions import largest

Linear = Callable[[Array], Array]

_FIRST_TAPER = 16
# A series that needs more terms than this is worth trying to cut short.
SLOW = 2048
_MOMENTUM_DECAY = 4


class Sum(NamedTuple):
    total: Array
    converged: Array
    num_terms: Array


def total_size(x: Array) -> Array:
    """The size that suits a measure, such as the visits to each state, which may spread thin."""
    return jnp.abs(x).sum()


def transposed(function: Linear) -> Linear:
    """The transpose of a linear map from vectors to vectors of the same size."""
    return lambda x: jax.linear_transpose(function, x)(x)[0]


def sum_series(
    steps: list[Linear], b: Array, max_terms: int | Array, rtol: Any, norm: Linear = largest
) -> Sum:
    """Add terms until they fall to `rtol` of the first.

    Each of the `steps` applies A. They take turns, and a term is measured only after the last.
    """
    return _partial_sum(steps, b, max_terms, rtol * norm(b), norm)[0]


def sum_in_rounds(
    steps: list[Linear],
    b: Array,
    max_terms: int | Array,
    rtol: Any,
    norm: Linear = largest,
    *,
    tapered: bool = False,
) -> Sum:
    """Like `sum_series`, for terms that may fall very slowly, or go round in circles.

    Each round adds n terms and starts again from what they leave, with n doubled if it gained
    little. If `tapered`, it adds n more with falling weights, which cancels any period up to about
    n. A long round that gained little ends with as many steps with momentum.
    """
    small, apply = rtol * norm(b), steps[-1]
    may_be_slow = not isinstance(max_terms, int) or max_terms > SLOW

    def add_round(state: Any) -> Any:
        total, old, size, n, num_terms = state
        n = jnp.minimum(n, max_terms - num_terms)
        head, last = _partial_sum(steps, old, n, small, norm)
        total, num_terms = total + head.total, num_terms + head.num_terms
        if tapered:
            n = jnp.where(head.converged, 0, n)
            tail, rest = _taper(apply, last, n)
            total, num_terms = total + tail, num_terms + n
        else:
            rest = last  # It stays in the next round's sum.
            total -= jnp.where(head.converged | (num_terms >= max_terms), 0, last)
        if may_be_slow:
            due = ~head.converged & (norm(rest) > size / 4) & (n >= SLOW) & (num_terms < max_terms)
            total, rest = update_if(due, lambda: _leap(apply, total, rest, n, norm), (total, rest))
            num_terms += jnp.where(due, n, 0)
        longer = jnp.where(norm(rest) > size / 8, 2 * n, n)
        return total, rest, norm(rest), longer, num_terms

    total, _, size, _, num_terms = lax.while_loop(
        lambda state: (state[2] > small) & (state[4] < max_terms),
        add_round,
        (jnp.zeros_like(b), b, norm(b), jnp.int32(_FIRST_TAPER if tapered else SLOW), jnp.int32(0)),
    )
    return Sum(total, size <= small, num_terms)


def _partial_sum(
    steps: list[Linear], b: Array, max_terms: Any, small: Array, norm: Linear
) -> tuple[Sum, Array]:
    """The sum until a term is `small`, and its last term."""

    def add_terms(state: Any) -> Any:
        total, term, _, num_terms = state
        for step in steps:
            term = step(term)
            total += term
        return total, term, norm(term), num_terms + len(steps)

    total, term, size, num_terms = lax.while_loop(
        lambda state: (state[2] > small) & (state[3] < max_terms),
        add_terms,
        (b, b, norm(b), jnp.int32(0)),
    )
    return Sum(total, size <= small, num_terms), term


def _taper(apply: Linear, last: Array, n: Array) -> tuple[Array, Array]:
    """The n terms after `last` with weights that fall to 0, and the residual that this leaves."""

    def add_term(k: Array, sums: Any) -> Any:
        tail, rest, term = sums
        term = apply(term)
        return tail + (n - 1 - k) / n * term, rest + term / n, term

    return lax.fori_loop(0, n, add_term, (jnp.zeros_like(last), jnp.zeros_like(last), last))[:2]


def _leap(apply: Linear, total: Array, rest: Array, n: Array, norm: Linear) -> tuple[Array, Array]:
    """The total and the residual after n steps with momentum (Polyak, 1964), if they help.

    Where A is like a symmetric matrix they do the work of about n^2 / 8 terms. Elsewhere they
    may diverge.
    """
    momentum = jnp.square(1 - _MOMENTUM_DECAY / n).astype(rest.dtype)

    def advance(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        moved, left, step = state
        # A little short of the full step, which would leave a period of 2 undamped.
        step = 0.9 * (1 + momentum) * left + momentum * step
        return moved + step, left - (step - apply(step)), step

    zeros = jnp.zeros_like(rest)
    moved, left, _ = lax.fori_loop(0, n, advance, (zeros, rest, zeros))
    # A step far too long for the residual has only rounding left to show for it.
    sound = norm(moved) * jnp.finfo(rest.dtype).eps < norm(rest)
    return select(sound & (norm(left) < norm(rest)), (total + moved, left), (total, rest))
