"""The smoother with its derivative."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.kernel import full_precision
from probjax._numerics.methods import derive_by_method, run_by_method
from probjax._numerics.parallel import stay_finite
from probjax.lds._adjoint import Stretch, all_adjoints, hindsight
from probjax.lds._backward import CAN_CANCEL, backward
from probjax.lds._batching import run_batchable
from probjax.lds._parallel_smoother import smooth_in_parallel
from probjax.lds._recursion import DIFFERENTIABLE, FOR_SMOOTHING, Steps, forward
from probjax.lds._results import Hindsight, Request, requested
from probjax.lds._series import Series
from probjax.lds._tangents import run_filter
from probjax.lds._vague import filter_by_roots, smooth_by_roots, tangents_of


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@full_precision
def run_smoother(
    series: Series, request: Request, weights: Array | None = None
) -> tuple[Hindsight, Array]:
    """The requested results, and the log-likelihood. Of the filter's fields, "terms" can be had."""

    def run(series: Series, weights: Array | None, complete: bool) -> tuple[Hindsight, Array]:
        filtered = forward(series, FOR_SMOOTHING, complete)
        result = backward(
            series, filtered, request._replace(each=request.each - {"terms"}), weights
        )
        terms = {"terms": filtered.steps.terms} if "terms" in request.each else {}
        return result._replace(each=result.each | terms), filtered.log_likelihood

    def in_parallel(series: Series, weights: Array | None, lanes: int) -> tuple[Any, Array]:
        return smooth_in_parallel(series, request, weights, lanes)

    in_order = functools.partial(run_batchable, run)
    return run_by_method(series.job, in_parallel, in_order, series, weights)


@run_smoother.defjvp
@full_precision
def _(request: Request, primals: Any, tangents: Any) -> tuple[Any, Any]:
    def by_covariances(series: Series, weights: Array | None) -> tuple[Hindsight, Array]:
        return _plainly(request, series, weights, run_filter(series, DIFFERENTIABLE).steps, {})

    def by_roots(rows: Array, series: Series, weights: Array | None) -> tuple[Hindsight, Array]:
        steps, links = filter_by_roots(rows, series)
        return _plainly(request, series, weights, steps, smooth_by_roots(series, links))

    result = run_smoother(primals[0], request, primals[1])
    if not CAN_CANCEL & (request.each | request.summed):
        return result, jax.jvp(by_covariances, primals, tangents)[1]
    growth = lax.stop_gradient(result[0].growth)
    return result, tangents_of(by_covariances, by_roots, growth, primals, tangents)


def _plainly(
    request: Request, series: Series, weights: Array | None, steps: Steps, known: dict[str, Array]
) -> tuple[Hindsight, Array]:
    """The backward pass with no shortcut, which JAX can differentiate. Some fields are `known`."""
    first, following = derive_by_method(
        series.job,
        lambda lanes: (all_adjoints(series, steps, lanes), jnp.array(True)),
        series,
        functools.partial(stay_finite, series.closed_loops(steps.gains).mT, reverse=True),
    )
    stretch = Stretch(series.transition, series.emission, steps, series.cuts)
    fields = hindsight(following, stretch) | known | {"terms": steps.terms}
    result = Hindsight(*requested(request, fields, weights), *first, jnp.zeros_like(series.mean[0]))
    return result, steps.terms.sum()
