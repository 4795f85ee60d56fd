"""The EM of a linear dynamical system, as the shared loop takes it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from probjax._numerics.em import Algorithm, Setup
from probjax._numerics.extrapolation import keeps_spread
from probjax._numerics.linalg import diagonal, unless_zero
from probjax._numerics.packing import Window, typical_log_density
from probjax.lds._coordinates import standardized
from probjax.lds._expectation import Statistics, expect
from probjax.lds._maximization import maximize
from probjax.lds._model import LDS, over_steps

# The fields being learned, and the mean state, from which the next sums are measured.
_Iterate = tuple[dict[str, Array], Array]


class _Problem(NamedTuple):
    given: LDS
    control_squares: Array
    has_vague_start: Array | None = None


def set_up(
    model: LDS, learn: frozenset[str], windows: Window, longest: int, controls: Array | None
) -> Setup:
    """`longest` is the number of steps that time-varying fields must cover."""
    level, size = typical_log_density(windows._replace(rows=windows.rows[0])), windows.weights.sum()
    squares = jnp.zeros(()) if controls is None else (controls**2).max((0, 1))
    problem = _Problem(over_steps(model, longest), squares)
    start = {name: getattr(model, name) for name in sorted(learn)}, model.initial_mean
    algorithm = Algorithm(_expect, _maximize, _scales, _repair, assemble=_assemble, join=_join)
    return Setup(algorithm, model, start, (windows, level), problem, size, level * size)


def with_vague_start(setup: Setup, is_wanted: Array) -> Setup:
    """`initial_cov` follows the covariance of the states over time. All else must be learned."""
    return setup._replace(problem=setup.problem._replace(has_vague_start=is_wanted))


def _assemble(given: LDS, iterate: _Iterate) -> LDS:
    return given.replace(**iterate[0])


def _join(first: _Problem, second: _Problem) -> _Problem:
    return first._replace(
        control_squares=jnp.maximum(first.control_squares, second.control_squares)
    )


def _expect(
    iterate: _Iterate, rows: tuple[Window, Array], problem: _Problem
) -> tuple[Statistics, Array]:
    model, centre = _assemble(problem.given, iterate), lax.stop_gradient(iterate[1])
    stats = expect(model, rows[0], centre, rows[1])
    return stats, stats.log_likelihood


def _maximize(iterate: _Iterate, stats: Statistics, problem: _Problem) -> _Iterate:
    model, centre = _assemble(problem.given, iterate), lax.stop_gradient(iterate[1])
    fields = maximize(model, stats, centre, frozenset(iterate[0]), problem.given)
    if regression := stats.sensors or stats.moves:
        sums = lax.stop_gradient(regression.inputs[0])
        centre += sums[1 : 1 + len(centre)] * unless_zero(jnp.reciprocal, sums[0])
        if problem.has_vague_start is not None:
            return standardized(fields, centre, regression.inputs, problem.has_vague_start)
    return fields, centre


def _scales(iterate: _Iterate, problem: _Problem) -> _Iterate:
    """Each variable's unit is the spread that noise gives it within a few steps."""
    model = _assemble(problem.given, iterate)
    F, Q, H, R = (
        jnp.abs(x).reshape(-1, *x.shape[-2:]).max(0)
        for x in (model.transition, model.transition_cov, model.emission, model.emission_cov)
    )

    def first_positive(*variances: Array) -> Array:
        return jnp.sqrt(jnp.select([x > 0 for x in variances], list(variances), 1))

    state = first_positive(diagonal(Q), F**2 @ diagonal(Q), diagonal(model.initial_cov))
    start = first_positive(diagonal(model.initial_cov) + state**2)
    sensor = first_positive(diagonal(R) + H**2 @ state**2)
    noise = first_positive(diagonal(R), sensor**2)
    scales = {
        "initial_mean": start,
        "initial_cov": jnp.outer(start, start),
        "transition": state[:, None] / state,
        "transition_cov": jnp.outer(state, state),
        "transition_offset": state,
        "emission": sensor[:, None] / state,
        "emission_cov": jnp.outer(noise, noise),
        "emission_offset": sensor,
    }
    if "control" in iterate[0]:
        scales["control"] = state[:, None] / first_positive(problem.control_squares)
    return {name: scales[name] for name in iterate[0]}, jnp.abs(iterate[1]) + state


def _repair(iterate: _Iterate, latest: _Iterate) -> tuple[_Iterate, Array]:
    names = sorted(iterate[0].keys() & {"initial_cov", "transition_cov", "emission_cov"})
    kept = [keeps_spread(iterate[0][name], latest[0][name]) for name in names]
    return iterate, jnp.array(kept, bool).all()
