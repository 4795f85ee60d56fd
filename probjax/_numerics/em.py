"""The expectation-maximisation loop of every model."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from probjax._core.batching import select
from probjax._core.progress import ProgressBar
from probjax._core.pytree import Pytree
from probjax._numerics import extrapolation
from probjax._numerics.fixed_point import fixed_point, known_value, solve_contraction

M = TypeVar("M")
N = TypeVar("N")

# The derivative's series shrinks at EM's own rate, but is summed to full precision.
_MAX_DERIVATIVE_TERMS = 20_000
# For an EM slow enough to be extrapolated, it is quicker to form and solve the system.
_MAX_DIRECT_SIZE = 4096
# Restarts are compared after a short run; only the best is then taken to `tol`.
_TRIAL_ITERS, _TRIAL_TOL = 50, 2e-4
# Extrapolated EM gains in bursts, so it is judged by its mean gain over this many iterations.
_JUDGED_ITERS = 24
_TOTAL_ROUNDINGS = 2

ADVICE = "raise max_iters or tol, or start elsewhere if the log-likelihood is not finite"


class Fit(Pytree, Generic[M]):
    """The result of EM.

    Attributes:
        model: the fitted model.
        log_likelihood: the total over the data, under `model`.
        history: entry i is the log-likelihood after i iterations. From `num_iters` on it repeats.
        num_iters: the number of iterations made.
        converged: whether the last iterations gained at most `tol` per observation.
    """

    model: M
    log_likelihood: Float[Array, ""]
    history: Float[Array, " max_iters+1"]
    num_iters: Int[Array, ""]
    converged: Bool[Array, ""]

    def with_model(self, model: N) -> "Fit[N]":
        return Fit(model, self.log_likelihood, self.history, self.num_iters, self.converged)

    def shifted(self, nats: Array) -> "Fit[M]":
        """The same fit with `nats` added to its log-likelihoods."""
        return self.replace(log_likelihood=self.log_likelihood + nats, history=self.history + nats)


class Algorithm(NamedTuple):
    """One kind of EM. The functions close over nothing traced: all that is in `data`.

    Attributes:
        step: (model, data) -> (the next model, the log-likelihood of `model`).
        scales: (model, data) -> the natural size of each entry of the model, which frees
            extrapolation and the derivative from units.
        repair: (an extrapolated model, the latest iterate) -> (a model near the first, whether it
            is valid). Only an EM that has it is extrapolated.
        ascends: data -> whether it is the likelihood itself that rises, and not a penalised one.
    """

    step: Callable[[Any, Any], tuple[Any, Array]]
    scales: Callable[[Any, Any], Any]
    repair: Callable[[Any, Any], tuple[Any, Array]] | None = None
    ascends: Callable[[Any], Array | bool] = lambda data: True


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
    fixed = lax.stop_gradient((model, data, num_observations, jnp.asarray(tol)))
    fit = _iterate(algorithm, *fixed, max_iters, bar)
    if bar:
        bar.close(fit.num_iters)
    solve = functools.partial(_solve_tangent, algorithm)
    model = fixed_point(lambda m, d: algorithm.step(m, d)[0], solve, fit.model, data)
    total = known_value(lambda pair: algorithm.step(*pair)[1], fit.log_likelihood, (model, data))
    history = jnp.where(jnp.arange(max_iters + 1) < fit.num_iters, fit.history, total)
    return Fit(model, total, history, fit.num_iters, fit.converged)


def best_start(
    key: PRNGKeyArray,
    restarts: int,
    start: Callable[[PRNGKeyArray], M],
    run: Callable[[M, Any, int, float], Fit[M]],
    data: Any,
) -> M:
    """The best model after a short `run(start(key), data, max_iters, tol)` for several keys."""

    def trial(key: PRNGKeyArray) -> tuple[M, Array]:
        result = run(start(key), lax.stop_gradient(data), _TRIAL_ITERS, _TRIAL_TOL)
        return result.model, result.log_likelihood

    models, totals = lax.map(trial, jax.random.split(key, restarts))
    return jax.tree.map(lambda leaf: leaf[jnp.nanargmax(totals)], models)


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


class _State(NamedTuple):
    fit: Fit
    candidate: Any
    cycle: Any
    finished: Array


def _iterate(
    algorithm: Algorithm,
    model: M,
    data: Any,
    size: Array,
    tol: Array,
    max_iters: int,
    bar: ProgressBar | None,
) -> Fit[M]:
    def iterate(state: _State) -> _State:
        last, tried, cycle, _ = state
        following, total = algorithm.step(tried, data)
        step, is_finite = last.num_iters + 1, jnp.isfinite(total)
        rounding = _TOTAL_ROUNDINGS * jnp.finfo(total.dtype).eps * (jnp.abs(total) + size)
        has_risen = is_finite & (total >= last.log_likelihood - rounding)
        is_on_path = jnp.array(True)
        if algorithm.repair is not None:
            cycle, following, is_on_path = extrapolation.advance(
                cycle, following, has_risen, algorithm.scales(tried, data), algorithm.repair
            )
        # EM falls only where a covariance collapses. The best model so far is then the answer.
        stands = has_risen | (is_on_path & is_finite & ~jnp.asarray(algorithm.ascends(data)))
        tried, total = select(
            stands | (step == 0), (tried, total), (last.model, last.log_likelihood)
        )
        span = jnp.minimum(step, 1 if algorithm.repair is None else _JUDGED_ITERS)
        gain = (total - last.history[step - span]) / jnp.maximum(span, 1)
        is_flat = (gain <= tol * size) & (gain >= -jnp.maximum(tol * size, rounding))
        converged = is_flat & (tol > 0) & is_finite
        if bar:
            bar.tick()
        fit = Fit(tried, total, last.history.at[step].set(total), step, converged)
        is_lost = is_on_path & ~is_finite
        return _State(fit, following, cycle, converged | is_lost | (step == max_iters))

    history = jnp.full(max_iters + 1, -jnp.inf, size.dtype)
    start = Fit(model, history[0], history, jnp.int32(-1), jnp.array(False))
    cycle = None if algorithm.repair is None else extrapolation.first_cycle(model, history[0])
    state = _State(start, model, cycle, jnp.array(False))
    return lax.while_loop(lambda state: ~state.finished, iterate, state).fit


def _solve_tangent(
    algorithm: Algorithm, jacobian: Callable[[M], M], pushed: M, model: M, data: Any
) -> M:
    scales, unravel = ravel_pytree(lax.stop_gradient(algorithm.scales(model, data)))

    def apply(flat: Array) -> Array:
        return ravel_pytree(jacobian(unravel(flat * scales)))[0] / scales

    b = ravel_pytree(pushed)[0] / scales
    if algorithm.repair is None or len(b) > _MAX_DIRECT_SIZE:
        return unravel(solve_contraction(apply, b, _MAX_DERIVATIVE_TERMS) * scales)
    # The shift keeps the system solvable along changes of model that leave the likelihood as it is.
    identity = jnp.eye(len(b), dtype=b.dtype)
    system = (1 + 8 * jnp.finfo(b.dtype).eps) * identity - lax.map(apply, identity).T
    return unravel(jnp.linalg.solve(system, b) * scales)
