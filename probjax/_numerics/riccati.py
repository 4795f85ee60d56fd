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

from probjax._core.batching import select
from probjax._numerics.compensated import accurate_reduce, accurate_sum, exact_products
from probjax._numerics.doubling import Transition, closed_loop, settled_cov, solve_lyapunov
from probjax._numerics.fixed_point import fixed_point, known_value
from probjax._numerics.linalg import diagonal, gram, symmetrize
from probjax._numerics.roots import psd_root
from probjax._numerics.sensing import Sensors, condition

# The first gain need only be stable, and the filter it is taken from looks 2^this steps back.
_START_DOUBLINGS = 12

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
    reached = _first_noise(equation)

    def improve(state: tuple) -> tuple:
        last, last_whitener, first, _ = state
        is_first = last.num_iters == 0
        P = jnp.where(is_first, 0, last.predicted_cov)
        loop, residual = _closed_loop(equation, last.gain), _residual(equation, last.gain, P)
        change = symmetrize(solve_lyapunov(loop, residual))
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

    unknown = jnp.full_like(equation.Q, jnp.nan)
    start = Solution(
        unknown, _stable_gain(equation, reached), unknown, jnp.int32(0), jnp.array(False)
    )
    found, whitener, *_ = lax.while_loop(
        lambda state: ~state[3] & (state[0].num_iters < max_iters),
        improve,
        (start, jnp.zeros_like(equation.R), reached, jnp.array(False)),
    )
    return found._replace(gain=jnp.where(jnp.isnan(found.cov[0, 0]), jnp.nan, found.gain)), whitener


def _first_noise(equation: Riccati) -> Float[Array, " n"]:
    """The variance of each variable when noise first reaches it; 0 if none ever does."""
    F, Q, *_ = equation
    return lax.fori_loop(1, len(F), lambda _, v: jnp.where(v > 0, v, F**2 @ v), diagonal(Q))


def _stable_gain(equation: Riccati, reached: Array) -> Float[Array, "n m"]:
    """The gain for other noises: definite ones, as large as the sensors can just resolve.

    Any such gain is stable if one is. It comes from the doubling algorithm (Anderson, 1978).
    """
    F, _, H, R = equation
    spreads = diagonal(R) + H**2 @ reached
    weights = lax.rsqrt(jnp.where(spreads > 0, spreads, 1))
    H = H * weights[:, None]
    information = lax.scan(lambda rows, _: (rows @ F, (rows**2).sum(0)), H, length=len(F))[1].sum(0)
    # What no sensor ever sees needs no gain, and is left out.
    seen = information > 0
    units = lax.rsqrt(jnp.where(seen, information, 1))
    F, H = jnp.where(seen[:, None] & seen, F * units / units[:, None], 0), H * units
    identity = jnp.eye(len(F), dtype=F.dtype)

    def double(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        A, G, P = state
        WA, WP = jnp.split(jnp.linalg.solve(identity + P @ G, jnp.hstack([A, P])), 2, axis=1)
        return A @ WA, symmetrize(G + A.T @ G @ WA), symmetrize(P + A @ WP @ A.T)

    P = lax.fori_loop(0, _START_DOUBLINGS, double, (F, H.T @ H, identity))[2]
    return jnp.linalg.solve(identity + P @ H.T @ H, P @ H.T) * units[:, None] * weights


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
