"""A mixture's EM, as the shared loop takes it."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import update_if
from probjax._numerics.em import Algorithm, Setup
from probjax._numerics.scan import sum_chunks
from probjax.gmm._expectation import expect
from probjax.gmm._maximization import Constraints, maximize
from probjax.gmm._model import GMM, Points, Statistics, overall_moments, scales, variances
from probjax.gmm._scores import chunk_size, is_complete


class _Problem(NamedTuple):
    units: Array
    ridge: Array
    start: GMM
    has_column: Array


def set_up(model: GMM, points: Points, ridge: float | Array, constraints: Constraints) -> Setup:
    # Likelihoods per standard deviation are small numbers in any unit, so small gains show.
    _, overall = lax.stop_gradient(overall_moments(model.weights, model.means, variances(model)))
    units = jnp.sqrt(overall)
    complete = is_complete(points.x)
    weights = jnp.ones_like(points.x[:, 0]) if points.weights is None else points.weights
    everywhere = jnp.full_like(units, weights.sum())
    seen = update_if(~complete, lambda: points._replace(weights=weights).summed(_seen), everywhere)
    algorithm = Algorithm(
        _expect,
        functools.partial(_maximize, constraints),
        lambda model, _: scales(model),
        ascends=lambda problem: problem.ridge == 0,
        assemble=lambda _, model: model,
        join=lambda first, second: first._replace(has_column=first.has_column | second.has_column),
    )
    problem = _Problem(units, jnp.asarray(ridge), model, seen > 0)
    shift = -seen @ jnp.log(units)
    return Setup(algorithm, model, model, (points, complete), problem, weights.sum(), shift)


def require_every_column(problem: _Problem) -> None:
    if not problem.has_column.all():
        column = int(problem.has_column.argmin())
        raise ValueError(f"x must have a value in every column, but no batch has one in {column}")


def _seen(points: Points) -> Array:
    """The weight that each column has."""

    def count(chunk: Points, is_new: Array) -> Array:
        return (is_new * chunk.weights) @ ~jnp.isnan(chunk.x)  # pyright: ignore

    return sum_chunks(count, points, chunk_size(points.x.shape[1]))


def summed_statistics(model: GMM, points: Points, *options: Array) -> Statistics:
    """`expect`, on each device's own points."""
    return points.summed(lambda own, model, *options: expect(model, own, *options), model, *options)


def _expect(model: GMM, rows: tuple[Points, Array], problem: _Problem) -> tuple[Statistics, Array]:
    stats = summed_statistics(model, *rows, problem.units)
    return stats, stats.log_likelihood


def _maximize(constraints: Constraints, model: GMM, stats: Statistics, problem: _Problem) -> GMM:
    return maximize(model, stats, problem.ridge, constraints, problem.start)
