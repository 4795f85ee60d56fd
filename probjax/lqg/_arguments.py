"""The checks on systems, costs and controllers, and on their time axes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, count
from probjax._core.arrays import as_array, as_floats, as_indices
from probjax._numerics.gaussian import checked_cov
from probjax.lds._model import LDS, MODEL, Belief, Filtered, varying_fields
from probjax.lqg._problem import Controller, Solution


def require_steps(num_steps: int | None, **matrices: Array) -> None:
    """Matrices with a time axis must have an entry for each of a finite number of steps."""
    for name, matrix in matrices.items():
        if matrix.ndim == 3:
            if num_steps is None:
                raise _needs_horizon(name, matrix)
            checks.over_steps(name, matrix, num_steps, None)


def require_constant(system: LDS) -> None:
    for field, array in varying_fields(system).items():
        raise _needs_horizon(f"system.{field}", array)


def _needs_horizon(name: str, array: Array) -> ValueError:
    return checks.shape_error(name, array, f"{array.shape[1:]}, unless a horizon is given")


def _check_system(name: str, system: LDS, arguments: Arguments) -> LDS:
    if system.control is None or system.control.size == 0:
        raise ValueError(f"{name}.control must be given: the matrix by which controls move states")
    return MODEL.check(name, system, arguments)


def _sizes(arguments: Arguments) -> dict[str, int]:
    return dict(zip("nk", arguments["system"].control.shape[-2:], strict=True))


def _shaped(name: str, array: Array, axes: str, sizes: dict[str, int]) -> Array:
    """`array` with the named axes, after a time axis if it has one."""
    shape = tuple(sizes[axis] for axis in axes)
    if jnp.ndim(array) == len(axes) + 1:
        axes, shape = "T" + axes, (len(array), *shape)
    return checks.with_shape(name, array, ", ".join(axes), shape)


def _cost(axes: str) -> Argument:
    def check(name: str, cost: Array, arguments: Arguments) -> Array:
        return checked_cov(name, _shaped(name, cost, axes, _sizes(arguments)), singular=True)

    return Argument(as_floats, check)


def _check_terminal_cost(name: str, cost: Array, arguments: Arguments) -> Array:
    if arguments["horizon"] is None:
        raise ValueError(f"{name} needs a horizon, but that is None")
    cost = checks.with_shape(name, cost, "n, n", (_sizes(arguments)["n"],) * 2)
    return checked_cov(name, cost, singular=True)


def _convert_controller(name: str, value: Any) -> Controller:
    if isinstance(value, Solution):
        return Controller(as_floats(name, value.gain), as_floats(f"{name}.offset", value.offset))
    return Controller(as_floats(name, value))


def _check_controller(name: str, controller: Controller, arguments: Arguments) -> Controller:
    gain, offset = controller
    if "system" in arguments:
        sizes = _sizes(arguments)
    else:
        sizes = dict(zip("kn", jnp.atleast_2d(gain).shape[-2:], strict=True))
    if 1 in sizes.values() and jnp.shape(gain) == (sizes["k"] * sizes["n"],):
        gain = gain.reshape(sizes["k"], sizes["n"])
    gain = _shaped(name, gain, "kn", sizes)
    checks.require_finite(name, gain)
    if offset is not None:
        axes = "T, k" if gain.ndim == 3 else "k"
        offset = checks.with_shape(f"{name}.offset", offset, axes, gain.shape[:-1])
        checks.require_finite(f"{name}.offset", offset)
    return Controller(gain, offset)


def _horizon_of_gain(given: Arguments) -> int | None:
    gain = given["gain"]
    shape = np.shape(gain.gain if isinstance(gain, Solution) else as_array("gain", gain))
    return shape[0] if len(shape) == 3 else None


def _convert_mean(name: str, belief: Any) -> Any:
    belief = belief.last if isinstance(belief, Filtered) else belief
    return as_floats(name, belief.mean if isinstance(belief, Belief) else belief)


def _check_mean(name: str, mean: Array, arguments: Arguments) -> Array:
    checks.require_finite(name, mean)
    return checks.with_shape(name, mean, "n", arguments["controller"].gain.shape[-1:])


def _check_step(name: str, step: Array, arguments: Arguments) -> Array:
    gain = arguments["controller"].gain
    if gain.ndim == 3:
        checks.require_indices(name, step, 0, len(gain))
    return checks.with_shape(name, step, "", ())


SYSTEM = MODEL._replace(check=_check_system)
CONTROLLER = Argument(_convert_controller, _check_controller)
MEAN = Argument(_convert_mean, _check_mean)
STEP = Argument(as_indices, _check_step)
HORIZON_OF_GAIN = count(1)._replace(infer=_horizon_of_gain)
PROBLEM = {
    "system": SYSTEM,
    "state_cost": _cost("nn"),
    "control_cost": _cost("kk"),
    "horizon": count(1),
    "terminal_cost": Argument(as_floats, _check_terminal_cost),
}
