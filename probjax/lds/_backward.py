"""The backward pass of the smoother, in the filter's blocks. `_smoother` differentiates it.

Every block takes the quick adjoint form. Those where it lost digits, as after a vague prior or a
long gap, are then done again in whitened coordinates.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import all_in_batch, any_in_batch
from probjax._numerics.compensated import corrected
from probjax._numerics.linalg import diagonal, repeated
from probjax._numerics.scan import entry, scan_some, split_varying
from probjax.lds._adjoint import Adjoint, Spreads, Stretch, Vectors, adjoints, hindsight
from probjax.lds._recursion import (
    SETTLED_ROUNDINGS,
    Pass,
    blocks_of,
    recent,
)
from probjax.lds._redo import redo
from probjax.lds._results import Hindsight, Request, store, weighted_sums
from probjax.lds._series import Series

# The adjoint form stands if it magnifies rounding errors by at most this much.
MAX_GROWTH = 2000
CAN_CANCEL = frozenset({"means", "covs", "move_couplings", "sensor_couplings"})


class _Later(NamedTuple):
    """What a block is told by the one after it."""

    adjoint: Adjoint
    settled: Array
    sharpness: Array  # the size of the curvatures whose rounding errors are still present
    growth: Array  # the most so far


def backward(series: Series, filtered: Pass, request: Request, weights: Array | None) -> Hindsight:
    blocks, (length, m), n = blocks_of(series), series.readings.shape, len(series.mean)
    varying, merge = split_varying((series.transition, series.emission), (2, 2))
    can_cancel = CAN_CANCEL & (request.each | request.summed)

    def block(state: tuple[_Later, Any], index: Array) -> tuple[Any, Any]:
        (later, results), (start, count) = state, blocks.span(index)
        reused = all_in_batch(blocks.read(filtered.reused, index).all())
        # The smoothed covariances take the place of the filtered ones.
        steps = filtered.steps._replace(covs=results[0].get("covs", filtered.steps.covs))
        last_cov = steps.covs[start + count - 1]
        matrices, at = entry((varying, steps), jnp.maximum(start - 1, 0))
        before = Stretch(merge(matrices)[0], merge(matrices)[1], at, None)

        def run(steady: bool) -> tuple[_Later, Array, Any]:
            matrices, at, cuts = blocks.read((varying, steps, series.cuts), index)
            F, H = merge(matrices)
            if steady:
                at = at._replace(covs=last_cov, gains=at.gains[0], whiteners=at.whiteners[0])
            stretch = Stretch(F, H, at, cuts)
            scan_back = functools.partial(scan_some, count=count, reverse=True)
            adjoint, following = adjoints(scan_back, later.adjoint, stretch, steady=steady)
            fields = hindsight(following, stretch)
            wanted = {name: fields[name] for name in request.each | request.summed}
            growth, sharpness = growth_of(later.sharpness, stretch, following, wanted, count)
            if not steady and blocks.number > 1:
                # An earlier block takes over from this one's adjoint, so that must be sound too.
                earlier, _ = growth_of(sharpness, before, adjoint, hindsight(adjoint, before), 1)
                growth = jnp.where(index > 0, jnp.maximum(growth, earlier), growth)
            lossy = any_in_batch(growth > MAX_GROWTH) if can_cancel else jnp.array(False)
            settled = reused
            if not steady:
                settled &= _has_settled(recent(following.curvature, jnp.int32(0))[0])
                settled &= cuts is None or ~cuts.any()
            sums = weighted_sums(fields, request, blocks.read(weights, index), count)
            sums = {k: jnp.where(lossy & (k in can_cancel), 0, v) for k, v in sums.items()}
            each = {k: fields[k] for k in request.each}
            each |= {k: repeated(each[k], blocks.size) for k in Spreads._fields if k in each}
            return (
                _Later(
                    adjoint,
                    settled,
                    jnp.where(lossy, sharpness, 0),
                    jnp.maximum(growth, later.growth),
                ),
                lossy,
                (each, sums),
            )

        if blocks.number > 1 and not varying:
            steady = reused & all_in_batch(later.settled)
            earlier, lossy, parts = lax.cond(steady, lambda: run(True), lambda: run(False))
        else:
            earlier, lossy, parts = run(False)
        return (earlier, store(series, results, parts, index)), (lossy, later.adjoint, last_cov)

    def zeros(*shape: int) -> Array:
        return jnp.zeros(shape, series.mean.dtype)

    shapes = Vectors((n,), (n,), (m,))._asdict()
    shapes |= Spreads((n, n), (n, n), (n, n), (m, m), (m, n))._asdict()
    each = {
        k: filtered.steps.covs if k == "covs" else zeros(length, *shapes[k])
        for k in sorted(request.each)
    }
    columns = 0 if weights is None else weights.shape[1]
    sums = {name: (zeros(columns, *shapes[name]),) * 2 for name in sorted(request.summed)}
    last = _Later(Adjoint(zeros(n), zeros(n, n)), jnp.array(False), zeros(n), zeros())
    (first, results), ends = lax.scan(
        block, (last, (each, sums)), jnp.arange(blocks.number, dtype=jnp.int32), reverse=True
    )
    if can_cancel:
        kept = Request(request.each & can_cancel, request.summed & can_cancel)
        results = redo(series, filtered.steps.means, kept, weights, ends, results)
    each, sums = results
    sums = {name: corrected(*running) for name, running in sums.items()}
    return Hindsight(each, sums, first.adjoint.slope, first.adjoint.curvature, first.growth)


def _has_settled(curvatures: Array) -> Array:
    sizes = jnp.sqrt(jnp.abs(diagonal(curvatures[0])))
    slack = 2 * SETTLED_ROUNDINGS * jnp.finfo(sizes.dtype).eps * jnp.outer(sizes, sizes)
    return (jnp.abs(curvatures - curvatures[0]) <= slack).all()


def growth_of(
    sharpness: Array,
    stretch: Stretch,
    following: Adjoint,
    fields: dict[str, Array],
    count: Array | int,
) -> tuple[Array, Array]:
    """How much P N P, and P less that, may have magnified rounding; and N's size."""

    def largest(rows: Array) -> Array:
        if rows.ndim == 1:
            return rows
        return jnp.where(jnp.arange(len(rows))[:, None] < count, rows, 0).max(0)

    F, _, at, _ = stretch
    curvatures = largest(jnp.abs(diagonal(following.curvature)))
    sharpness = jnp.maximum(curvatures, sharpness)
    variances = diagonal(at.covs)
    growth = 1 + (largest(variances) * largest((F**2 * sharpness[:, None]).sum(-2))).sum()
    if "covs" in fields:
        smoothed = jnp.maximum(diagonal(fields["covs"]), 0)
        growth *= largest(jnp.where(variances > 0, variances / smoothed, 1)).max()
    return growth, sharpness
