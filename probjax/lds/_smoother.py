"""The smoother with its derivative."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax._core.kernel import full_precision
from probjax._numerics.scan import scan
from probjax.lds._adjoint import Adjoint, Stretch, adjoints, hindsight
from probjax.lds._backward import backward
from probjax.lds._batching import run_batchable
from probjax.lds._recursion import DIFFERENTIABLE, FOR_SMOOTHING, Pass, forward
from probjax.lds._results import Hindsight, Request
from probjax.lds._series import Series
from probjax.lds._tangents import run_filter


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@full_precision
def run_smoother(
    series: Series, request: Request, weights: Array | None = None
) -> tuple[Hindsight, Array]:
    """The requested results, and the log-likelihood. Of the filter's fields, "terms" can be had."""

    def run(series: Series, weights: Array | None, complete: bool) -> tuple[Hindsight, Array]:
        filtered = forward(series, FOR_SMOOTHING, complete)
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
    filtered = run_filter(series, DIFFERENTIABLE)
    stretch = Stretch(series.transition, series.emission, filtered.steps, series.cuts)

    def run(step: Any, start: Array, xs: Any) -> tuple[Array, Array]:
        def keeping(carry: Array, inputs: Any) -> tuple[Array, Any]:
            carry, output = step(carry, inputs)
            return carry, (carry, output)

        carries, outputs = scan(keeping, start, xs, reverse=True)
        return carries[0], outputs

    last = Adjoint(jnp.zeros_like(series.mean), jnp.zeros_like(series.cov))
    first, following = adjoints(run, last, stretch)
    fields = hindsight(following, stretch)
    each = {name: fields[name] for name in request.each - {"terms"}}
    summed = {name: jnp.einsum("tw,tij->wij", weights, fields[name]) for name in request.summed}
    return _with_terms(Hindsight(each, summed, *first), filtered, request)


def _with_terms(result: Hindsight, filtered: Pass, request: Request) -> tuple[Hindsight, Array]:
    terms = {"terms": filtered.steps.terms} if "terms" in request.each else {}
    return result._replace(each=result.each | terms), filtered.log_likelihood
