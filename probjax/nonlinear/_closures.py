"""Functions that close over traced values.

A model's functions are part of the key under which a kernel is cached. One that holds a tracer
would keep it alive there, and hide it from derivative rules. So under a transformation each is
replaced by its program, with the arrays that it closes over as leaves.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.core import eval_context
from jax.extend.core import get_opaque_trace_state
from jax.tree_util import Partial

from probjax._core.arrays import as_floats, default_float
from probjax._core.kernel import full_precision
from probjax._numerics.program import Program, trace
from probjax.lds import LDS
from probjax.nonlinear._model import call, function_takes_controls, functions_of

P = ParamSpec("P")
R = TypeVar("R")


def opening_closures(kernel: Callable[P, R]) -> Callable[P, R]:
    """Hand `kernel` a model whose functions hold no tracer but in their leaves."""
    signature = inspect.signature(kernel)

    @functools.wraps(kernel)
    def public(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _under_transformation():
            return kernel(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        model = bound.arguments["model"]
        if isinstance(model, LDS) and jnp.shape(model.initial_mean)[1:] == ():
            bound.arguments["model"] = _opened_model(model, bound.arguments.get("controls"))
        return kernel(*bound.args, **bound.kwargs)

    return public


def _under_transformation() -> bool:
    state = get_opaque_trace_state()
    with eval_context():
        return state != get_opaque_trace_state()


def _opened_model(model: LDS, controls: Any) -> LDS:
    n, k = jnp.size(model.initial_mean), 0
    if controls is not None and function_takes_controls(model):
        k = (1, *jnp.shape(as_floats("controls", controls))[1:])[-1]
    transition, emission = functions_of(model)
    if transition is not None:
        model = model.replace(transition=_opened("transition", transition, n, k))
    if emission is not None:
        model = model.replace(emission=_opened("emission", emission, n, 0))
    return model


@full_precision
def _opened(name: str, function: Any, n: int, k: int) -> Any:
    """`function` of n state variables and k controls, with what it closes over as its leaves."""
    program, closure = trace(
        lambda x: call(name, function, x[:n], x[n:] if k else None), jnp.zeros(n + k)
    )
    return Partial(_Opened(program, tuple(array.dtype for array in closure)), closure)


@dataclasses.dataclass(frozen=True)
class _Opened:
    program: Program
    dtypes: tuple[Any, ...]

    def __call__(self, closure: list[Array], *inputs: Array) -> Array:
        # A kernel gives all its floats one type, which may not be the one that was traced.
        pairs = zip(closure, self.dtypes, strict=True)
        closure = [x if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs]
        return self.program(jnp.concatenate(inputs, dtype=default_float()), closure)[0]
