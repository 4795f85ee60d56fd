"""Functions that close over traced values.

A model's functions are part of the key under which a kernel is cached. One that holds a tracer
would keep it alive there, and hide it from derivative rules. So under a transformation each is
replaced by its program, with the arrays that it closes over as leaves.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.tree_util import Partial

from probjax._core.arguments import Arguments
from probjax._core.arrays import under_transformation
from probjax._core.kernel import full_precision
from probjax._core.meshes import without_explicit_mesh
from probjax._numerics.program import Program, trace


def opening[**P, R](
    replacements: Callable[[Arguments], Arguments], *, always: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Under a transformation, hand a kernel `replacements(arguments)` in place of its own.

    Done `always`, this lets a function that is made anew for each call reuse the compiled kernel.
    """

    def decorate(kernel: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(kernel)

        @functools.wraps(kernel)
        def public(*args: P.args, **kwargs: P.kwargs) -> R:
            if not (always or under_transformation()):
                return kernel(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            bound.arguments.update(replacements(bound.arguments))
            return kernel(*bound.args, **bound.kwargs)

        return public

    return decorate


@full_precision
def opened(function: Callable[..., Any], *examples: Any, with_derivative: bool = True) -> Partial:
    """`function`, for inputs shaped like `examples`, with what it closes over as its leaves."""
    structures = []

    def flat(inputs: tuple) -> list[Array]:
        leaves, structure = jax.tree.flatten(function(*inputs))
        structures.append(structure)
        return leaves

    with without_explicit_mesh():
        program, closure = trace(flat, examples, with_derivative=with_derivative)
    dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves((closure, examples)))
    return Partial(_Opened(program, dtypes, structures[0]), closure)


@dataclasses.dataclass(frozen=True)
class _Opened:
    program: Program
    dtypes: tuple[Any, ...]
    result: Any

    def __call__(self, closure: list[Array], *inputs: Any) -> Any:
        # A kernel gives all its floats one type, which may not be the one that was traced.
        pairs = zip(jax.tree.leaves((closure, inputs)), self.dtypes, strict=True)
        leaves = [x if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs]
        return self.result.unflatten(self.program(leaves[len(closure) :], leaves[: len(closure)]))
