"""The backward step of the smoother in adjoint form (de Jong, 1989).

The adjoint of a predicted state is the slope r of the later log-likelihood in its mean, and the
curvature N. No covariance is inverted, so any may be singular.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from probjax._numerics.linalg import matmul, matvec, sandwich, symmetrize
from probjax.lds._recursion import Steps, restart_if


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


def slope_step(
    slope: Array, F: Array, H: Array, at: Steps, cut: Array | None
) -> tuple[Array, Vectors]:
    """From the slope of the next state to that of this one."""
    slope = restart_if(cut, jnp.zeros_like(slope), slope)
    pulled = matvec(F.T, slope)
    sensor_slope = at.scores - matvec(at.gains.T, pulled)
    vectors = Vectors(at.means + matvec(at.covs, pulled), slope, sensor_slope)
    return pulled + matvec(H.T, sensor_slope), vectors


def curvature_step(
    curvature: Array, F: Array, H: Array, at: Steps, cut: Array | None
) -> tuple[Array, Spreads]:
    """From the curvature of the next state to that of this one."""
    curvature = restart_if(cut, jnp.zeros_like(curvature), curvature)
    half_pulled = matmul(curvature, F)
    pulled = matmul(F.T, half_pulled)
    explained = matmul(pulled, at.covs)
    spreads = Spreads(
        covs=symmetrize(at.covs - matmul(at.covs, explained)),
        move_curvatures=curvature,
        move_couplings=matmul(half_pulled, at.covs),
        sensor_curvatures=at.precisions + sandwich(at.gains.T, pulled),
        sensor_couplings=sensor_coupling(at.gains, explained),
    )
    kept = jnp.eye(len(F), dtype=F.dtype) - matmul(at.gains, H)
    return sandwich(H.T, at.precisions) + sandwich(kept.T, pulled), spreads


def sensor_coupling(gain: Array, explained: Array) -> Array:
    """`explained` is F' M."""
    return gain.T - matmul(gain.T, explained)
