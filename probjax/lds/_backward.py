"""The backward pass of the smoother, in the filter's blocks. `_smoother` differentiates it.

Every block takes the quick adjoint form. Those where it lost digits, as after a vague prior or a
long gap, are then done again in whitened coordinates.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import all_in_batch, any_in_batch, select
from probjax._numerics.compensated import accumulate, corrected
from probjax._numerics.linalg import diagonal, dot, repeated
from probjax._numerics.roots import psd_root
from probjax._numerics.scan import entry, scan_some, split_varying, stacked_zeros, with_entry
from probjax.lds import _whitened
from probjax.lds._adjoint import Adjoint, Spreads, Stretch, Vectors, adjoints, hindsight
from probjax.lds._recursion import (
    SETTLED_ROUNDINGS,
    Pass,
    blocks_of,
    recent,
    split_matrices,
)
from probjax.lds._series import Series

# The adjoint form stands if it magnifies rounding errors by at most this much.
_MAX_GROWTH = 2000
_CAN_CANCEL = frozenset({"means", "covs", "move_couplings", "sensor_couplings"})


class Request(NamedTuple):
    """The fields of `Vectors` and `Spreads` to keep for each step, and those of `Spreads` to sum
    over the steps, once for each column of a table of weights."""

    each: frozenset[str]
    summed: frozenset[str] = frozenset()


class Hindsight(NamedTuple):
    """What was requested, and the adjoint of the first state."""

    each: dict[str, Array]
    summed: dict[str, Array]
    slope: Array
    curvature: Array


class _Later(NamedTuple):
    """What a block is told by the one after it."""

    adjoint: Adjoint
    settled: Array
    sharpness: Array  # the size of the curvatures whose rounding errors are still present


def backward(series: Series, filtered: Pass, request: Request, weights: Array | None) -> Hindsight:
    blocks, (length, m), n = blocks_of(series), series.readings.shape, len(series.mean)
    varying, merge = split_varying((series.transition, series.emission), (2, 2))
    can_cancel = _CAN_CANCEL & (request.each | request.summed)

    def block(state: tuple[_Later, Any], index: Array) -> tuple[Any, Any]:
        (later, results), count = state, blocks.span(index)[1]
        reused = all_in_batch(blocks.read(filtered.reused, index).all())
        # The smoothed covariances take the place of the filtered ones.
        steps = filtered.steps._replace(covs=results[0].get("covs", filtered.steps.covs))
        last_cov = steps.covs[blocks.span(index)[0] + count - 1]

        def run(steady: bool) -> tuple[_Later, Array, Any]:
            matrices, at, cuts = blocks.read((varying, steps, series.cuts), index)
            F, H = merge(matrices)
            if steady:
                at = at._replace(covs=last_cov, gains=at.gains[0], precisions=at.precisions[0])
            stretch = Stretch(F, H, at, cuts)
            scan_back = functools.partial(scan_some, count=count, reverse=True)
            adjoint, following = adjoints(scan_back, later.adjoint, stretch, steady=steady)
            fields = hindsight(following, stretch)
            wanted = {name: fields[name] for name in request.each | request.summed}
            has_cancelled, sharpness = _has_cancelled(later, stretch, following, wanted, count)
            lossy = any_in_batch(has_cancelled) if can_cancel else jnp.array(False)
            settled = reused
            if not steady:
                settled &= _has_settled(recent(following.curvature, jnp.int32(0))[0])
                settled &= cuts is None or ~cuts.any()
            sums = _weighted_sums(fields, request, blocks.read(weights, index), count)
            sums = {k: jnp.where(lossy & (k in can_cancel), 0, v) for k, v in sums.items()}
            each = {k: fields[k] for k in request.each}
            each |= {k: repeated(each[k], blocks.size) for k in each.keys() & Spreads._fields}
            return _Later(adjoint, settled, jnp.where(lossy, sharpness, 0)), lossy, (each, sums)

        if blocks.number > 1 and not varying:
            steady = reused & all_in_batch(later.settled)
            earlier, lossy, parts = lax.cond(steady, lambda: run(True), lambda: run(False))
        else:
            earlier, lossy, parts = run(False)
        return (earlier, _store(series, results, parts, index)), (lossy, later.adjoint, last_cov)

    def zeros(*shape: int) -> Array:
        return jnp.zeros(shape, series.mean.dtype)

    shapes = Vectors((n,), (n,), (m,))._asdict()
    shapes |= Spreads((n, n), (n, n), (n, n), (m, m), (m, n))._asdict()
    each = {
        k: filtered.steps.covs if k == "covs" else zeros(length, *shapes[k]) for k in request.each
    }
    columns = 0 if weights is None else weights.shape[1]
    sums = {name: (zeros(columns, *shapes[name]),) * 2 for name in request.summed}
    last = _Later(Adjoint(zeros(n), zeros(n, n)), jnp.array(False), zeros(n))
    (first, results), ends = lax.scan(
        block, (last, (each, sums)), jnp.arange(blocks.number, dtype=jnp.int32), reverse=True
    )
    if can_cancel:
        kept = Request(request.each & can_cancel, request.summed & can_cancel)
        results = _redo(series, filtered.steps.means, kept, weights, ends, results)
    each, sums = results
    return Hindsight(each, {k: corrected(*v) for k, v in sums.items()}, *first.adjoint)


def _has_settled(curvatures: Array) -> Array:
    sizes = jnp.sqrt(jnp.abs(diagonal(curvatures[0])))
    slack = 2 * SETTLED_ROUNDINGS * jnp.finfo(sizes.dtype).eps * jnp.outer(sizes, sizes)
    return (jnp.abs(curvatures - curvatures[0]) <= slack).all()


def _has_cancelled(
    later: _Later, stretch: Stretch, following: Adjoint, fields: dict[str, Array], count: Array
) -> tuple[Array, Array]:
    """Whether P N P, and P less that, may have magnified rounding too much; and N's size."""

    def largest(rows: Array) -> Array:
        if rows.ndim == 1:
            return rows
        return jnp.where(jnp.arange(len(rows))[:, None] < count, rows, 0).max(0)

    F, _, at, _ = stretch
    curvatures = largest(jnp.abs(diagonal(following.curvature)))
    sharpness = jnp.maximum(curvatures, later.sharpness)
    variances = diagonal(at.covs)
    growth = 1 + (largest(variances) * largest((F**2 * sharpness[:, None]).sum(-2))).sum()
    if "covs" in fields:
        smoothed = jnp.maximum(diagonal(fields["covs"]), 0)
        growth *= largest(jnp.where(variances > 0, variances / smoothed, 1)).max()
    return growth > _MAX_GROWTH, sharpness


