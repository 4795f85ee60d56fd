"""An LDS with functions in it: its checks, and how the functions are called."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, Static
from probjax._core.arrays import is_traced
from probjax.lds import LDS, _model


class Functions(NamedTuple):
    """The model's functions, None where it has a matrix. Each is a callable pytree."""

    transition: Any
    emission: Any


def functions_of(model: LDS) -> Functions:
    return Functions(*(f if callable(f) else None for f in (model.transition, model.emission)))


def linear_part(model: LDS) -> LDS:
    """`model` with a zero matrix for each function, so that what serves an LDS serves it too."""
    n, dtype = jnp.size(model.initial_mean), jnp.result_type(model.initial_mean)
    rows = {"transition": n, "emission": (1, *jnp.shape(model.emission_cov))[-1]}
    names = [name for name in rows if callable(getattr(model, name))]
    return model.replace(**{name: jnp.zeros((rows[name], n), dtype) for name in names})


def function_takes_controls(model: LDS) -> bool:
    """Controls act through the control matrix if there is one."""
    return callable(model.transition) and model.control is None


def call(name: str, function: Any, state: Array, control: Array | None) -> Array:
    """The model's function `name` at one state, as an array of the state's type."""
    try:
        result = function(state) if control is None else function(state, control)
    except jax.errors.JAXTypeError:
        raise
    except TypeError as error:  # How Python refuses a count of arguments, and JAX a shape.
        given = "no control" if control is None else f"a control of shape {control.shape}"
        message = f"model.{name} cannot take a state of shape {state.shape} and {given}: {error}"
        raise ValueError(message) from error
    return jnp.asarray(result, state.dtype)


def evaluate(name: str, function: Any, size: int, control: Array | None, state: Array) -> Array:
    """`call`, for a result that must have `size` entries."""
    axis = "n" if name == "transition" else "m"
    result = call(name, function, state, control)
    return checks.with_shape(f"the result of model.{name}", result, axis, (size,))


def _check_model(name: str, model: LDS, arguments: Arguments) -> LDS:
    checked = _model.MODEL.check(name, linear_part(model), arguments)
    functions = functions_of(model)._asdict()
    return checked.replace(**{field: f for field, f in functions.items() if f is not None})


def _check_observations(name: str, observations: Array, arguments: Arguments) -> Array:
    linear = linear_part(arguments["model"])
    return _model.OBSERVATIONS.check(name, observations, {**arguments, "model": linear})


def _check_controls(name: str, controls: Array, arguments: Arguments) -> Array:
    linear = linear_part(arguments["model"])
    if function_takes_controls(arguments["model"]):
        width = controls.shape[-1] if controls.ndim > 1 else 1
        linear = linear.replace(control=jnp.zeros((len(linear.initial_mean), width)))
    return _model.CONTROLS.check(name, controls, {**arguments, "model": linear})


def _convert_angles(name: str, value: Any) -> Static:
    if is_traced(value):
        raise TypeError(f"{name} names coordinates, so it cannot be traced: make it static")
    entries = list(value) if jnp.iterable(value) else [value]
    if any(isinstance(entry, bool) or not hasattr(entry, "__index__") for entry in entries):
        raise ValueError(f"{name} must hold integer indices, but is {value!r}")
    return Static(tuple(map(operator.index, entries)))


MODEL = Argument(_model.MODEL.convert, _check_model)
OBSERVATIONS = Argument(_model.OBSERVATIONS.convert, _check_observations)
CONTROLS = Argument(_model.CONTROLS.convert, _check_controls)
ANGLES = Argument(_convert_angles)
