"""The filter with its derivative, which follows the covariance form as in `lds._tangents`.

The rule is on the whole pass: jax 0.11 forgets a rule inside a loop after one derivative.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax._core.kernel import full_precision
from probjax._numerics.linalg import sandwich
from probjax._numerics.scan import split_varying
from probjax.lds._tangents import update_tangent
from probjax.nonlinear._recursion import (
    Options,
    Pass,
    Problem,
    Record,
    forward,
    linear_emission,
    linear_transition,
    link,
    scan_defined,
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@full_precision
def run_filter(problem: Problem, options: Options) -> Pass:
    return forward(problem, options)


@run_filter.defjvp
@full_precision
def _(options: Options, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Pass, Pass]:
    ((series, functions, controls),), ((d, d_functions, d_controls),) = primals, tangents
    result = run_filter(*primals, options)
    matrices = series.transition, series.emission
    d_matrices = d.transition, d.transition_cov, d.emission, d.emission_cov
    varying, merge = split_varying((matrices, d_matrices), (2,) * 6)

    def step(d_belief: tuple[Array, Array], inputs: Any) -> tuple[Any, Record]:
        varying, at, seen, control, d_reading, d_drift, d_control = inputs
        (F, H), (dF, dQ, dH, dR) = merge(varying)

        def expect(*arguments: Any) -> Any:
            affine = linear_emission(options, seen, *arguments)
            return affine.value + affine.shift, link(affine)

        def advance(control: Array | None, function: Any, F: Array, mean: Array, cov: Array) -> Any:
            affine = linear_transition(options, control, function, F, mean, cov)
            move = link(affine)
            return affine.value + affine.shift, sandwich(move.matrix, cov) + move.cov, move

        _, (d_expected, d_sense) = jax.jvp(
            expect, (functions.emission, H, *at.predicted), (d_functions.emission, dH, *d_belief)
        )
        d_innovation = jnp.where(seen, d_reading - d_expected, 0)
        # The update is that of a linear model, in deviations from the predicted mean.
        d_prior = jnp.zeros_like(at.means), d_belief[1]
        d_update = update_tangent(
            at.updates, at.emission.matrix, *d_prior, d_sense.matrix, dR + d_sense.cov, d_innovation
        )
        d_mean = d_belief[0] + d_update.means
        _, (d_moved, d_cov, d_move) = jax.jvp(
            advance,
            (control, functions.transition, F, at.means, at.updates.covs),
            (d_control, d_functions.transition, dF, d_mean, d_update.covs),
        )
        d_next = d_moved if d_drift is None else d_moved + d_drift
        d_at = Record(d_belief, d_sense, d_innovation, d_update, d_mean, d_move)
        return (d_next, d_cov + dQ), d_at

    seen = ~jnp.isnan(series.readings)
    inputs = varying, result.record, seen, controls, d.readings, d.drifts, d_controls
    d_record = scan_defined(step, (d.mean, d.cov), inputs)
    return result, Pass(d_record, d_record.updates.terms.sum(), *map(jnp.zeros_like, result[2:]))
