"""EM that reads its data batch by batch. The loop runs in Python, on the steps of `em`'s own."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probjax._core.arguments import AS_GIVEN, Argument
from probjax._core.arrays import as_floats, under_transformation
from probjax._core.kernel import ConvergenceWarning, kernel
from probjax._core.progress import ProgressBar
from probjax._core.streams import Stream
from probjax._numerics.compensated import accumulate, corrected
from probjax._numerics.em import ADVICE, Fit, Setup, State, advance, first_state, is_literal_zero

_NUMBER = Argument(as_floats)
# Sums of the same weights in another order differ by less than this share.
_SIZE_ROUNDING = 1e-5


class _Totals(NamedTuple):
    """Sums over a pass, which is made in Python's own precision."""

    log_likelihood: Any = 0.0
    size: Any = 0.0
    shift: Any = 0.0
    checksum: Any = 0


class Terms(NamedTuple):
    """What one batch gives."""

    stats: Any
    totals: _Totals
    problem: Any


def batch_kernel(set_up: Callable[..., Setup], **kinds: Argument) -> Callable[..., Any]:
    """A kernel with the arguments of `set_up`, which gives its `Setup` without the rows or, given
    an `iterate`, the batch's `Terms`."""

    def on_batch(*, iterate: Any, **arguments: Any) -> Setup | Terms:
        setup = set_up(**arguments)
        if iterate is None:
            return setup._replace(rows=None)
        stats, total = setup.algorithm.expect(iterate, setup.rows, setup.problem)
        totals = _Totals(total, setup.size, setup.shift, _checksum(setup.rows[0]))
        return Terms(stats, totals, setup.problem)

    signature = inspect.signature(set_up)
    last = inspect.Parameter("iterate", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = [*signature.parameters.values(), last]
    on_batch.__signature__ = signature.replace(parameters=parameters)  # pyright: ignore
    return kernel(iterate=AS_GIVEN, **kinds)(on_batch)


def _checksum(data: Any) -> Array:
    """The bits of the points or steps that have weight, added up with no regard to their order."""
    bits = jax.tree.leaves(data)[0].astype(jnp.float32).view(jnp.uint32)
    if data.weights is not None:
        bits *= jnp.expand_dims(data.weights > 0, range(data.weights.ndim, bits.ndim))
    return bits.sum(dtype=jnp.uint32)


def run_on_batches(
    on_batch: Callable[..., Any],
    stream: Stream,
    max_iters: int,
    tol: Any,
    progress: bool,
    check: Callable[[Any], None] = lambda problem: None,
) -> Fit:
    """`run_em`, for a `batch_kernel` that lacks only the fields of a batch.

    `check` sees the problem of all the batches together.
    """
    if under_transformation():
        raise TypeError("em_batches loops in Python, so it cannot be used under jit, vmap or grad")
    setup = next(stream.map(on_batch), None)
    if setup is None:
        raise ValueError("batches must hold at least one batch that has data and weight")
    state, first = _begin(setup, max_iters=max_iters, tol=tol), None
    bar = ProgressBar("EM", max_iters + 1) if progress else None
    while not state.finished:
        terms = stream.map(functools.partial(on_batch, iterate=state.candidate))
        sums, totals, setup = _add_up(terms, setup)
        first = first or totals
        _require_same_data(totals, first)
        check(setup.problem)
        total = totals.log_likelihood + (totals.shift - first.shift)
        state = _advance(setup, state, sums, total, totals.size, tol=tol)
        if bar:
            bar.tick()
    if bar:
        bar.close(state.finished)
    fit = _finish(setup, state, first and first.shift)
    if not fit.converged and tol != 0:
        warnings.warn(f"em_batches did not converge: {ADVICE}", ConvergenceWarning, stacklevel=3)
    return fit


def _add_up(batches: Iterator[Terms], setup: Setup) -> tuple[Any, _Totals, Setup]:
    sums, totals = None, _Totals()
    for stats, own, problem in batches:
        sums = _added(sums, stats)
        totals = _Totals(*(total + x.item() for total, x in zip(totals, own, strict=True)))
        setup = setup._replace(problem=setup.algorithm.join(setup.problem, problem))
    return sums, totals, setup


def _require_same_data(totals: _Totals, first: _Totals) -> None:
    if first.size == 0:
        raise ValueError("batches must have some weight, and give their data anew on each pass")
    if not math.isclose(totals.size, first.size, rel_tol=_SIZE_ROUNDING):
        sizes = (
            f"{first.size:.9g} points or steps on the first and {totals.size:.9g} on a later one"
        )
        raise ValueError(f"batches must give the same data on each pass, but gave {sizes}")
    if (totals.checksum - first.checksum) % 2**32:
        raise ValueError("batches must give the same data on each pass, but gave other values")


@jax.jit
def _added(sums: tuple[Any, Any] | None, stats: Any) -> tuple[Any, Any]:
    """The running totals, and their errors."""
    if sums is None:
        return stats, jax.tree.map(jnp.zeros_like, stats)
    pairs = jax.tree.map(lambda total, error, x: accumulate((total, error), x), *sums, stats)
    return jax.tree.transpose(jax.tree.structure(stats), jax.tree.structure((0, 0)), pairs)


@kernel(setup=AS_GIVEN)
def _begin(setup: Setup, *, max_iters: int, tol: Any) -> State:
    return first_state(setup.algorithm, setup.start, max_iters, setup.size.dtype)


@kernel(setup=AS_GIVEN, state=AS_GIVEN, sums=AS_GIVEN, total=_NUMBER, size=_NUMBER)
def _advance(setup: Setup, state: State, sums: Any, total: Any, size: Any, *, tol: Any) -> State:
    stats = jax.tree.map(corrected, *sums)
    following = setup.algorithm.maximize(state.candidate, stats, setup.problem)
    if not is_literal_zero(tol):
        return advance(setup.algorithm, state, following, total, setup.problem, size, tol)
    step = state.fit.num_iters + 1
    history = state.fit.history.at[step].set(total)
    fit = Fit(state.candidate, total, history, step, state.fit.converged)
    return state._replace(fit=fit, candidate=following, finished=step == len(history) - 1)


@kernel(setup=AS_GIVEN, state=AS_GIVEN, shift=_NUMBER)
def _finish(setup: Setup, state: State, shift: Any) -> Fit:
    return setup._replace(shift=shift).finished(state.fit)
