"""The E-step: how the two noises, given the readings, vary with the state and the controls.

Working with the noises rather than with products of states leaves nothing large to cancel.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probjax._core.pytree import Additive, Pytree
from probjax._numerics.linalg import columns, inner, sum_last
from probjax._numerics.packing import Window, sum_shards, sum_windows
from probjax._numerics.scan import entry, sum_chunks
from probjax.lds._adjoint import Spreads, Vectors
from probjax.lds._model import LDS, varying_fields
from probjax.lds._results import Request
from probjax.lds._series import as_series
from probjax.lds._smoother import run_smoother

_CHUNK_STEPS = 2048
_REQUEST = Request(frozenset({*Vectors._fields, "terms"}), frozenset(Spreads._fields))


class Regression(Pytree):
    """Weighted sums of expected products of a noise e and inputs z, whose first entry is 1.

    Attributes:
        inputs: of z z'.
        cross: of e z'.
        squares: of e e'.
    """

    inputs: Float[Array, "p p"]
    cross: Float[Array, "q p"]
    squares: Float[Array, "q q"]


class Statistics(Additive):
    """What `e_step` learns from data. Those of one model on several shards add up with `+`.

    States are measured from the model's `initial_mean`.

    Attributes:
        start: the first state against 1.
        log_likelihood: the total over the sequences.
        moves: the transition's noise against (1, state, control); None if its covariance varies.
        sensors: the emission's noise against (1, state); likewise.
    """

    start: Regression
    log_likelihood: Float[Array, ""]
    moves: Regression | None = None
    sensors: Regression | None = None


def expect(model: LDS, windows: Window, centre: Array, level: Array | int = 0) -> Statistics:
    """The statistics of windows of (observations, controls), with states measured from `centre`.

    `level` is taken from each step's log density.
    """
    return sum_shards(_expect, windows, model, centre, level)


def _expect(windows: Window, model: LDS, centre: Array, level: Array | int) -> Statistics:
    def statistics(window: Window) -> Statistics:
        return _statistics(model, _smooth(model, window), centre, level)

    if windows.cuts is not None or len(windows.weights) == 1:
        return sum_windows(statistics, windows)
    # Sequences of one length can share their covariances.
    batch = jax.vmap(functools.partial(_smooth, model))(windows)
    steps = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch._replace(summed=None))
    summed = jax.tree.map(lambda x: x.sum(0), batch.summed)
    return _statistics(model, steps._replace(summed=summed), centre, level)


class _Smoothed(NamedTuple):
    """The spreads are summed under each step's weights as a start, a move and a reading."""

    each: dict[str, Array]
    controls: Array | None
    step_weights: Float[Array, " T"]
    weights: Float[Array, "T 3"]
    summed: Any


def _smooth(model: LDS, window: Window) -> _Smoothed:
    observations, controls = window.rows
    if window.cuts is not None:
        model = model.replace(**{k: v[window.times] for k, v in varying_fields(model).items()})
    is_read = sum_last(lambda y: (~jnp.isnan(y)).astype(y.dtype), observations) > 0
    weights = jnp.stack([window.start_weights, window.move_weights, window.weights * is_read], 1)
    series = as_series(model, observations, controls)._replace(
        cuts=window.cuts, method=window.method
    )
    result, _ = run_smoother(series, _REQUEST, weights)
    return _Smoothed(result.each, controls, window.weights, weights, result.summed)


def _statistics(model: LDS, steps: _Smoothed, centre: Array, level: Array | int) -> Statistics:
    start, moves, sensors = (Spreads(**entry(steps.summed, i)) for i in range(3))
    at = slice(1, 1 + len(centre))

    def products(chunk: _Smoothed, is_new: Array) -> tuple[Regression, ...]:
        vectors = Vectors(*(columns(chunk.each[name]) for name in Vectors._fields))
        weights, states = columns(chunk.weights) * is_new, vectors.means - centre[:, None]
        controls = [] if chunk.controls is None else [columns(chunk.controls)]
        return (
            _products(weights[0], vectors.means - model.initial_mean[:, None]),
            _products(weights[1], vectors.move_slopes, states, *controls),
            _products(weights[2], vectors.sensor_slopes, states),
        )

    def noise(cov: Array, slopes: Regression, *spreads: Array) -> Regression | None:
        """A noise has the mean `cov` times its slope."""
        if cov.ndim > 2:
            return None
        covs, curvatures, couplings = spreads
        return Regression(
            slopes.inputs.at[at, at].add(covs),
            cov @ slopes.cross.at[:, at].add(-couplings),
            cov @ (slopes.squares - curvatures) @ cov + slopes.inputs[0, 0] * cov,
        )

    first, moved, read = sum_chunks(products, steps._replace(summed=None), _CHUNK_STEPS)
    terms = jnp.where(steps.step_weights > 0, steps.each["terms"] - level, 0)
    return Statistics(
        first.replace(squares=first.squares + start.covs),
        (steps.step_weights * terms).sum(),
        noise(model.transition_cov, moved, moves.covs, moves.move_curvatures, moves.move_couplings),
        noise(
            model.emission_cov,
            read,
            sensors.covs,
            sensors.sensor_curvatures,
            sensors.sensor_couplings,
        ),
    )


def _products(weights: Array, outputs: Array, *inputs: Array) -> Regression:
    rows, size = jnp.vstack([outputs, jnp.ones_like(weights), *inputs]), len(outputs)
    sums = inner(rows * weights, rows)
    return Regression(sums[size:, size:], sums[:size, size:], sums[:size, :size])
