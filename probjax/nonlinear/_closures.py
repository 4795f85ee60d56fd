"""Hands a kernel a model whose functions hold no tracer but in their leaves."""

from typing import Any

import jax.numpy as jnp

from probjax._core.arguments import Arguments
from probjax._core.arrays import as_floats
from probjax._numerics.closures import opened, opening
from probjax.lds import LDS
from probjax.nonlinear._model import call, function_takes_controls, functions_of


def _opened_model(arguments: Arguments) -> Arguments:
    model, controls = arguments["model"], arguments["controls"]
    if not isinstance(model, LDS) or jnp.shape(model.initial_mean)[1:] != ():
        return {}
    n, k = jnp.size(model.initial_mean), 0
    if controls is not None and function_takes_controls(model):
        k = (1, *jnp.shape(as_floats("controls", controls))[1:])[-1]
    transition, emission = functions_of(model)
    if transition is not None:
        model = model.replace(transition=_opened("transition", transition, n, k))
    if emission is not None:
        model = model.replace(emission=_opened("emission", emission, n, 0))
    return {"model": model}


def _opened(name: str, function: Any, n: int, k: int) -> Any:
    """`function` of n state variables and k controls."""
    examples = [jnp.zeros(n), jnp.zeros(k)] if k else [jnp.zeros(n)]
    return opened(lambda state, control=None: call(name, function, state, control), *examples)


opening_closures = opening(_opened_model)
