"""The Kalman filter with its derivative.

A square root has no derivative where its covariance is singular, but the filter does. So the
tangents follow the covariance form of the recursion, evaluated at the accurate square-root
results. The rule covers every quantity that it uses, which makes it right to any order.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import all_in_batch
from probjax._core.kernel import full_precision
from probjax._numerics.linalg import matmul, matvec
from probjax._numerics.scan import scan, split_varying
from probjax.lds._recursion import Pass, Series, Steps, forward


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@full_precision
def run_filter(series: Series, wanted: tuple[str, ...]) -> Pass:
    """Filter `series`, keeping the `wanted` fields of `Steps`."""

    def run(series: Series) -> Pass:
        return forward(series, wanted, complete=False)

    # The rule below never differentiates this code, so `custom_vmap` stays out of reverse mode.
    batchable = jax.custom_batching.custom_vmap(run)

    @batchable.def_vmap
    @full_precision
    def _(axis_size: int, in_batched: Any, series: Series) -> tuple[Pass, Any]:
        (batched,) = in_batched
        axes = (jax.tree.map(lambda flag: 0 if flag else None, batched),)

        def general() -> Pass:
            return jax.vmap(run, axes, axis_size=axis_size)(series)

        def without_gaps() -> Pass:
            return jax.vmap(lambda series: forward(series, wanted, complete=True), axes)(series)

        means_only = batched._replace(mean=False, remainder=False, readings=False, drifts=False)
        if batched.readings and not any(means_only):
            # Series without gaps have the same covariances, so they share one recursion for them.
            result = lax.cond(
                all_in_batch(~jnp.isnan(series.readings).any()), without_gaps, general
            )
        else:
            result = general()
        return result, jax.tree.map(lambda _: True, result)

    return batchable(series)


@run_filter.defjvp
@full_precision
def _(
    wanted: tuple[str, ...], primals: tuple[Series], tangents: tuple[Series]
) -> tuple[Pass, Pass]:
    (series,), (d,) = primals, tangents
    result = run_filter(series, Steps._fields)
    matrices = series.transition, series.emission
    d_matrices = d.transition, d.transition_cov, d.emission, d.emission_cov
    varying, merge = split_varying((matrices, d_matrices), (2,) * 6)
    d_readings = jnp.where(jnp.isnan(series.readings), 0, d.readings)

    def step(d_belief: tuple[Array, Array], inputs: Any) -> tuple[Any, Any]:
        varying, at, d_reading, d_drift = inputs
        (F, H), (dF, dQ, dH, dR) = merge(varying)
        d_at, d_term = _update_tangent(at, H, *d_belief, dH, dR, d_reading)
        d_mean = matvec(F, d_at.means) + matvec(dF, at.means)
        d_cov = _sandwich(F, d_at.covs) + _plus_transpose(matmul(dF, matmul(at.covs, F.T))) + dQ
        return (d_mean if d_drift is None else d_mean + d_drift, d_cov), (keep(d_at), d_term)

    def keep(steps: Steps) -> Steps:
        return Steps(**{name: getattr(steps, name) for name in wanted})

    d_steps, d_terms = scan(step, (d.mean, d.cov), (varying, result.steps, d_readings, d.drifts))
    d_result = Pass(d_steps, d_terms.sum(), *map(jnp.zeros_like, result[2:]))
    return result._replace(steps=keep(result.steps)), d_result


def _update_tangent(
    at: Steps, H: Array, d_mean: Array, dP: Array, dH: Array, dR: Array, d_reading: Array
) -> tuple[Steps, Array]:
    """The tangents of one update's results and of its log density.

    They use only filtered quantities. A vague prior can still reach `dP` through the tangent of
    the transition or emission, and cancel here: see the limits in docs/lds.md.
    """
    mean, cov, K, precision, score = at
    E = jnp.eye(len(mean), dtype=mean.dtype) - matmul(K, H)
    dP_Ht, dH_K, cov_dHt = matmul(dP, H.T), matmul(dH, K), matmul(cov, dH.T)
    dS = matmul(H, dP_Ht) + dR  # The innovation's covariance, but for the part due to dH.
    d_innovation = d_reading - matvec(dH, mean) - matvec(H, d_mean)
    d_residual = d_innovation - matvec(dS, score)

    d_at = Steps(
        means=d_mean + matvec(dP_Ht + cov_dHt, score) + matvec(K, d_residual),
        covs=_sandwich(E, dP) + _sandwich(K, dR) - _plus_transpose(matmul(K, cov_dHt.T)),
        gains=matmul(dP_Ht + cov_dHt - matmul(K, dS), precision) - matmul(K, dH_K),
        precisions=-_sandwich(precision, dS) - _plus_transpose(matmul(precision, dH_K)),
        scores=matvec(precision, d_residual) - matvec(dH_K.T, score),
    )
    d_term = -(score * (d_innovation + d_residual)).sum() / 2 - (precision * dS).sum() / 2
    return d_at, d_term - (dH * K.T).sum()


def _sandwich(outer: Array, inner: Array) -> Array:
    return matmul(matmul(outer, inner), outer.T)


def _plus_transpose(a: Array) -> Array:
    return a + a.T
