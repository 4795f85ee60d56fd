"""The forward pass: linearise, and take the Kalman step. `_tangents` differentiates it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._core.batching import select
from probjax._numerics.compensated import add_small
from probjax._numerics.linalg import gram, matvec
from probjax._numerics.roots import triangular_root
from probjax._numerics.scan import scan
from probjax._numerics.sensing import Sensors, condition
from probjax.lds._recursion import (
    DIFFERENTIABLE,
    Steps,
    collect_steps,
    log_densities,
    split_matrices,
)
from probjax.lds._series import Series
from probjax.lds._step import Mean, condition_mean, propagate, propagate_mean
from probjax.nonlinear._angles import Angles, wrap
from probjax.nonlinear._linearize import METHODS, Affine, exact
from probjax.nonlinear._model import Functions, evaluate


class Problem(NamedTuple):
    """The data with the model's linear part, its functions, and the controls that they take."""

    series: Series
    functions: Functions
    controls: Float[Array, "T k"] | None


class Options(NamedTuple):
    method: str
    angles: Angles


class Link(NamedTuple):
    """How deviations pass through a linearised function, and the covariance that it adds."""

    matrix: Float[Array, "*T D n"]
    cov: Float[Array, "*T D D"]


def link(affine: Affine) -> Link:
    return Link(affine.matrix, gram(affine.misfit))


class Record(NamedTuple):
    """What the filter found at each step.

    Attributes:
        predicted: the mean and covariance before the observation.
        innovations: the readings less their predictions, wrapped, and zero where missing.
        updates: the Kalman update, whose `means` are the changes that it made to the mean.
        means: the filtered means.
    """

    predicted: tuple[Float[Array, "T n"], Float[Array, "T n n"]]
    emission: Link
    innovations: Float[Array, "T m"]
    updates: Steps
    means: Float[Array, "T n"]
    transition: Link


class Pass(NamedTuple):
    record: Record
    log_likelihood: Float[Array, ""]
    last_remainder: Float[Array, " n"]
    last_root: Float[Array, "n+m n"]


def forward(problem: Problem, options: Options) -> Pass:
    series, functions, controls = problem
    seen = ~jnp.isnan(series.readings)
    varying, merge = split_matrices(series)

    def step(belief: tuple[Mean, Array], inputs: Any) -> tuple[Any, Any]:
        (mean, root), (varying, seen, reading, drift, control) = belief, inputs
        sensors, matrix, noise_root = merge(varying)
        predicted = mean.value, gram(root)

        sense = linear_emission(options, seen, functions.emission, sensors.matrix, *predicted)
        surprise = wrap(reading - sense.value - sense.shift, options.angles.observation)
        innovation = jnp.where(seen, surprise - matvec(sense.matrix, mean.remainder), 0)
        root, gain = condition(root, _with_misfit(sensors, sense), seen)
        parts = matvec(gain.unmix, innovation)
        mean = condition_mean(mean, gain.responses, parts)
        mean = mean._replace(value=wrap(mean.value, options.angles.state))

        filtered = mean.value, gram(root)
        move = linear_transition(options, control, functions.transition, matrix, *filtered)
        if functions.transition is None:
            next_mean = propagate_mean(mean, matrix, drift)
        else:
            rest = move.shift + matvec(move.matrix, mean.remainder)
            next_mean = Mean(*add_small(move.value, rest if drift is None else rest + drift))
        next_root = propagate(root, move.matrix, jnp.vstack([noise_root, move.misfit]))
        outputs = predicted, link(sense), innovation, gain, parts, mean, root, link(move)
        return (next_mean, next_root), outputs

    start = Mean(series.mean, series.remainder), series.root
    predicted, sense, innovations, gains, parts, means, roots, move = scan_defined(
        step, start, (varying, seen, series.readings, series.drifts, controls)
    )
    sensors = merge(varying).sensors._replace(matrix=sense.matrix)
    known = jnp.where(seen, series.readings, 0)
    terms = log_densities(sensors, gains, parts, known, means.value, seen)
    updates = collect_steps(
        DIFFERENTIABLE, matvec(gains.responses, parts), roots, gains, parts, terms
    )
    record = Record(predicted, sense, innovations, updates, means.value, move)
    return Pass(record, terms.sum(), means.remainder[-1], roots[-1])


def linear_emission(
    options: Options, seen: Array, function: Any, matrix: Array, mean: Array, cov: Array
) -> Affine:
    """The emission over a belief. It is zero for missing sensors, where it need not be finite."""
    if function is None:
        return exact(matvec(matrix, mean), matrix)
    inputs = function, mean, cov
    function, mean, cov = select(seen.any(), inputs, lax.stop_gradient(inputs))
    at = functools.partial(evaluate, "emission", function, len(matrix), None)
    value, shift, matrix, misfit = METHODS[options.method](
        at, mean, cov, options.angles.observation
    )
    value, shift, columns, misfit = (
        jnp.where(seen, x, 0) for x in (value, shift, matrix.T, misfit)
    )
    return Affine(value, shift, columns.T, misfit)


def linear_transition(
    options: Options, control: Array | None, function: Any, matrix: Array, mean: Array, cov: Array
) -> Affine:
    """The transition over a belief."""
    if function is None:
        return exact(matvec(matrix, mean), matrix)
    at = functools.partial(evaluate, "transition", function, len(matrix), control)
    return METHODS[options.method](at, mean, cov, options.angles.state)


def scan_defined(step: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any) -> Any:
    """`scan`, padded with the first step's inputs: at zeros a function need not be finite."""
    first = jax.tree.map(lambda x: x[0], xs)
    is_given = jnp.ones(len(jax.tree.leaves(xs)[0]), bool)
    return scan(lambda carry, x: step(carry, select(x[0], x[1], first)), init, (is_given, xs))


def _with_misfit(sensors: Sensors, sense: Affine) -> Sensors:
    noise_root = sensors.noise_root
    if len(sense.misfit):
        noise_root = triangular_root(jnp.vstack([noise_root, sense.misfit]), hot=True)
    return Sensors(sense.matrix, noise_root, sensors.exact)
