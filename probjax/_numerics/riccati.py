"""The discrete algebraic Riccati equation, by Newton's method (Hewer, 1971).

P = F (P - P H' (H P H' + R)^-1 H P) F' + Q

Each step finds the covariance that the present gain would settle to, then the best gain for that
covariance. Neither Q nor R is inverted, so both may be singular. For control, pass (A', Q, B', R):
P is then the cost to go, and the feedback is (F gain)'.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core.batching import select, update_if
from probjax._numerics.compensated import accurate_reduce, accurate_sum, exact_products
from probjax._numerics.doubling import Transition, closed_loop, settled_cov, solve_lyapunov
from probjax._numerics.fixed_point import fixed_point, known_value
from probjax._numerics.linalg import diagonal, gram, sandwich, symmetrize
from probjax._numerics.roots import psd_root
from probjax._numerics.sensing import Sensors, condition
from probjax._numerics.stabilizing import NUM_ATTEMPTS, first_noise, stable_gain, units_of

Pair = tuple[Array, Array]


class Riccati(NamedTuple):
    """The equation, in the terms of a filter."""

    F: Float[Array, "n n"]
    Q: Float[Array, "n n"]
    H: Float[Array, "m n"]
    R: Float[Array, "m m"]


class Solution(NamedTuple):
    """P, the gain P H' (H P H' + R)^-1, and the covariance (I - gain H) P after a reading."""

    predicted_cov: Float[Array, "n n"]
    gain: Float[Array, "n m"]
    cov: Float[Array, "n n"]
    num_iters: Int[Array, ""]
    converged: Bool[Array, ""]


class _Linearized(NamedTuple):
    """An equation, and two constants that make its gain a well-conditioned function of P."""

    equation: Riccati
    gain: Float[Array, "n m"]
    whitener: Float[Array, "m m"]


def solve_riccati(equation: Riccati, max_iters: int, tol: Array | float | None) -> Solution:
    """The largest solution, differentiated implicitly. It is NaN if no gain is stable.

    `tol` bounds the last change in P, as a share of the product of standard deviations.
    """
    if tol is None:
        tol = float(jnp.finfo(equation.F.dtype).eps) ** (2 / 3)
    found, whitener = _newton(*lax.stop_gradient((equation, jnp.asarray(tol))), max_iters)
    problem = _Linearized(equation, found.gain, whitener)
    P = fixed_point(_step, _solve_tangent, found.predicted_cov, problem)
    gain, cov = known_value(lambda pair: _update(*pair), (found.gain, found.cov), (P, problem))
    return found._replace(predicted_cov=P, gain=gain, cov=cov)


def _newton(equation: Riccati, tol: Array, max_iters: int) -> tuple[Solution, Array]:
    eps, noise_root = jnp.finfo(equation.F.dtype).eps, psd_root(equation.R)
    reached = first_noise(equation.F, equation.Q)
    scales = units_of(equation.F, equation.H, equation.R, reached)

    def improve(state: tuple) -> tuple:
        last, last_whitener, first, _ = state
        is_first = last.num_iters == 0
        P = jnp.where(is_first, 0, last.predicted_cov)
        # From P = 0 the change is all noise, and nothing cancels.
        noise = equation.Q + sandwich(equation.F @ last.gain, equation.R)
        residual = update_if(~is_first, lambda: _residual(equation, last.gain, P), noise)
        change = symmetrize(solve_lyapunov(_closed_loop(equation, last.gain), residual))
        P += change
        whitener, cov = _whiten(P, equation.H, noise_root)
        gain, _ = _update(P, _Linearized(equation, last.gain, whitener))
        first = jnp.where(is_first, diagonal(P), first)

        def is_small(floors: Array) -> Array:
            sizes = jnp.sqrt(jnp.abs(diagonal(P)) + jnp.where(reached > 0, eps * reached, floors))
            return (jnp.abs(change) <= tol * sizes[:, None] * sizes).all() & (tol > 0)

        # A variable without noise may be learned ever better. Its variance then only halves at
        # each step: that is followed as far as rounding allows, and judged by where it began.
        stable = jnp.isfinite(change.sum() + gain.sum())
        solution = Solution(P, gain, cov, last.num_iters, is_small(first))
        solution, whitener = select(stable, (solution, whitener), (last, last_whitener))
        finished = is_small(eps * first) | (~stable & (tol > 0))
        return solution._replace(num_iters=last.num_iters + 1), whitener, first, finished

    unknown, zero, false = jnp.full_like(equation.Q, jnp.nan), jnp.int32(0), jnp.array(False)
    start = Solution(unknown, equation.H.T, unknown, zero, false), jnp.zeros_like(equation.R)

    def attempt(state: tuple) -> tuple:
        first = start[0]._replace(gain=stable_gain(*equation, *scales, state[2]))
        found, whitener, *_ = lax.while_loop(
            lambda state: ~state[3] & (state[0].num_iters < max_iters),
            improve,
            (first, start[1], reached, false),
        )
        # A start that failed is no reason to forget an earlier one that only fell short.
        is_worse = jnp.isnan(found.cov[0, 0]) & ~jnp.isnan(state[0].cov[0, 0])
        return *select(is_worse, state[:2], (found, whitener)), state[2] + 1

    def has_failed(found: Solution) -> Array:
        return jnp.isnan(found.cov[0, 0]) | (~found.converged & (found.num_iters < max_iters))

    found, whitener, _ = lax.while_loop(
        lambda state: has_failed(state[0]) & (state[2] < NUM_ATTEMPTS), attempt, (*start, zero)
    )
    return found._replace(gain=jnp.where(jnp.isnan(found.cov[0, 0]), jnp.nan, found.gain)), whitener


def _whiten(P: Array, H: Array, noise_root: Array) -> tuple[Array, Array]:
    """The map from an innovation to independent unit parts, and the covariance after a reading.

    The map has a row of zeros for each sensor that says nothing new.
    """
    every = jnp.ones(len(H), bool)
    root, gain = condition(psd_root(P), Sensors(H, noise_root, exact=every), every, hot=False)
    return gain.whitener(), symmetrize(gram(root))


def innovation_precision(equation: Riccati, P: Float[Array, "n n"]) -> Float[Array, "m m"]:
    """The inverse of H P H' + R or, if that is singular, a generalised one."""
    fixed_P, fixed = lax.stop_gradient((P, equation))
    W, _ = _whiten(fixed_P, fixed.H, psd_root(fixed.R))
    return W.T @ jnp.linalg.solve(_whitened_innovation_cov(equation, P, W), W)