def _weighted_sums(
    fields: dict[str, Array], request: Request, weights: Any, count: Array
) -> dict[str, Array]:
    def weighted_sum(matrices: Array) -> Array:
        own = jnp.where(jnp.arange(len(weights))[:, None] < count, weights, 0)
        if matrices.ndim == 2:
            return own.sum(0)[:, None, None] * matrices
        return dot(own.T, matrices.reshape(len(own), -1)).reshape(-1, *matrices.shape[1:])

    return {name: weighted_sum(fields[name]) for name in request.summed}


def _store(series: Series, results: Any, parts: Any, index: Array) -> Any:
    (each, sums), (rows, terms) = results, parts
    written = blocks_of(series).write({name: each[name] for name in rows}, rows, index)
    return each | written, sums | {name: accumulate(sums[name], terms[name]) for name in terms}


def _redo(
    series: Series,
    means: Array,
    request: Request,
    weights: Array | None,
    ends: tuple[Array, Adjoint, Array],
    results: Any,
) -> Any:
    """Smooth the `lossy` blocks in whitened coordinates, keeping one block's links at a time.

    A first sweep finds where each block of a run starts, and a second goes back through them.
    Both are one loop: where a root is singular, only the same code gives the same coordinates.
    """
    blocks, prior = blocks_of(series), _whitened.prior_prediction(series)
    varying, merge = split_matrices(series)
    lossy, later_adjoints, last_covs = ends
    inputs = varying, means, (series.readings, series.drifts, series.cuts)
    follows, precedes = jnp.append(False, lossy[:-1]), jnp.append(lossy[1:], False)

    def link(state: _whitened.Prediction, inputs: Any) -> tuple[Any, _whitened.Link]:
        return _whitened.link_step(state, prior, merge(inputs[0]), *inputs[1:])

    def smooth(z: _whitened.Whitened, inputs: Any) -> tuple[Any, dict[str, Array]]:
        z, (mean, spreads) = _whitened.smooth_step(z, merge(inputs[0]), *inputs[1:])
        fields = spreads._asdict() | {"means": mean}
        return z, {name: fields[name] for name in request.each | request.summed}

    def start_of_run(index: Array) -> _whitened.Prediction:
        before = jnp.maximum(blocks.span(index)[0] - 1, 0)
        (matrices, mean, (_, drift, cut)), cov = entry(inputs, before), last_covs[index - 1]
        state = _whitened.prediction(mean, psd_root(cov), merge(matrices), drift)
        return select((index == 0) | (False if cut is None else cut), prior, state)

    def visit(turn: Array, state: Any) -> Any:
        starts, z, results = state
        is_back = schedule[turn] >= blocks.number
        index = jnp.where(is_back, 2 * blocks.number - 1 - schedule[turn], schedule[turn])
        count, window = blocks.span(index)[1], blocks.read(inputs, index)
        start = select(follows[index], entry(starts, index), start_of_run(index))
        end, links = scan_some(link, start, window, count)
        starts = with_entry(starts, end, index + 1)

        # The first sweep runs no steps back. The second overwrites the zeros that it stores.
        matrices, root, (_, _, cut) = entry((window[0], links.root, window[2]), count - 1)
        F = merge(matrices).transition * (1 if cut is None else ~cut)
        z = select(
            precedes[index], z, _whitened.from_adjoint(*entry(later_adjoints, index), root, F)
        )
        count = jnp.where(is_back, count, 0)
        z, fields = scan_some(smooth, z, (window[0], links, window[1]), count, reverse=True)
        sums = _weighted_sums(fields, request, blocks.read(weights, index), count)
        each = {name: fields[name] for name in request.each}
        return starts, z, _store(series, results, (each, sums), index)

    turns = jnp.concatenate([lossy & precedes, lossy[::-1]])
    schedule = jnp.flatnonzero(turns, size=len(turns)).astype(jnp.int32)
    starts = stacked_zeros(prior, blocks.number + 1)
    z = _whitened.Whitened(series.mean, series.root, series.root)
    return lax.fori_loop(0, turns.sum(), visit, (starts, z, results))[2]
