"""Filtering, smoothing and sampling."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from probjax import lds
from probjax._core.arguments import count, one_of
from probjax._core.kernel import kernel
from probjax._numerics.linalg import matvec
from probjax._numerics.roots import triangular_root
from probjax._numerics.scan import split_varying
from probjax.lds import LDS, Belief, Filtered, Smoothed
from probjax.lds._model import over_steps
from probjax.lds._sampling import draw_chance
from probjax.lds._series import as_series, drifts, expected_readings
from probjax.nonlinear import _model
from probjax.nonlinear._angles import checked_angles, wrap
from probjax.nonlinear._closures import opening_closures
from probjax.nonlinear._linearize import METHODS
from probjax.nonlinear._model import evaluate, functions_of, linear_part
from probjax.nonlinear._recursion import Options, Problem, scan_defined
from probjax.nonlinear._tangents import run_filter

Method = Literal["extended", "unscented"]

_SYSTEM = {
    "model": _model.MODEL,
    "controls": _model.CONTROLS,
    "angles": _model.ANGLES,
    "state_angles": _model.ANGLES,
}
_SERIES = {**_SYSTEM, "observations": _model.OBSERVATIONS, "method": one_of(*METHODS)}


@opening_closures
@kernel(**_SERIES)
def filter(
    model: LDS,
    observations: Float[Array, "T m"],
    controls: Float[Array, "T k"] | None = None,
    *,
    method: Method = "extended",
    angles: Sequence[int] = (),
    state_angles: Sequence[int] = (),
) -> Filtered:
    """A Gaussian for p(s[t] | y[0], ..., y[t]) at every t, and the log-likelihood.

    Args:
        model: its `transition` and `emission` may each be a function of the state. Given
            controls and no control matrix, the first is called as `transition(state, control)`.
        observations: NaN marks a missing coordinate.
        controls: control t moves state t to t + 1.
        method: "extended" replaces each function by its tangent at the mean, and "unscented" by
            a regression on sigma points.
        angles, state_angles: the coordinates of an observation, and of a state, that are angles
            in radians.

    >>> model = LDS(3, 1, 1, 0, lambda state: state**2, 4)
    >>> round(filter(model, [11]).means.item(), 3)
    3.3
    """
    options = Options(method, checked_angles(model, angles, state_angles))
    record, total, remainder, root = run_filter(_problem(model, observations, controls), options)
    means, covs = record.means, record.updates.covs
    last = Belief(means[-1], covs[-1], triangular_root(lax.stop_gradient(root)), remainder)
    return Filtered(means, covs, total, last)


@opening_closures
@kernel(**_SERIES)
def log_likelihood(
    model: LDS,
    observations: Float[Array, "T m"],
    controls: Float[Array, "T k"] | None = None,
    *,
    method: Method = "extended",
    angles: Sequence[int] = (),
    state_angles: Sequence[int] = (),
) -> Float[Array, ""]:
    """The approximation to log p(y[0], ..., y[T-1]) that `filter` makes.

    >>> round(log_likelihood(LDS(0, 0.5, 1, 0, jnp.sin, 0.5), [0]).item(), 4)
    -0.9189
    """
    options = Options(method, checked_angles(model, angles, state_angles))
    return run_filter(_problem(model, observations, controls), options).log_likelihood


@opening_closures
@kernel(**_SERIES)
def smooth(
    model: LDS,
    observations: Float[Array, "T m"],
    controls: Float[Array, "T k"] | None = None,
    *,
    method: Method = "extended",
    angles: Sequence[int] = (),
    state_angles: Sequence[int] = (),
) -> Smoothed:
    """A Gaussian for p(s[t] | y[0], ..., y[T-1]) at every t. The arguments are those of `filter`.

    This is the Rauch-Tung-Striebel smoother of the linear model that the filter made on its way.

    >>> model = LDS(3, 1, 1, 0, lambda state: state**2, 4)
    >>> round(smooth(model, [float("nan"), 11]).means[0].item(), 3)
    3.3
    """
    options = Options(method, checked_angles(model, angles, state_angles))
    problem = _problem(model, observations, controls)
    record, total, _, _ = run_filter(problem, options)
    series, move, sense = problem.series, record.transition, record.emission
    # In deviations from the filtered means no large offset or whole turn is left.
    changes = record.updates.means
    deviations = LDS(
        initial_mean=-changes[0],
        initial_cov=series.cov,
        transition=move.matrix[:-1],
        transition_cov=(series.transition_cov + move.cov)[:-1],
        emission=sense.matrix,
        emission_cov=series.emission_cov + sense.cov,
        transition_offset=-changes[1:],
    )
    residuals = record.innovations - matvec(sense.matrix, changes)
    readings = jnp.where(jnp.isnan(observations), jnp.nan, residuals)
    track = inspect.unwrap(lds.smooth)(deviations, readings, None)
    means = wrap(record.means + track.means, options.angles.state)
    return track.replace(means=means, log_likelihood=total)


@opening_closures
@kernel(**_SYSTEM, num_steps=count(1))
def sample(
    key: PRNGKeyArray,
    model: LDS,
    num_steps: int,
    controls: Float[Array, "T k"] | None = None,
    *,
    angles: Sequence[int] = (),
    state_angles: Sequence[int] = (),
) -> tuple[Float[Array, "T n"], Float[Array, "T m"]]:
    """Draw a sequence of states, and an observation of each, with angles in [-pi, pi].

    >>> states, observations = sample(jax.random.key(0), LDS(0, 1, jnp.sin, 0.1, 1, 1), 50)
    >>> states.shape, observations.shape
    ((50, 1), (50, 1))
    """
    wrapped = checked_angles(model, angles, state_angles)
    functions, linear = functions_of(model), over_steps(linear_part(model), num_steps)
    m, n = linear.emission.shape[-2:]
    (start, noise, errors), pushes = draw_chance(key, linear, num_steps), drifts(linear, controls)
    varying, merge = split_varying(linear.transition, 2)

    def step(state: Array, inputs: Any) -> tuple[Array, Array]:
        (varying, control, push), state = inputs, wrap(state, wrapped.state)
        if functions.transition is None:
            return matvec(merge(varying), state) + push, state
        return evaluate("transition", functions.transition, n, control, state) + push, state

    pushes = noise if pushes is None else noise + pushes
    states = scan_defined(step, start, (varying, _function_controls(model, controls), pushes))
    readings = expected_readings(linear, states) + errors
    if functions.emission is not None:
        emit = functools.partial(evaluate, "emission", functions.emission, m, None)
        readings += jax.vmap(emit)(states)
    return states, wrap(readings, wrapped.observation)


def _problem(model: LDS, observations: Array, controls: Array | None) -> Problem:
    series = as_series(linear_part(model), observations, controls)
    return Problem(series, functions_of(model), _function_controls(model, controls))


def _function_controls(model: LDS, controls: Array | None) -> Array | None:
    if controls is None or not _model.function_takes_controls(model):
        return None
    # The last control moves nothing and may be padding, at which the function need not be finite.
    return controls.at[-1].set(controls[0])
