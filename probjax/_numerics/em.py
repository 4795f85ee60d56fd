"""The expectation-maximisation loop of every model."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float, Int

from probjax._core.progress import ProgressBar
from probjax._core.pytree import Pytree
from probjax._numerics.fixed_point import fixed_point, known_value, solve_contraction

M = TypeVar("M")

# The derivative's series shrinks at EM's own rate, but is summed to full precision.
_MAX_DERIVATIVE_TERMS = 20_000


class Fit(Pytree, Generic[M]):
    """The result of EM.

    Attributes:
        model: the fitted model.
        log_likelihood: the total over the data, under `model`.
        history: entry i is the log-likelihood after i iterations. From `num_iters` on it repeats.
        num_iters: the number of iterations made.
        converged: whether the last iteration gained at most `tol` per observation.
    """

    model: M
    log_likelihood: Float[Array, ""]
    history: Float[Array, " max_iters+1"]
    num_iters: Int[Array, ""]
    converged: Bool[Array, ""]


class Algorithm(NamedTuple):
    """One kind of EM. The functions close over nothing traced: all that is in `data`.

    Attributes:
        step: (model, data) -> (the next model, the log-likelihood of `model`).
        scales: model -> the natural size of each of its entries, which makes the derivative's
            stopping rule free of units.
    """

    step: Callable[[Any, Any], tuple[Any, Array]]
    scales: Callable[[Any], Any]


def run_em(
    algorithm: Algorithm,
    model: M,
    data: Any,
    num_observations: Array,
    max_iters: int,
    tol: Array | float,
    progress: bool = False,
) -> Fit[M]:
    """Iterate from `model`, and differentiate the result as a fixed point.

    A literal `tol=0` asks for a number of steps rather than a fixed point, so those steps are
    what is differentiated.
    """
    bar = ProgressBar("EM", max_iters + 1) if progress else None
    if not isinstance(tol, jax.Array) and tol == 0:
        return _fixed_steps(algorithm, model, data, max_iters, bar)
    min_gain = jnp.where(tol > 0, tol * num_observations, -jnp.inf)
    fit = _iterate(algorithm, *lax.stop_gradient((model, data, min_gain)), max_iters, bar)
    if bar:
        bar.close(fit.num_iters)
    solve = functools.partial(_solve_tangent, algorithm)
    model = fixed_point(lambda m, d: algorithm.step(m, d)[0], solve, fit.model, data)
    total = known_value(lambda pair: algorithm.step(*pair)[1], fit.log_likelihood, (model, data))
    history = jnp.where(jnp.arange(max_iters + 1) < fit.num_iters, fit.history, total)
    return Fit(model, total, history, fit.num_iters, fit.converged)


def _fixed_steps(
    algorithm: Algorithm, model: M, data: Any, num_steps: int, bar: ProgressBar | None
) -> Fit[M]:
    def iterate(models: tuple[M, M], _: None) -> tuple[tuple[M, M], Array]:
        following, total = jax.checkpoint(algorithm.step)(models[1], data)
        if bar:
            bar.tick()
        return (models[1], following), total

    (model, _), history = lax.scan(iterate, (model, model), length=num_steps + 1)
    if bar:
        bar.close(history[-1])
    return Fit(model, history[-1], history, jnp.int32(num_steps), jnp.array(False))


def _iterate(
    algorithm: Algorithm,
    model: M,
    data: Any,
    min_gain: Array,
    max_iters: int,
    bar: ProgressBar | None,
) -> Fit[M]:
    def iterate(state: tuple[Fit[M], M]) -> tuple[Fit[M], M]:
        last, candidate = state
        following, total = algorithm.step(candidate, data)
        converged = (total - last.log_likelihood <= min_gain) & jnp.isfinite(total)
        if bar:
            bar.tick()
        step = last.num_iters + 1
        return Fit(candidate, total, last.history.at[step].set(total), step, converged), following

    def unfinished(state: tuple[Fit[M], M]) -> Array:
        fit = state[0]
        return ~fit.converged & ~jnp.isnan(fit.log_likelihood) & (fit.num_iters < max_iters)

    history = jnp.full(max_iters + 1, -jnp.inf, min_gain.dtype)
    start = Fit(model, history[0], history, jnp.int32(-1), jnp.array(False))
    return lax.while_loop(unfinished, iterate, (start, model))[0]


def _solve_tangent(
    algorithm: Algorithm, jacobian: Callable[[M], M], pushed: M, model: M, _: Any
) -> M:
    scales, unravel = ravel_pytree(lax.stop_gradient(algorithm.scales(model)))

    def apply(flat: Array) -> Array:
        return ravel_pytree(jacobian(unravel(flat * scales)))[0] / scales

    b = ravel_pytree(pushed)[0] / scales
    return unravel(solve_contraction(apply, b, _MAX_DERIVATIVE_TERMS) * scales)
