"""How the kernels take a world, a history, and other functions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from probjax._core import checks
from probjax._core.arguments import FRACTION, STANDARD, Argument, Arguments, count, instance_of
from probjax._core.arrays import as_array, as_data, as_floats, as_indices, default_float
from probjax.particle._world import World, emits_floats


def _convert_function(name: str, function: Any) -> Any:
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    # A bare function is no JAX type. A callable pytree of arrays is one already.
    return Partial(function) if any(map(callable, jax.tree.leaves(function))) else function


def _convert_world(name: str, value: Any) -> World:
    world = instance_of(World)(name, value)
    for field, function in vars(world).items():
        if function is not None:
            _convert_function(f"{name}.{field}", function)
    return world


def _convert_key(name: str, value: Any) -> Any:
    key = STANDARD["key"].convert(name, value)
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if is_typed else jax.random.wrap_key_data(key)


def _convert_series(name: str, value: Any) -> Any:
    """Integers stay integers, since a function may use them as indices."""
    array = as_array(name, value)
    if array.dtype.kind in "biu":
        return as_indices(name, array)
    return as_data(name, array, ordered=True)


def _convert_actions(name: str, value: Any) -> Any:
    array = as_array(name, value)
    is_whole = array.dtype.kind in "biu" or array.size == 0
    return as_indices(name, array) if is_whole else as_floats(name, array)


def _convert_candidates(name: str, value: Any) -> Any:
    if as_array(name, value).ndim == 0:
        return np.arange(count(1).convert(name, value).value, dtype=np.int32)
    return _convert_actions(name, value)


def _check_observations(name: str, observations: Array, arguments: Arguments) -> Array:
    """Among integers, -1 is a gap or a measurement. Only the world's emission can say which."""
    if observations.ndim == 0 or observations.size == 0:
        raise checks.shape_error(name, observations, "[T, ...], with at least one step")
    key, world = arguments["key"], arguments["world"]
    if jnp.issubdtype(observations.dtype, jnp.floating):
        checks.require_no_infinity(name, observations)
    elif world.emission is None:
        demand = (
            "be floats, with NaN for a gap, unless world.emission shows whether an integer -1 is "
            "a gap or a measurement"
        )
        checks.require(name, demand, _is_unambiguous, observations)
    elif emits_floats(world, key):
        return observations.astype(default_float())
    else:
        checks.require(name, "be symbols or counts, or -1 for a gap", _is_symbol, observations)
    return observations


def _is_unambiguous(observations: Array) -> Array:
    return observations != -1


def _is_symbol(observations: Array) -> Array:
    return observations >= -1


def _actions(*spare: int) -> Argument:
    """Actions that are fewer than the observations by one of the numbers in `spare`."""

    def check(name: str, actions: Array, arguments: Arguments) -> Array:
        num_steps = len(arguments["observations"])
        lengths = [num_steps - fewer for fewer in spare]
        if actions.ndim == 0 or len(actions) not in lengths:
            wanted = f"({' or '.join(map(str, lengths))}, ...), after {num_steps} observations"
            raise checks.shape_error(name, actions, wanted)
        actions = actions[: lengths[0]]
        checks.require_finite(name, actions)
        return actions

    return Argument(_convert_actions, check)


def _check_candidates(name: str, candidates: Array, arguments: Arguments) -> Array:
    actions = arguments["actions"]
    if candidates.ndim == 0 or len(candidates) == 0:
        raise checks.shape_error(name, candidates, "[A, ...], with at least one action")
    if actions is not None and len(actions) and actions.shape[1:] != candidates.shape[1:]:
        wanted = f"{(len(candidates), *actions.shape[1:])}, to match the past actions"
        raise checks.shape_error(name, candidates, wanted)
    checks.require_finite(name, candidates)
    return candidates


FUNCTION = Argument(_convert_function)
CANDIDATES = Argument(_convert_candidates, _check_candidates)
HORIZON = count(1)
ACTIONS_BETWEEN, ACTIONS_AFTER = _actions(1), _actions(0)
HISTORY = {
    "key": Argument(_convert_key),
    "world": Argument(_convert_world),
    "observations": Argument(_convert_series, _check_observations),
    "actions": _actions(1, 0),
    "num_particles": count(20),
    "resample_below": FRACTION,
    "statistic": FUNCTION,
}
