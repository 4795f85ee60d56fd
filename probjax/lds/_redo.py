"""The smoother's second attempt at the blocks where the adjoint form lost digits."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import select
from probjax._numerics.roots import psd_root
from probjax._numerics.scan import entry, scan_some, stacked_zeros, with_entry
from probjax.lds import _whitened
from probjax.lds._adjoint import Adjoint
from probjax.lds._recursion import (
    blocks_of,
    split_matrices,
)
from probjax.lds._results import Request, store, weighted_sums
from probjax.lds._series import Series


def redo(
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
        z, (mean, spreads) = _whitened.smooth_step(z, merge(inputs[0]), inputs[1])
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
        z, fields = scan_some(smooth, z, (window[0], links), count, reverse=True)
        sums = weighted_sums(fields, request, blocks.read(weights, index), count)
        each = {name: fields[name] for name in request.each}
        return starts, z, store(series, results, (each, sums), index)

    turns = jnp.concatenate([lossy & precedes, lossy[::-1]])
    schedule = jnp.flatnonzero(turns, size=len(turns)).astype(jnp.int32)
    starts = stacked_zeros(prior, blocks.number + 1)
    z = _whitened.Whitened(series.mean, series.root, series.root)
    return lax.fori_loop(0, turns.sum(), visit, (starts, z, results))[2]
