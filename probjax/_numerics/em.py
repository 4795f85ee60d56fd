"""The expectation-maximisation loop of every model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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

# The derivative's series shrinks at EM's own rate, but is summed to full precision.
_MAX_DERIVATIVE_TERMS = 20_000
# For an EM slow enough to be extrapolated, it is quicker to form and solve the system.
_MAX_DIRECT_SIZE = 4096
# Restarts are compared after a short run; only the best is then taken to `tol`.
_TRIAL_ITERS, _TRIAL_TOL = 50, 2e-4
# Extrapolated EM gains in bursts, so it is judged by its mean gain over this many iterations.
_JUDGED_ITERS = 24
_TOTAL_ROUNDINGS = 2

MAX_ITERS, TOL = 1000, 1e-6
ADVICE = "raise max_iters or tol, or start elsewhere if the log-likelihood is not finite"


class Fit[M](Pytree):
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


@jax.tree_util.register_static
class Algorithm(NamedTuple):
    """One kind of EM. It improves an iterate, which is the model or the part of it being learned.
    The functions close over nothing traced: all that is in the rows and the problem.

    Attributes:
        expect: (iterate, rows, problem) -> (statistics that add up over rows, the log-likelihood).
        maximize: (iterate, statistics, problem) -> the next iterate.
        scales: (iterate, problem) -> the natural size of each entry of the iterate, which frees
            extrapolation and the derivative from units.
        repair: (an extrapolated iterate, the latest) -> (one near the first, whether it is valid).
            Only an EM that has it is extrapolated.
        ascends: problem -> whether it is the likelihood itself that rises, not a penalised one.
        assemble: (the given model, iterate) -> the fitted model.
        join: the problems of two batches of rows -> that of both.
    """

    expect: Callable[[Any, Any, Any], tuple[Any, Array]]
    maximize: Callable[[Any, Any, Any], Any]
    scales: Callable[[Any, Any], Any]
    repair: Callable[[Any, Any], tuple[Any, Array]] | None = None
    ascends: Callable[[Any], Array | bool] = lambda problem: True
    assemble: Callable[[Any, Any], Any] = lambda given, fields: given.replace(**fields)
    join: Callable[[Any, Any], Any] = lambda first, second: first

    def step(self, iterate: Any, data: tuple[Any, Any]) -> tuple[Any, Array]:
        """The next iterate, and the log-likelihood of this one. `data` is (rows, problem)."""
        stats, total = self.expect(iterate, *data)
        return self.maximize(iterate, stats, data[1]), total


class Setup(NamedTuple):
    """An EM that is ready to run.

    Attributes:
        given, start: the starting model, and its iterate.
        rows: the points or windows, and then what `expect` must know of them.
        problem: all else that an iteration needs.
        size: the weighted number of points or steps.
        shift: what `expect` leaves out of the log-likelihood, so that small gains show in any unit.
    """

    algorithm: Algorithm
    given: Any
    start: Any
    rows: Any
    problem: Any
    size: Array
    shift: Array

    def finished(self, fit: Fit) -> Fit:
        """The user's `Fit`, from one of iterates."""
        total, is_made = fit.log_likelihood, jnp.arange(len(fit.history)) < fit.num_iters
        return fit.replace(
            model=self.algorithm.assemble(self.given, fit.model),
            log_likelihood=total + self.shift,
            history=jnp.where(is_made, fit.history, total) + self.shift,
        )


def is_literal_zero(tol: Array | float) -> bool:
    return not isinstance(tol, jax.Array) and tol == 0


def run_em(setup: Setup, max_iters: int, tol: Array | float, progress: bool = False) -> Fit:
    """Iterate, and differentiate the result as a fixed point.

    A literal `tol=0` asks for a number of steps rather than a fixed point, so those steps are
    what is differentiated.
    """
    bar = ProgressBar("EM", max_iters + 1) if progress else None
    algorithm, data = setup.algorithm, (setup.rows, setup.problem)
    if is_literal_zero(tol):
        return setup.finished(_fixed_steps(algorithm, setup.start, data, max_iters, bar))
    fit = _iterate(*lax.stop_gradient((setup, jnp.asarray(tol))), max_iters, bar)
    if bar:
        bar.close(fit.num_iters)
    solve = functools.partial(_solve_tangent, algorithm)
    model = fixed_point(lambda m, d: algorithm.step(m, d)[0], solve, fit.model, data)
    total = known_value(lambda pair: algorithm.step(*pair)[1], fit.log_likelihood, (model, data))
    return setup.finished(fit.replace(model=model, log_likelihood=total))


