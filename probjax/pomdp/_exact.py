"""Exact value iteration by incremental pruning (Cassandra, Littman and Zhang, 1997)."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.batching import member_by_member, select
from probjax._core.kernel import full_precision, raise_unless, warn_unless
from probjax._numerics.linalg import dot
from probjax.pomdp._controller import ROUNDINGS, backup
from probjax.pomdp._model import FiniteSolution
from probjax.pomdp._problem import Problem
from probjax.pomdp._witness import Verdict, find_witness

# What pruning may cost before the result is not called exact, in eps of the terms of a value.
_MAX_LOSS = 1000
# While few vectors are kept, the linear programs use only so many columns.
_NARROW = 256


class _Vectors(NamedTuple):
    """The first `used` columns of `values`.

    Attributes:
        plans: for each, its action and then its edge for each observation.
        loss: at any belief, the vectors that were dropped would add at most `loss @ belief`.
        fits: whether there has been room for all that are needed.
    """

    values: Float[Array, "S N"]
    plans: Int[Array, "N 1+O"]
    used: Array
    loss: Float[Array, " S"]
    fits: Array

    def best_at(self, belief: Array) -> Array:
        in_use = jnp.arange(len(self.plans)) < self.used
        return jnp.where(in_use, dot(belief, self.values), -jnp.inf).argmax().astype(jnp.int32)


def solve_exactly(problem: Problem, horizon: int, tol: Array, max_alphas: int) -> FiniteSolution:
    size = _most_needed(problem, horizon, max_alphas)
    plan = member_by_member(full_precision(functools.partial(_plan, horizon=horizon, size=size)))
    plans, counts, losses, fits = plan(*lax.stop_gradient((problem, tol)))
    raise_unless(
        fits[-1],
        f"a horizon of {{}} needs more than max_alphas = {max_alphas} vectors: shorten it, "
        "allow a loss with tol, raise max_alphas, or use solve",
        1 + fits.sum(),
    )
    alphas = _values(problem, plans)
    sizes = _values(lax.stop_gradient(problem._replace(rewards=jnp.abs(problem.rewards))), plans)
    values, eps = dot(alphas[-1], problem.initial), jnp.finfo(alphas.dtype).eps
    best = values.argmax()
    initial = lax.stop_gradient(problem.initial)
    loss, sizes = dot(losses[-1], initial), dot(sizes[-1], initial)
    rounding = ROUNDINGS * eps * horizon * sizes[best]
    scale = jnp.maximum(sizes[best], jnp.where(sizes > 0, sizes, jnp.inf).min())
    is_exact = loss <= tol + _MAX_LOSS * eps * horizon * scale
    warn_unless(is_exact, "pruning may have lost {:.3g} to rounding: turn on float64", loss)
    bounds = values[best] - rounding, values[best] + rounding + loss
    report = counts[-1], jnp.int32(horizon), is_exact
    actions = plans[::-1, :, 0]
    return FiniteSolution(alphas[-1], actions[0], *bounds, *report, alphas[::-1], actions)


def _most_needed(problem: Problem, horizon: int, limit: int) -> int:
    """The number of plans there are, up to `limit`."""
    (num_actions, num_signs, _), size = problem.emissions.shape, 1
    for _ in range(min(horizon, limit)):
        size = min(num_actions * size ** min(num_signs, limit.bit_length()), limit)
    return size


def _values(problem: Problem, plans: Int[Array, "T N 1+O"]) -> Float[Array, "T N S"]:
    def step(alphas: Array, plans: Array) -> tuple[Array, Array]:
        alphas = backup(problem, alphas, plans[:, 0], plans[:, 1:])
        return alphas, alphas

    nothing = jnp.zeros((plans.shape[1], len(problem.initial)), problem.initial.dtype)
    return lax.scan(step, nothing, plans)[1]


def _plan(problem: Problem, tol: Array, horizon: int, size: int) -> tuple[Array, ...]:
    """The fields of `_Vectors` but the values, with 1 step to go, then 2, and so on."""
    num_actions, num_signs, num_states = problem.emissions.shape
    dtype, places = problem.initial.dtype, jnp.arange(size, dtype=jnp.int32)
    plans = jnp.zeros((size, 1 + num_signs), jnp.int32)
    nothing = jnp.zeros((num_states, size), dtype)
    zero = _Vectors(nothing, plans, jnp.int32(1), nothing[:, 0], jnp.array(True))
    slack = tol / (horizon * (2 * num_signs + num_actions))  # One share for each pruning.
    prune = jax.jit(functools.partial(_pruned_sums, slack=slack, size=size))

    def step(later: _Vectors, _: None) -> tuple[_Vectors, Any]:
        def add_action(action: Array, union: _Vectors) -> _Vectors:
            def add_sign(sign: Array, total: _Vectors) -> _Vectors:
                seen = problem.emissions[action, sign][:, None] * later.values
                values = problem.discount * problem.expect(seen, action)
                options = zero._replace(values=values, plans=plans.at[:, 1 + sign].set(places))
                return prune(total, prune(options._replace(used=later.used, fits=total.fits), zero))

            paid = nothing + problem.rewards[action][:, None]
            loss = problem.discount * problem.expect(later.loss[:, None], action)[:, 0]
            first = _Vectors(paid, plans.at[:, 0].set(action), zero.used, loss, union.fits)
            return prune(_joined(union, lax.fori_loop(0, num_signs, add_sign, first)), zero)

        empty = zero._replace(used=jnp.int32(0), fits=later.fits)
        found = lax.fori_loop(jnp.int32(0), jnp.int32(num_actions), add_action, empty)
        rows = jnp.where(places < found.used, places, 0)
        return found, (found.plans[rows], *found[2:])

    return lax.scan(step, zero, length=horizon)[1]


def _joined(a: _Vectors, b: _Vectors) -> _Vectors:
    def join(x: Array, y: Array, axis: int) -> Array:
        return lax.dynamic_update_slice_in_dim(jnp.concatenate([x, y], axis), y, a.used, axis)

    tables = join(a.values, b.values, 1), join(a.plans, b.plans, 0)
    return _Vectors(*tables, a.used + b.used, jnp.maximum(a.loss, b.loss), a.fits & b.fits)


def _pruned_sums(a: _Vectors, b: _Vectors, slack: Array, size: int) -> _Vectors:
    """Of all the sums of a vector from each set, those that are best at some belief (Lark's
    filter). Plans add too, since the two sets fill different entries."""
    eps = jnp.finfo(a.values.dtype).eps
    widths = [_NARROW, size] if size > _NARROW else [size]

    def with_best_at(belief: Array, kept: _Vectors, i: Array, j: Array) -> _Vectors:
        """Add the best sum or, if rounding names one that is kept already, sum (i, j)."""
        best = a.best_at(belief), b.best_at(belief)
        same = (kept.plans == a.plans[best[0]] + b.plans[best[1]]).all(1)
        i, j = select((same & (jnp.arange(size) < kept.used)).any(), (i, j), best)
        values = kept.values.at[:, kept.used].set(a.values[:, i] + b.values[:, j])
        plans = kept.plans.at[kept.used].set(a.plans[i] + b.plans[j])
        return _Vectors(values, plans, kept.used + 1, kept.loss, kept.fits & (kept.used < size))

    def test(kept: _Vectors, i: Array, j: Array, width: int) -> Verdict:
        rivals, in_use = kept.values[:, :width], jnp.arange(width) < kept.used
        # A lead within rounding is none, or copies would be kept without end.
        sizes = (jnp.abs(a.values[:, i]) + jnp.abs(b.values[:, j]))[:, None] + jnp.abs(rivals)
        leads = (
            (a.values[:, i] + b.values[:, j] - slack)[:, None] - rivals - ROUNDINGS * eps * sizes
        )
        return find_witness(leads, in_use)

    def examine(state: tuple[_Vectors, Array, Array]) -> tuple[_Vectors, Array, Array]:
        kept, i, j = state
        is_needed, belief, excess = lax.switch(
            (kept.used > jnp.array(widths)).sum(),
            [functools.partial(test, kept, i, j, width) for width in widths],
        )
        return lax.cond(
            is_needed,
            lambda: (with_best_at(belief, kept, i, j), i, j),
            lambda: (
                kept._replace(loss=jnp.maximum(kept.loss, excess + slack)),
                i + (j + 1) // b.used,
                (j + 1) % b.used,
            ),
        )

    zero = jnp.int32(0)
    empty = _Vectors(a.values[:, :size] * 0, a.plans[:size] * 0, zero, 0 * a.loss, a.fits & b.fits)
    kept, _, _ = lax.while_loop(
        lambda state: (state[1] < a.used) & state[0].fits,
        examine,
        (with_best_at(jnp.ones_like(a.values[:, 0]), empty, zero, zero), zero, zero),
    )
    return kept._replace(used=jnp.minimum(kept.used, size), loss=kept.loss + a.loss + b.loss)
