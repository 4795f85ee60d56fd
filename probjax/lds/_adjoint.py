"""The backward step of the smoother in adjoint form (de Jong, 1989).

The adjoint of a predicted state is the slope r of the later log-likelihood in its mean, and the
curvature N. No covariance is inverted, so any may be singular.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from probjax._numerics.linalg import gram, matmul, matvec, sandwich, symmetrize
from probjax._numerics.parallel import linear_scan
from probjax._numerics.scan import split_varying
from probjax.lds._recursion import Steps, restart_if
from probjax.lds._series import Series
from probjax.lds._step import closed_loop


class Adjoint(NamedTuple):
    slope: Array
    curvature: Array


class Stretch(NamedTuple):
    """Consecutive steps. A matrix that is the same in all of them needs no time axis."""

    transition: Array
    emission: Array
    filtered: Steps
    cuts: Array | None


class Vectors(NamedTuple):
    """One step's vectors, given all the readings.

    Attributes:
        means: the smoothed mean.
        move_slopes: r, for the next state. The noise of the move has mean Q r.
        sensor_slopes: u, the slope in the emission offset. The sensors' noise has mean R u.
    """

    means: Any = None
    move_slopes: Any = None
    sensor_slopes: Any = None


class Spreads(NamedTuple):
    """One step's matrices, given all the readings.

    Attributes:
        covs: the smoothed covariance.
        move_curvatures: N. The noise of the move has covariance Q - Q N Q.
        move_couplings: M. That noise has covariance -Q M with the state that it moves.
        sensor_curvatures, sensor_couplings: the same for the sensors' noise, with R.
    """

    covs: Any = None
    move_curvatures: Any = None
    move_couplings: Any = None
    sensor_curvatures: Any = None
    sensor_couplings: Any = None


def adjoints(
    run: Callable[..., tuple[Any, Array]], later: Adjoint, stretch: Stretch, *, steady: bool = False
) -> tuple[Adjoint, Adjoint]:
    """The adjoint of a stretch's first state, and for each step that of the state after it.

    `run(step, carry, xs)` is a backward scan. In a `steady` stretch the curvature stays as it is.
    """
    F, H, at, cuts = stretch

    def slope_step(slope: Array, F: Array, H: Array, gain: Array, score: Array) -> Array:
        pulled = matvec(F.T, slope)
        return pulled + matvec(H.T, score - matvec(gain.T, pulled))

    def curvature_step(curvature: Array, kept: Array, own: Array) -> Array:
        return own + sandwich(kept.T, curvature)

    def recur(function: Any, start: Array, terms: tuple, ranks: tuple) -> tuple[Array, Array]:
        varying, merge = split_varying(terms, ranks)

        def step(carry: Array, inputs: Any) -> tuple[Array, Array]:
            carry = restart_if(inputs[1], jnp.zeros_like(carry), carry)
            return function(carry, *merge(inputs[0])), carry

        return run(step, start, (varying, cuts))

    slope, slopes = recur(slope_step, later.slope, (F, H, at.gains, at.scores), (2, 2, 2, 1))
    curvature = curvatures = later.curvature
    if not steady:
        # Sensors whose noise is nearly the same have a precision that would cancel here.
        own = (
            sandwich(H.mT, at.precisions) if at.whiteners is None else gram(matmul(at.whiteners, H))
        )
        terms = closed_loop(F, at.gains, H), own
        curvature, curvatures = recur(curvature_step, later.curvature, terms, (2, 2))
    return Adjoint(slope, curvature), Adjoint(slopes, curvatures)


def all_adjoints(series: Series, steps: Steps, lanes: int) -> tuple[Adjoint, Adjoint]:
    """`adjoints` of a whole series, with no shortcut, which JAX can differentiate."""
    F, H = series.transition, series.emission
    matrices = series.closed_loops(steps.gains).mT

    def run(step: Any, start: Array, xs: Any) -> tuple[Array, Array]:
        def keeping(carry: Array, inputs: Any) -> tuple[Array, Any]:
            carry, output = step(carry, inputs)
            return carry, (carry, output)

        # The curvature's own step uses these very matrices, so it has nothing to correct.
        rounds = 2 if start.ndim == 1 else 1
        carries, outputs = linear_scan(
            keeping, start, xs, matrices, lanes, reverse=True, rounds=rounds
        )
        return carries[0], outputs

    last = Adjoint(jnp.zeros_like(series.mean), jnp.zeros_like(series.cov))
    return adjoints(run, last, Stretch(F, H, steps, series.cuts))


def hindsight(following: Adjoint, stretch: Stretch) -> dict[str, Array]:
    """The fields of `Vectors` and `Spreads` for each step, from the adjoint of the next state."""
    (slopes, curvatures), (F, _, at, _) = following, stretch
    pulled = matvec(F.mT, slopes)
    vectors = Vectors(
        at.means + matvec(at.covs, pulled), slopes, at.scores - matvec(at.gains.mT, pulled)
    )
    moved, moved_gains = matmul(F, at.covs), matmul(F, at.gains)
    precisions = at.precisions if at.whiteners is None else gram(at.whiteners)
    couplings = matmul(curvatures, moved)
    spreads = Spreads(
        covs=symmetrize(at.covs - matmul(moved.mT, couplings)),
        move_curvatures=curvatures,
        move_couplings=couplings,
        sensor_curvatures=precisions + sandwich(moved_gains.mT, curvatures),
        sensor_couplings=sensor_coupling(at.gains, F, couplings),
    )
    return vectors._asdict() | spreads._asdict()


def sensor_coupling(gain: Array, F: Array, move_coupling: Array) -> Array:
    return gain.mT - matmul(matmul(F, gain).mT, move_coupling)
