"""EM that reads its data batch by batch. The loop runs in Python, on the steps of `em`'s own."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from probjax._core.arguments import Argument
from probjax._core.arrays import as_floats, under_transformation
from probjax._core.kernel import ConvergenceWarning, kernel
from probjax._core.progress import ProgressBar
from probjax._core.streams import Stream
from probjax._numerics.compensated import accumulate, corrected
from probjax._numerics.em import ADVICE, Fit, Setup, State, advance, first_state, is_literal_zero

_AS_IT_IS = Argument(lambda name, value: value)
_NUMBER = Argument(as_floats)
# Sums of the same weights in another order differ by less than this share.
_SIZE_ROUNDING = 1e-5


def batch_kernel(set_up: Callable[..., Setup], **kinds: Argument) -> Callable[..., Any]:
    """A kernel with the arguments of `set_up`, which gives its `Setup` without the rows or, given
    an `iterate`, the batch's statistics, log-likelihood, size and shift."""

    def on_batch(*, iterate: Any, **arguments: Any) -> Any:
        setup = set_up(**arguments)
        if iterate is None:
            return setup._replace(rows=None)
        expected = setup.algorithm.expect(iterate, setup.rows, setup.problem)
        return *expected, setup.size, setup.shift

    signature = inspect.signature(set_up)
    last = inspect.Parameter("iterate", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = [*signature.parameters.values(), last]
    on_batch.__signature__ = signature.replace(parameters=parameters)  # pyright: ignore
    return kernel(iterate=_AS_IT_IS, **kinds)(on_batch)


def run_on_batches(
    on_batch: Callable[..., Any], stream: Stream, max_iters: int, tol: Any, progress: bool
) -> Fit:
    """`run_em`, for a `batch_kernel` that lacks only the fields of a batch."""
    if under_transformation():
        raise TypeError("em_batches loops in Python, so it cannot be used under jit, vmap or grad")
    setup = next(stream.map(on_batch), None)
    if setup is None:
        raise ValueError("batches must hold at least one batch that is not empty")
    state, first = _begin(setup, max_iters=max_iters, tol=tol), None
    bar = ProgressBar("EM", max_iters + 1) if progress else None
    while not state.finished:
        sums, total, size, shift = _pass(
            functools.partial(on_batch, iterate=state.candidate), stream
        )
        first = first or (size, shift)
        _require_same_data(size, first[0])
        state = _advance(setup, state, sums, total + (shift - first[1]), size, tol=tol)
        if bar:
            bar.tick()
    if bar:
        bar.close(state.finished)
    fit = _finish(setup, state, first and first[1])
    if not fit.converged and tol != 0:
        warnings.warn(f"em_batches did not converge: {ADVICE}", ConvergenceWarning, stacklevel=3)
    return fit


def _pass(on_batch: Callable[..., Any], stream: Stream) -> tuple[Any, float, float, float]:
    """The sums over all batches. The numbers are added up in Python's own precision."""
    sums, totals = None, [0.0] * 3
    for stats, *numbers in stream.map(on_batch):
        sums = _added(sums, stats)
        totals = [total + float(number) for total, number in zip(totals, numbers, strict=True)]
    return sums, *totals  # pyright: ignore


def _require_same_data(size: float, first: float) -> None:
    if first == 0:
        raise ValueError("batches must have some weight, and give their data anew on each pass")
    if not math.isclose(size, first, rel_tol=_SIZE_ROUNDING):
        raise ValueError(
            f"batches must give the same data on each pass, but gave {first:.9g} points or steps "
            f"on the first and {size:.9g} on a later one"
        )


@jax.jit
def _added(sums: tuple[Any, Any] | None, stats: Any) -> tuple[Any, Any]:
    """The running totals, and their errors."""
    if sums is None:
        return stats, jax.tree.map(jnp.zeros_like, stats)
    pairs = jax.tree.map(lambda total, error, x: accumulate((total, error), x), *sums, stats)
    return jax.tree.transpose(jax.tree.structure(stats), jax.tree.structure((0, 0)), pairs)


@kernel(setup=_AS_IT_IS)
def _begin(setup: Setup, *, max_iters: int, tol: Any) -> State:
    return first_state(setup.algorithm, setup.start, max_iters, setup.size.dtype)


@kernel(setup=_AS_IT_IS, state=_AS_IT_IS, sums=_AS_IT_IS, total=_NUMBER, size=_NUMBER)
def _advance(setup: Setup, state: State, sums: Any, total: Any, size: Any, *, tol: Any) -> State:
    stats = jax.tree.map(corrected, *sums)
    following = setup.algorithm.maximize(state.candidate, stats, setup.problem)
    if not is_literal_zero(tol):
        return advance(setup.algorithm, state, following, total, setup.problem, size, tol)
    step = state.fit.num_iters + 1
    history = state.fit.history.at[step].set(total)
    fit = Fit(state.candidate, total, history, step, state.fit.converged)
    return State(fit, following, state.cycle, step == len(history) - 1)


@kernel(setup=_AS_IT_IS, state=_AS_IT_IS, shift=_NUMBER)
def _finish(setup: Setup, state: State, shift: Any) -> Fit:
    return setup._replace(shift=shift).finished(state.fit)