def _whitened_innovation_cov(equation: Riccati, P: Array, W: Array) -> Array:
    WH = W @ equation.H
    return WH @ P @ WH.T + W @ equation.R @ W.T + jnp.diag((W == 0).all(1))


def _update(P: Array, problem: _Linearized) -> tuple[Array, Array]:
    """The best gain and the covariance that it leaves. Where an innovation is certain to be
    zero, any gain is best, and the given one is kept because it is stable."""
    (_, _, H, R), gain, W = problem
    identity, WH = jnp.eye(len(P), dtype=P.dtype), W @ H
    innovation_cov = _whitened_innovation_cov(problem.equation, P, W)
    unexplained = (identity - gain @ H) @ P @ WH.T - gain @ (R @ W.T)
    gain += jnp.linalg.solve(innovation_cov, unexplained.T).T @ W
    kept = identity - gain @ H
    return gain, symmetrize(kept @ P @ kept.T + gain @ R @ gain.T)


def _step(P: Array, problem: _Linearized) -> Array:
    F, Q, *_ = problem.equation
    return symmetrize(F @ _update(P, problem)[1] @ F.T) + Q


def _closed_loop(equation: Riccati, gain: Array) -> Transition:
    F, _, H, _ = equation
    return closed_loop(F, F @ gain @ H)


def _residual(equation: Riccati, gain: Array, P: Array) -> Array:
    """The change in P over one step with `gain`.

    A slow filter multiplies any error in this by its memory, so it is found in twice the precision.
    """
    F, Q, H, R = equation
    L, (m, n) = F @ gain, H.shape
    # The next error is [F - L H, L] times the present one and the sensors' noise.
    feedback, rounding = _product((-L, jnp.zeros_like(L)), (H, jnp.zeros_like(H)))
    loop, lost = accurate_sum([F, feedback, rounding])
    both = jnp.hstack([loop, L]), jnp.pad(lost, ((0, 0), (0, m)))
    covs = jnp.pad(P, (0, m)) + jnp.pad(R, (n, 0))
    following = _product(_product(both, (covs, jnp.zeros_like(covs))), (both[0].T, both[1].T))
    return jnp.add(*accurate_sum([following[0], -P, Q, following[1]]))


def _product(a: Pair, b: Pair) -> Pair:
    """The product of two matrices, each a value and a correction."""
    terms = accurate_sum(exact_products(a[0][:, None], b[0].T))
    total, correction = accurate_reduce(*terms)
    return total, correction + a[0] @ b[1] + a[1] @ b[0]


def _solve_tangent(_: Callable, pushed: Array, P: Array, problem: _Linearized) -> Array:
    return settled_cov(_closed_loop(problem.equation, _update(P, problem)[0]), pushed)
