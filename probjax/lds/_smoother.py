"""The smoother with its derivative."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax._core.kernel import full_precision
from probjax._numerics.scan import scan, split_varying
from probjax.lds._adjoint import curvature_step, slope_step
from probjax.lds._backward import Hindsight, Request, backward
from probjax.lds._batching import run_batchable
from probjax.lds._recursion import Pass, Steps, forward
from probjax.lds._series import Series
from probjax.lds._tangents import run_filter


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@full_precision
def run_smoother(
    series: Series, request: Request, weights: Array | None = None
) -> tuple[Hindsight, Array]:
    """The requested results, and the log-likelihood. Of the filter's fields, "terms" can be had."""

    def run(series: Series, weights: Array | None, complete: bool) -> tuple[Hindsight, Array]:
        filtered = forward(series, Steps._fields, complete)
        own = request._replace(each=request.each - {"terms"})
        return _with_terms(backward(series, filtered, own, weights), filtered, request)

    return run_batchable(run, series, weights)


@run_smoother.defjvp
@full_precision
def _(request: Request, primals: Any, tangents: Any) -> tuple[Any, Any]:
    _, d_result = jax.jvp(functools.partial(plain_smoother, request), primals, tangents)
    return run_smoother(primals[0], request, primals[1]), d_result


def plain_smoother(
    request: Request, series: Series, weights: Array | None
) -> tuple[Hindsight, Array]:
    """`run_smoother` with no shortcut and no second attempt, which JAX can differentiate."""
    filtered = run_filter(series, Steps._fields)
    varying, merge = split_varying((series.transition, series.emission), (2, 2))

    def step(adjoint: tuple[Array, Array], inputs: Any) -> tuple[Any, Any]:
        terms = *merge(inputs[0]), *inputs[1:]
        slope, vectors = slope_step(adjoint[0], *terms)
        curvature, spreads = curvature_step(adjoint[1], *terms)
        fields = vectors._asdict() | spreads._asdict()
        wanted = {k: v for k, v in fields.items() if k in request.each | request.summed}
        return (slope, curvature), (wanted, slope, curvature)

    last = jnp.zeros_like(series.mean), jnp.zeros_like(series.cov)
    inputs = varying, filtered.steps, series.cuts
    fields, slopes, curvatures = scan(step, last, inputs, reverse=True)
    each = {name: fields[name] for name in request.each - {"terms"}}
    summed = {name: jnp.einsum("tw,tij->wij", weights, fields[name]) for name in request.summed}
    return _with_terms(Hindsight(each, summed, slopes[0], curvatures[0]), filtered, request)


def _with_terms(result: Hindsight, filtered: Pass, request: Request) -> tuple[Hindsight, Array]:
    terms = {"terms": filtered.steps.terms} if "terms" in request.each else {}
    return result._replace(each=result.each | terms), filtered.log_likelihood
