"""Maximum likelihood for any model that is a function of its parameters."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float, Int

from probjax._core import checks
from probjax._core.arguments import STANDARD
from probjax._core.arrays import as_floats, is_traced
from probjax._core.batching import select, update_if
from probjax._core.kernel import ConvergenceWarning, full_precision
from probjax._core.progress import ProgressBar
from probjax._core.pytree import Pytree
from probjax._numerics import curvature
from probjax._numerics.ascent import Objective, Point, ascend, blur
from probjax._numerics.curvature import Survey
from probjax._numerics.fixed_point import fixed_point, known_value
from probjax._numerics.program import Program, trace

# A round ends after 2 n more iterations than this, as its scaling has then grown old.
_ROUND_ITERS = 10
_MAX_IDLE_ROUNDS = 5
# L-BFGS only estimates its distance from the maximum, so it aims this many times closer.
_MARGIN = 8
_PROBE_LENGTHS = (1, -1, 1 / 32, -1 / 32)


class Maximum[P](Pytree):
    """The result of `maximize`.

    Attributes:
        params: the estimates, in the structure of the start.
        log_likelihood: its value at `params`.
        standard_errors: in the same structure, or None if they were not asked for. They are inf
            for a parameter that is not identified, and NaN if `params` is not a maximum.
        num_iters: the number of iterations made.
        converged: whether `params` is within `tol` standard errors of a local maximum.
    """

    params: P
    log_likelihood: Float[Array, ""]
    standard_errors: P | None
    num_iters: Int[Array, ""]
    converged: Bool[Array, ""]


@full_precision
def maximize[P](
    log_likelihood: Callable[[P], Any],
    params: P,
    *,
    max_iters: int = 1000,
    tol: float | Array | None = None,
    standard_errors: bool = True,
    progress: bool = False,
) -> Maximum[P]:
    """Climb `log_likelihood` by L-BFGS, and take standard errors from its Hessian.

    Args:
        log_likelihood: the total over the data, in nats. It may be NaN outside its domain.
        params: the start, any pytree of numbers.
        max_iters: the most iterations to make.
        tol: stop within this many standard errors of the maximum; 0 never stops early. The
            default is 1e-3 in float32 and 4e-8 in float64.
        standard_errors: False never forms the Hessian, which suits many parameters.
        progress: whether to show a progress bar.

    >>> x = jnp.array([1, 2, 3, 6])
    >>> best = maximize(lambda mean: -((x - mean) ** 2).sum() / 2, 0)
    >>> round(best.params.item(), 3), round(best.standard_errors.item(), 3)
    (3.0, 0.5)
    """
    # This is no `kernel`, because the function must be traced in the types that it has.
    max_iters = STANDARD["max_iters"].convert("max_iters", max_iters).value
    x, unravel = ravel_pytree(jax.tree.map(functools.partial(as_floats, "params"), params))
    if x.size == 0:
        raise ValueError(f"params must hold at least one number, but is {params!r}")
    checks.require_finite("params", x)
    if tol is not None:
        tol = STANDARD["tol"].check("tol", np.float32(0) + as_floats("tol", tol), {})

    def total(x: Array) -> Array:
        value = checks.with_shape("log_likelihood(params)", log_likelihood(unravel(x)), "", ())
        return jnp.asarray(value, x.dtype)

    program, closure = trace(jax.value_and_grad(total), x, with_derivative=False)
    options = _Options(program, max_iters, bool(standard_errors), bool(progress))
    result, is_fine = _maximize(options, x, closure, tol)
    if not is_traced(is_fine) and not np.asarray(is_fine):
        message = f"maximize did not converge: {_advice(result, max_iters)}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    errors = None if result.standard_errors is None else unravel(result.standard_errors)
    return Maximum(
        unravel(result.params), result.log_likelihood, errors, result.num_iters, result.converged
    )


def _advice(result: Maximum[Array], max_iters: int) -> str:
    if not np.isfinite(result.log_likelihood):
        return f"the log-likelihood is {result.log_likelihood}; start where it is finite"
    if int(result.num_iters) == max_iters:
        return "raise max_iters or tol"
    return (
        "there may be no smooth maximum inside the domain: fit the logs of positive parameters. "
        "Or rounding hides it: subtract any large offset from the data, or turn on float64"
    )


class _Options(NamedTuple):
    program: Program
    max_iters: int
    dense: bool
    progress: bool


@functools.partial(jax.jit, static_argnums=0)
@full_precision
def _maximize(
    options: _Options, x: Array, closure: list[Array], tol: Array | None
) -> tuple[Maximum[Array], Array]:
    program, default = options.program, 3 * float(jnp.finfo(x.dtype).eps) ** 0.5
    tol = lax.stop_gradient(jnp.asarray(default if tol is None else tol, x.dtype))
    fixed = _objective(program, jax.tree.map(_without_derivative, closure))
    end = _climb(options, fixed, lax.stop_gradient(x), tol, jnp.maximum(tol, default))
    survey, converged = end.survey, end.is_maximum & (end.survey.distance <= tol) & (tol > 0)

    step, solve = (functools.partial(f, program) for f in (_gradient_step, _solve_tangent))
    x = fixed_point(step, solve, survey.point.x, (closure, survey))
    value = known_value(lambda pair: program(*pair)[0], survey.point.value, (x, closure))
    errors = None
    if options.dense:
        errors = _norms(jnp.where(survey.flat, 0, survey.basis), survey.scales)
        errors = known_value(functools.partial(_errors, program), errors, (x, closure, survey))
        errors = jnp.where(end.is_maximum, jnp.where(survey.undetermined, jnp.inf, errors), jnp.nan)
    return Maximum(x, value, errors, end.num_iters, converged), converged | (tol == 0)


def _without_derivative(array: Array) -> Array:
    return lax.stop_gradient(array) if jnp.issubdtype(array.dtype, jnp.inexact) else array


def _objective(program: Program, closure: list[Array]) -> Objective:
    return lambda x: tuple(program(x, closure))  # pyright: ignore


class _Round(NamedTuple):
    """`x` is where the next round starts, and `survey` is of where the last one did. `sloped`
    marks the parameters that have had a gradient in any round."""

    x: Array
    survey: Survey
    blocked: Array
    sloped: Array
    num_iters: Array
    num_idle: Array
    is_maximum: Array
    finished: Array


def _climb(options: _Options, objective: Objective, x: Array, tol: Array, near: Array) -> _Round:
    """Alternate between measuring the curvature and L-BFGS in the coordinates that undo it.

    The first step of each round is then Newton's. Points within `near` count as maxima.
    """
    look = curvature.survey_densely if options.dense else curvature.survey_by_products
    look = jax.jit(functools.partial(look, objective))
    bar = ProgressBar("L-BFGS", options.max_iters) if options.progress else None
    tick = bar.tick if bar else lambda: None

    def advance(last: _Round) -> _Round:
        survey = look(last.x, last.survey.scales, near)
        here, sloped = survey.point, last.sloped | (survey.point.gradient != 0)
        # A slope without curvature rises for ever, even if it has since underflowed.
        is_level = (survey.distance <= near) & ~(sloped & survey.straight).any()
        start = update_if(is_level, lambda: _highest_probe(objective, survey), here)
        moves = (start.x != here.x).any()
        is_maximum = is_level & survey.concave & here.is_finite() & ~moves
        gains = here.value - last.survey.point.value > blur(here.value)
        num_idle = jnp.where(gains, 0, last.num_idle + 1)
        ends = (is_maximum & (survey.distance <= tol)) | (num_idle > _MAX_IDLE_ROUNDS)
        left = options.max_iters - last.num_iters
        finished = (ends & (tol > 0)) | ~here.is_finite() | (left == 0)

        # A parameter at a wall would stop all the others, so it sits out a round.
        free = jnp.where(last.blocked, 0, survey.scales)
        basis = select(last.blocked.any(), jnp.diag(free), survey.basis) if options.dense else free
        limit = jnp.where(finished, 0, jnp.minimum(left, _ROUND_ITERS + 2 * len(x)))
        run = ascend(objective, start, basis, limit, tol / _MARGIN, tick)
        num_iters = last.num_iters + run.num_iters
        return _Round(
            run.point.x, survey, run.blocked, sloped, num_iters, num_idle, is_maximum, finished
        )

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(look, x, x, near))
    blank = blank._replace(scales=jnp.where(x == 0, 1, jnp.abs(x)))
    zero, no = jnp.int32(0), jnp.array(False)
    start = _Round(x, blank, blank.flat, blank.flat, zero, zero, no, no)
    end = lax.while_loop(lambda last: ~last.finished, advance, start)
    if bar:
        bar.close(end.num_iters)
    return end


def _highest_probe(objective: Objective, survey: Survey) -> Point:
    """A higher point nearby, or else the same. Derivatives alone would accept an inflection."""
    here = survey.point
    steps = jnp.concatenate([length * survey.probes for length in _PROBE_LENGTHS])
    points = lax.map(lambda x: Point(x, *objective(x)), here.x + steps)
    values = jnp.where(jax.vmap(Point.is_finite)(points), points.value, -jnp.inf)
    is_higher = values.max() > here.value + jnp.where(survey.concave, blur(here.value), 0)
    return select(is_higher, jax.tree.map(lambda leaf: leaf[values.argmax()], points), here)


def _gradient_step(program: Program, x: Array, problem: tuple[list[Array], Survey]) -> Array:
    return x + program(x, problem[0])[1]


def _solve_tangent(
    program: Program, _: Callable, pushed: Array, x: Array, problem: tuple[list[Array], Survey]
) -> Array:
    closure, survey = problem
    scales = survey.scales

    def solve(apply: Callable[[Array], Array], b: Array) -> Array:
        if survey.basis.ndim == 1:
            return curvature.conjugate_gradients(apply, b, float(jnp.finfo(b.dtype).eps))[0]
        root = jnp.where(survey.flat, 0, survey.basis / scales[:, None])
        return root @ (b @ root)

    apply = curvature.scaled_information(_objective(program, closure), x, scales)
    return scales * lax.custom_linear_solve(apply, scales * pushed, solve, symmetric=True)


def _errors(program: Program, problem: tuple[Array, list[Array], Survey]) -> Array:
    """The standard errors as a smooth function, from the information in the survey's basis."""
    x, closure, survey = problem
    basis = jnp.where(survey.flat, 0, survey.basis)
    matrix = curvature.information(_objective(program, closure), x, basis.T)[1] @ basis
    root = jnp.linalg.cholesky(matrix + jnp.diag(survey.flat))
    return _norms(jax.scipy.linalg.solve_triangular(root, basis.T, lower=True).T, survey.scales)


def _norms(rows: Array, scales: Array) -> Array:
    squares = jnp.square(rows / scales[:, None]).sum(1)
    return scales * jnp.sqrt(jnp.where(squares > 0, squares, 1))
