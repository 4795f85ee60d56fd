"""The decorator that turns a statement of mathematics into a public function."""

import contextvars
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from probjax._core import checks, hardware
from probjax._core.arguments import Argument, Static
from probjax._core.arrays import under_transformation
from probjax._core.meshes import Placement, inspect_off_mesh
from probjax._core.parameters import Parameters
from probjax._core.spoil import spoil_unless

_FINE, _UNCONVERGED, _INVALID = range(3)
# Devices can share the points, sequences or states of the first of these that a kernel has.
_DATA = "x", "observations", "model"


class _Report(NamedTuple):
    """What a kernel's body found out, and the message for when it is not `fine`."""

    fine: Array
    message: Static
    numbers: tuple[Array | int, ...]


_convergence: contextvars.ContextVar[list[_Report]] = contextvars.ContextVar("convergence")
_refusals: contextvars.ContextVar[list[_Report]] = contextvars.ContextVar("refusals")


class ConvergenceWarning(RuntimeWarning):
    """An iteration stopped before it met its tolerance, or an estimate cannot be trusted."""


def full_precision[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Keep matrix products out of TF32. Derivative rules need it too: they are traced later."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapper


def warn_unless(converged: Array, cause: str = "", *numbers: Array) -> None:
    """Have the kernel that is being traced warn, on a plain call, if `converged` is false.

    A `cause`, formatted with `numbers`, takes the place of the kernel's advice.
    """
    caution_unless(converged, cause and f"did not converge: {cause}", *numbers)


def caution_unless(fine: Array, predicate: str, *numbers: Array) -> None:
    """`warn_unless`, for any doubt about a result. The message starts with the kernel's name."""
    _convergence.get().append(_Report(fine, Static(predicate), numbers))


def raise_unless(valid: Array, message: str, *numbers: Array | int) -> None:
    """Refuse input whose fault shows only in the body of the kernel that is being traced.

    A plain call raises `message`, formatted with `numbers`. A traced one has its result spoiled.
    """
    _refusals.get().append(_Report(valid, Static(message), lax.stop_gradient(numbers)))


def kernel[**P, R](
    advice: str = "", may_diverge: bool = False, /, **kinds: Argument
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Convert, check and compile: `kinds` says how for each argument not in `STANDARD`.

    The value checks are compiled with the body, where they cost little and also cover traced
    values. Only a failure, or a call under a transformation, repeats them to raise an error.
    `advice` completes the warning that `warn_unless` asks for.

    On a CPU a plain call gets compiler options, which change its rounding. A kernel with a key may
    magnify that, so it goes without, unless its run `may_diverge` from the one under `jit`.
    """

    def decorate(body: Callable[P, R]) -> Callable[P, R]:
        parameters = Parameters(body, kinds)
        table = parameters.kinds
        data = [name for name in _DATA if name in table][:1]
        places = [list(table).index(name) for name in data]
        row_axis = table[data[0]].row_axis if data else None

        def check(values: list[Any], verdicts: list[Array] | None) -> dict[str, Any]:
            arguments = dict(zip(table, values, strict=True))
            with checks.collecting(verdicts):
                for name, value in arguments.items():
                    if isinstance(value, Static):
                        arguments[name] = value.value
                    elif value is not None:
                        arguments[name] = table[name].check(name, value, arguments)
            return arguments

        def check_again(values: list[Any]) -> None:
            with jax.ensure_compile_time_eval():
                check(_in_one_precision(values), None)

        @full_precision
        def checked(values: list[Any]) -> tuple[R, Array, list[_Report], list[_Report]]:
            verdicts, convergence, refusals = [], [], []
            arguments = check(_in_one_precision(values), verdicts)
            tokens = _convergence.set(convergence), _refusals.set(refusals)
            try:
                result = body(**arguments)  # pyright: ignore
            finally:
                _convergence.reset(tokens[0])
                _refusals.reset(tokens[1])
            valid = jnp.all(jnp.array(verdicts + [report.fine for report in refusals], bool))
            converged = jnp.all(jnp.array([report.fine for report in convergence], bool))
            status = jnp.where(valid, jnp.where(converged, _FINE, _UNCONVERGED), _INVALID)
            causes = [report for report in convergence if report.message.value]
            return spoil_unless(valid, result), status, causes, refusals

        def compiled(values: list[Any], placement: Placement | None, tuning: Static) -> tuple:
            with hardware.assuming(tuning.value):
                if placement is None:
                    return checked(values)
                return placement.run(checked, values, row_axis)

        takes_options = may_diverge or "key" not in table
        options = hardware.cpu_options(body.__module__) if takes_options else None
        # Under a transformation JAX allows no options.
        usual, on_cpu = jax.jit(compiled), jax.jit(compiled, compiler_options=options)

        @functools.wraps(body)
        def public(*args: P.args, **kwargs: P.kwargs) -> R:
            values = parameters.converted(args, kwargs)
            is_plain = not under_transformation()
            tuning = hardware.certain_tuning() if is_plain else None
            run = on_cpu if tuning is hardware.CPU else usual
            placement = Placement.of(values, [values[place] for place in places])
            result, status, causes, refusals = run(values, placement, Static(tuning))
            status = None if isinstance(status, Tracer) else np.asarray(status).item()
            if status is None or status == _INVALID:
                if placement is None:
                    check_again(values)
                else:
                    inspect_off_mesh(check_again, values)
                if status is not None and (refusal := _first_failure(refusals)):
                    raise ValueError(refusal)
            elif status == _UNCONVERGED:
                predicate = _first_failure(causes) or f"did not converge: {advice}"
                warnings.warn(f"{body.__name__} {predicate}", ConvergenceWarning, stacklevel=2)
            return result

        return public

    return decorate


def _first_failure(reports: list[_Report]) -> str:
    return next((text.value.format(*numbers) for fine, text, numbers in reports if not fine), "")


def _in_one_precision(values: list[Any]) -> list[Any]:
    """Give all floats the widest of their types, and at least float32."""
    leaves, structure = jax.tree.flatten(values)
    is_float = [jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating) for leaf in leaves]
    widest = jnp.result_type(float, *(x for x, f in zip(leaves, is_float, strict=True) if f))
    dtype = jnp.promote_types(widest, jnp.float32)
    return structure.unflatten(
        jnp.asarray(x, dtype) if f else x for x, f in zip(leaves, is_float, strict=True)
    )
