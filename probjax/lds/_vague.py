"""Derivatives under a vague prior, or after a long gap.

Tangents in covariance form cancel there, as the covariances themselves would. So JAX
differentiates the square-root recursion instead, which is right while the roots are regular.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import any_in_batch
from probjax._core.kernel import full_precision
from probjax._numerics.linalg import diagonal, gram, unless_zero
from probjax._numerics.roots import psd_root
from probjax._numerics.scan import scan
from probjax.lds import _whitened
from probjax.lds._recursion import (
    DIFFERENTIABLE,
    Steps,
    collect_steps,
    log_densities,
    split_matrices,
)
from probjax.lds._series import Series
from probjax.lds._tangents import run_filter

# The error, as a share of a derivative, that the covariance form may risk.
_MAX_ERROR = 2e-4


def tangents_of[R](
    by_covariances: Callable[..., R],
    by_roots: Callable[..., R],
    growth: Array,
    primals: tuple,
    tangents: tuple,
) -> R:
    """The tangents of a function of (series, ...), given in two forms. The first may magnify
    rounding by `growth`. The second takes extra rows for the noise's root before its arguments."""
    series = lax.stop_gradient(primals[0])
    uses_roots = (growth * jnp.finfo(growth.dtype).eps > _MAX_ERROR) & _stays_regular(series)

    def only_if(flag: Array) -> tuple:
        return jax.tree.map(
            lambda x: x if x.dtype == jax.dtypes.float0 else jnp.where(flag, x, 0), tangents
        )

    def through_roots() -> R:
        own = only_if(uses_roots)
        rows, d_rows = _widening(primals[0], own[0].transition_cov)
        return jax.tree.map(
            jnp.add, d_result, jax.jvp(by_roots, (rows, *primals), (d_rows, *own))[1]
        )

    # Under `vmap` each member's tangents take one of the two ways.
    _, d_result = jax.jvp(by_covariances, primals, only_if(~uses_roots))
    return lax.cond(any_in_batch(uses_roots), through_roots, lambda: d_result)


@jax.custom_jvp
def filtered_beliefs(series: Series, known: tuple[Array, Array]) -> tuple[Array, Array]:
    """The filtered means and covariances, which are `known`, with the more accurate derivative."""
    return known


@filtered_beliefs.defjvp
@full_precision
def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
    variances = lax.stop_gradient(diagonal(primals[1][1]))
    growth = (variances * unless_zero(jnp.reciprocal, lax.cummin(variances, reverse=True))).max()
    return filtered_beliefs(*primals), tangents_of(
        lambda series: run_filter(series, ("means", "covs")).steps[:2],
        lambda rows, series: filter_by_roots(rows, series)[0][:2],
        growth,
        primals[:1],
        tangents[:1],
    )


def filter_by_roots(extra_noise: Array, series: Series) -> tuple[Steps, _whitened.Link]:
    series = series._replace(root=psd_root(series.cov))
    varying, merge = split_matrices(series, extra_noise)
    prior = _whitened.prior_prediction(series)
    prior = prior._replace(root=jnp.pad(prior.root, ((0, len(series.mean)), (0, 0))))

    @jax.checkpoint
    def step(state: _whitened.Prediction, inputs: Any) -> tuple[Any, Any]:
        return _whitened.link_step(state, prior, merge(inputs[0]), None, inputs[1])

    links = scan(step, prior, (varying, (series.readings, series.drifts, series.cuts)))
    seen, (means, gains, parts) = ~jnp.isnan(series.readings), links.update
    known = jnp.where(seen, series.readings, 0)
    terms = log_densities(merge(varying).sensors, gains, parts, known, means, seen)
    return collect_steps(DIFFERENTIABLE, means, links.root, gains, parts, terms), links


def smooth_by_roots(series: Series, links: _whitened.Link) -> dict[str, Array]:
    """The fields of `Vectors` and `Spreads` that can cancel."""
    varying, merge = split_matrices(series)
    identity = jnp.eye(len(series.mean), dtype=series.mean.dtype)

    @jax.checkpoint
    def step(z: _whitened.Whitened, inputs: Any) -> tuple[Any, Any]:
        return _whitened.smooth_step(z, merge(inputs[0]), inputs[1])

    last = _whitened.Whitened(jnp.zeros_like(series.mean), identity, 0 * identity)
    means, spreads = scan(step, last, (varying, links), reverse=True)
    return {k: v for k, v in spreads._asdict().items() if v is not None} | {"means": means}


def _stays_regular(series: Series) -> Array:
    """Whether every filtered covariance has full rank."""
    n, root = len(series.mean), psd_root(series.transition_cov)
    # A prediction has the rank of [F'; root], whatever the scale of each row. The last is unused.
    rows = jnp.concatenate(jnp.broadcast_arrays(series.transition.mT, root), axis=-2)
    rows /= jnp.sqrt(jnp.where(diagonal(series.cov) > 0, diagonal(series.cov), 1))
    rows *= unless_zero(jnp.reciprocal, jnp.abs(rows).max(-1, keepdims=True))
    moves = _ranks(gram(rows if rows.ndim == 2 else rows[:-1])) == n
    sensors = _ranks(series.emission_cov) == series.emission_cov.shape[-1]
    return (_ranks(series.cov) == n) & sensors.all() & moves.all()


def _ranks(cov: Array) -> Array:
    return (psd_root(cov) != 0).any(-1).sum(-1)


def _widening(series: Series, d_cov: Array) -> tuple[Array, Array]:
    """Negligible rows for the noise's root, with a tangent that supplies the part of `d_cov` that
    the root cannot follow, since it would raise the rank."""
    _, followed = jax.jvp(lambda cov: gram(psd_root(cov)), (series.transition_cov,), (d_cov,))
    variances = lax.stop_gradient(diagonal(series.cov))
    sizes = jnp.finfo(d_cov.dtype).eps ** 1.5 * jnp.sqrt(jnp.where(variances > 0, variances, 1))
    return jnp.broadcast_to(jnp.diag(sizes), d_cov.shape), (d_cov - followed) / (2 * sizes[:, None])
