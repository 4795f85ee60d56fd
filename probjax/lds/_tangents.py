"""The Kalman filter with its derivative.

A square root has no derivative where its covariance is singular, but the filter does. So the
tangents follow the covariance form of the recursion, evaluated at the accurate square-root
results. The rule covers every quantity that it uses, which makes it right to any order.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._core.kernel import full_precision
from probjax._numerics.linalg import matmul, matvec, sandwich
from probjax._numerics.methods import derive_by_method, run_by_method
from probjax._numerics.parallel import linear_scan, stay_finite
from probjax._numerics.scan import split_varying
from probjax.lds._batching import run_batchable
from probjax.lds._parallel_filter import forward_in_parallel
from probjax.lds._recursion import DIFFERENTIABLE, Pass, Steps, forward, restart_if
from probjax.lds._series import Series


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@full_precision
def run_filter(series: Series, wanted: tuple[str, ...]) -> Pass:
    """Filter `series`, keeping the `wanted` fields of `Steps`."""

    def in_parallel(series: Series, lanes: int) -> tuple[Pass, Array]:
        result, _, is_sound = forward_in_parallel(series, wanted, lanes)
        return result, is_sound

    def in_order(series: Series) -> Pass:
        return run_batchable(lambda series, _, complete: forward(series, wanted, complete), series)

    return run_by_method(series.job, in_parallel, in_order, series)


@run_filter.defjvp
@full_precision
def _(
    wanted: tuple[str, ...], primals: tuple[Series], tangents: tuple[Series]
) -> tuple[Pass, Pass]:
    (series,), (d,) = primals, tangents
    result = run_filter(series, DIFFERENTIABLE)
    matrices = series.transition, series.emission
    d_matrices = d.transition, d.transition_cov, d.emission, d.emission_cov
    varying, merge = split_varying((matrices, d_matrices), (2,) * 6)
    d_readings = jnp.where(jnp.isnan(series.readings), 0, d.readings)

    def step(d_belief: tuple[Array, Array], inputs: Any) -> tuple[Any, Any]:
        varying, at, d_reading, d_drift, cut = inputs
        (F, H), (dF, dQ, dH, dR) = merge(varying)
        d_at = update_tangent(at, H, *d_belief, dH, dR, d_reading)
        d_mean = matvec(F, d_at.means) + matvec(dF, at.means)
        d_cov = sandwich(F, d_at.covs) + _plus_transpose(matmul(dF, matmul(at.covs, F.T))) + dQ
        d_belief = d_mean if d_drift is None else d_mean + d_drift, d_cov
        return restart_if(cut, (d.mean, d.cov), d_belief), (keep(d_at), d_at.terms)

    def keep(steps: Steps) -> Steps:
        return Steps(**{name: getattr(steps, name) for name in wanted})

    inputs = varying, result.steps, d_readings, d.drifts, series.cuts
    kept = series.closed_loops(result.steps.gains)
    run = functools.partial(linear_scan, step, (d.mean, d.cov), inputs, kept)
    is_safe = functools.partial(stay_finite, kept)
    d_steps, d_terms = derive_by_method(
        series.job, lambda n: (run(n), jnp.array(True)), series, is_safe
    )
    d_reused = np.zeros(result.reused.shape, jax.dtypes.float0)
    d_result = Pass(d_steps, d_reused, d_terms.sum(), *map(jnp.zeros_like, result[3:]))  # pyright: ignore
    return result._replace(steps=keep(result.steps)), d_result


def update_tangent(
    at: Steps, H: Array, d_mean: Array, dP: Array, dH: Array, dR: Array, d_reading: Array
) -> Steps:
    """The tangents of one update's results.

    They use only filtered quantities. A vague prior can still reach `dP` through the tangent of
    the transition or emission, and cancel here: see the limits in docs/lds.md.
    """
    mean, cov, K, precision, score, *_ = at
    E = jnp.eye(len(mean), dtype=mean.dtype) - matmul(K, H)
    dP_Ht, dH_K, cov_dHt = matmul(dP, H.T), matmul(dH, K), matmul(cov, dH.T)
    dS = matmul(H, dP_Ht) + dR  # The innovation's covariance, but for the part due to dH.
    d_innovation = d_reading - matvec(dH, mean) - matvec(H, d_mean)
    d_residual = d_innovation - matvec(dS, score)
    d_term = -(score * (d_innovation + d_residual)).sum() / 2 - (precision * dS).sum() / 2

    return Steps(
        means=d_mean + matvec(dP_Ht + cov_dHt, score) + matvec(K, d_residual),
        covs=sandwich(E, dP) + sandwich(K, dR) - _plus_transpose(matmul(K, cov_dHt.T)),
        gains=matmul(dP_Ht + cov_dHt - matmul(K, dS), precision) - matmul(K, dH_K),
        precisions=-sandwich(precision, dS) - _plus_transpose(matmul(precision, dH_K)),
        scores=matvec(precision, d_residual) - matvec(dH_K.T, score),
        terms=d_term - (dH * K.T).sum(),
    )


def _plus_transpose(a: Array) -> Array:
    return a + a.T