def best_start[M](
    key: PRNGKeyArray,
    restarts: int,
    start: Callable[[PRNGKeyArray], M],
    run: Callable[[M, Any, int, float], Fit[M]],
    data: Any,
    progress: bool,
) -> M:
    """The best model after a short `run(start(key), data, max_iters, tol)` for several keys."""
    bar = ProgressBar("starts", restarts) if progress else None

    def trial(key: PRNGKeyArray) -> tuple[M, Array]:
        result = run(start(key), lax.stop_gradient(data), _TRIAL_ITERS, _TRIAL_TOL)
        if bar:
            bar.tick()
        return result.model, result.log_likelihood

    models, totals = lax.map(trial, jax.random.split(key, restarts))
    if bar:
        bar.close(totals)
    return jax.tree.map(lambda leaf: leaf[jnp.nanargmax(totals)], models)


def _fixed_steps[M](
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


class State(NamedTuple):
    """The best fit so far, the iterate to try next, the extrapolation's own state, and the
    squared length of the last step."""

    fit: Fit
    candidate: Any
    cycle: Any
    move: Array
    finished: Array


def first_state(algorithm: Algorithm, start: Any, max_iters: int, dtype: Any) -> State:
    history = jnp.full(max_iters + 1, -jnp.inf, dtype)
    fit = Fit(start, history[0], history, jnp.int32(-1), jnp.array(False))
    cycle = None if algorithm.repair is None else extrapolation.first_cycle(start, history[0])
    return State(fit, start, cycle, -history[0], jnp.array(False))


def advance(
    algorithm: Algorithm,
    state: State,
    following: Any,
    total: Array,
    problem: Any,
    size: Array,
    tol: Array,
) -> State:
    """Judge the candidate, given its successor and its log-likelihood."""
    last, tried, cycle, last_move, _ = state
    step, is_finite = last.num_iters + 1, jnp.isfinite(total)
    scales, eps = algorithm.scales(tried, problem), jnp.finfo(total.dtype).eps
    rounding = _TOTAL_ROUNDINGS * eps * (jnp.abs(total) + size)
    # Rounding flattens the likelihood while the parameters still lack half their digits. A finer
    # `tol` therefore goes on for as long as their steps shrink.
    move = _squared_distance(following, tried, scales).astype(total.dtype)
    is_refining = (tol < eps) & (move < last_move)
    has_risen = is_finite & (total >= last.log_likelihood - rounding)
    is_on_path = jnp.array(True)
    if algorithm.repair is not None:
        cycle, following, is_on_path = extrapolation.advance(
            cycle, following, has_risen, scales, algorithm.repair
        )
    # EM falls only where a covariance collapses. The best model so far is then the answer.
    stands = has_risen | (is_on_path & is_finite & ~jnp.asarray(algorithm.ascends(problem)))
    tried, total = select(stands | (step == 0), (tried, total), (last.model, last.log_likelihood))
    span = jnp.minimum(step, 1 if algorithm.repair is None else _JUDGED_ITERS)
    gain = (total - last.history[step - span]) / jnp.maximum(span, 1)
    is_flat = (gain <= tol * size) & (gain >= -jnp.maximum(tol * size, rounding))
    converged = last.converged | (is_flat & (tol > 0) & is_finite)
    fit = Fit(tried, total, last.history.at[step].set(total), step, converged)
    is_lost = is_on_path & ~is_finite
    finished = (converged & ~is_refining) | is_lost | (step == len(last.history) - 1)
    return State(fit, following, cycle, move, finished)


def _squared_distance(a: Any, b: Any, scales: Any) -> Array:
    a, b, scales = (ravel_pytree(tree)[0] for tree in (a, b, scales))
    return jnp.square((a - b) / scales).sum()


def _iterate(setup: Setup, tol: Array, max_iters: int, bar: ProgressBar | None) -> Fit:
    algorithm, problem = setup.algorithm, setup.problem

    def iterate(state: State) -> State:
        following, total = algorithm.step(state.candidate, (setup.rows, problem))
        if bar:
            bar.tick()
        return advance(algorithm, state, following, total, problem, setup.size, tol)

    state = first_state(algorithm, setup.start, max_iters, setup.size.dtype)
    return lax.while_loop(lambda state: ~state.finished, iterate, state).fit


def _solve_tangent[M](
    algorithm: Algorithm, jacobian: Callable[[M], M], pushed: M, model: M, data: Any
) -> M:
    scales, unravel = ravel_pytree(lax.stop_gradient(algorithm.scales(model, data[1])))

    def apply(flat: Array) -> Array:
        return ravel_pytree(jacobian(unravel(flat * scales)))[0] / scales

    b = ravel_pytree(pushed)[0] / scales
    if algorithm.repair is None or len(b) > _MAX_DIRECT_SIZE:
        return unravel(solve_contraction(apply, b, _MAX_DERIVATIVE_TERMS) * scales)
    # The shift keeps the system solvable along changes of model that leave the likelihood as it is.
    identity = jnp.eye(len(b), dtype=b.dtype)
    system = (1 + 8 * jnp.finfo(b.dtype).eps) * identity - lax.map(apply, identity).T
    return unravel(jnp.linalg.solve(system, b) * scales)
