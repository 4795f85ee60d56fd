"""The E-step: how the two noises, given the readings, vary with the state and the controls.

Working with the noises rather than with products of states leaves nothing large to cancel.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probjax._core.pytree import Additive, Pytree
from probjax._numerics.linalg import inner
from probjax._numerics.packing import Window, sum_windows
from probjax.lds._adjoint import Spreads, Vectors
from probjax.lds._model import LDS, over_steps, varying_fields
from probjax.lds._results import Request
from probjax.lds._series import as_series
from probjax.lds._smoother import run_smoother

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

    def statistics(window: Window) -> Statistics:
        return _statistics(model, window, centre, level)

    if windows.cuts is None and len(windows.weights) > 1:
        # Sequences of one length can share their covariances.
        return jax.tree.map(lambda x: x.sum(0), jax.vmap(statistics)(windows))
    return sum_windows(statistics, windows)


def _statistics(model: LDS, window: Window, centre: Array, level: Array | int) -> Statistics:
    observations, controls = window.rows
    if window.cuts is not None:
        model = model.replace(**{k: v[window.times] for k, v in varying_fields(model).items()})
    seen = ~jnp.isnan(observations)
    weights = window.start_weights, window.move_weights, window.weights * seen.any(1)
    series = as_series(over_steps(model, len(seen)), observations, controls)
    result, _ = run_smoother(series._replace(cuts=window.cuts), _REQUEST, jnp.stack(weights, 1))
    vectors = Vectors(*(result.each[name].T for name in Vectors._fields))
    start, moves, sensors = (
        Spreads(**{name: total[i] for name, total in result.summed.items()}) for i in range(3)
    )
    ones, states = jnp.ones_like(window.weights)[None], vectors.means - centre[:, None]

    def regression(
        w: Array, cov: Array, slopes: Array, extras: list[Array], spreads: tuple[Array, ...]
    ) -> Regression | None:
        if cov.ndim > 2:
            return None
        covs, curvatures, couplings = spreads
        inputs, at = jnp.vstack([ones, states, *extras]), slice(1, 1 + len(centre))
        return Regression(
            inner(inputs * w, inputs).at[at, at].add(covs),
            cov @ inner(slopes * w, inputs).at[:, at].add(-couplings),
            cov @ (inner(slopes * w, slopes) - curvatures) @ cov + w.sum() * cov,
        )

    errors = vectors.means - model.initial_mean[:, None]
    terms = result.each["terms"] - level
    return Statistics(
        Regression(
            weights[0].sum().reshape(1, 1),
            inner(errors, weights[0][None]),
            inner(errors * weights[0], errors) + start.covs,
        ),
        jnp.where(window.weights > 0, window.weights * terms, 0).sum(),
        regression(
            weights[1],
            model.transition_cov,
            vectors.move_slopes,
            [] if controls is None else [controls.T],
            (moves.covs, moves.move_curvatures, moves.move_couplings),
        ),
        regression(
            weights[2],
            model.emission_cov,
            vectors.sensor_slopes,
            [],
            (sensors.covs, sensors.sensor_curvatures, sensors.sensor_couplings),
        ),
    )
