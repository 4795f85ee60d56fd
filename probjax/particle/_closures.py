"""Hands a kernel functions that hold no tracer but in their leaves."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.tree_util import Partial

from probjax._core.arguments import Arguments
from probjax._numerics.closures import opened, opening
from probjax.particle._arguments import CANDIDATES, FUNCTION, HISTORY, HORIZON
from probjax.particle._world import TIME, World, call, first_like, result_like, state_like


def _opened_arguments(arguments: Arguments) -> Arguments:
    kinds = HISTORY | {"candidates": CANDIDATES, "utility": FUNCTION, "policy": FUNCTION}
    given = {
        name: kind.convert(name, arguments[name])
        for name, kind in kinds.items()
        if arguments.get(name) is not None or name in ("key", "world", "observations")
    }
    key, world, observations = given["key"], given["world"], given["observations"]
    if observations.size == 0 or observations.ndim == 0:
        return {}  # The kernel refuses these.
    action = _entry_like([given[name] for name in ("actions", "candidates") if name in given])
    if action is not None and "candidates" not in given and len(given["actions"]) == 0:
        state, moves = first_like(world, key), {}
    else:
        state = state_like(world, key, action)
        moves = {"transition": (key, state, action), "transition_log_prob": (state, state, action)}
    inputs = {
        "initial": (key,),
        "log_likelihood": (_entry_like([observations]), state),
        "emission": (key, state),
        **moves,
    }
    functions = {
        field: _opened(f"world.{field}", function, *inputs[field])
        for field, function in vars(world).items()
        if function is not None and field in inputs
    }
    # A transition that is never taken is dropped, with whatever it closes over.
    replacements: dict[str, Any] = {"world": World(**{"transition": _stay, **functions})}
    if "statistic" in given:
        replacements["statistic"] = _opened("statistic", given["statistic"], state)
    if "policy" in given and world.emission is not None:
        seen = result_like("world.emission", world.emission, key, state)
        replacements["policy"] = _opened("policy", given["policy"], key, seen)
    if "utility" in given:
        examples = _utility_inputs(arguments, state, action, len(observations))
        replacements["utility"] = _opened("utility", given["utility"], *examples)
    return replacements


def _utility_inputs(arguments: Arguments, state: Any, action: Any, num_steps: int) -> tuple:
    kind, length = arguments["utility_of"], arguments["horizon"]
    if kind == "step":
        return state, action, state
    if kind not in ("future", "trajectory"):
        return (state,)
    length = HORIZON.convert("horizon", length).value + (num_steps if kind == "trajectory" else 0)
    return (jax.tree.map(lambda x: ShapeDtypeStruct((length, *x.shape), x.dtype), state),)


def _entry_like(series: list[Any]) -> ShapeDtypeStruct | None:
    if not series:
        return None
    return ShapeDtypeStruct(series[-1].shape[1:], jnp.result_type(*series))


def _opened(name: str, function: Any, *examples: Any) -> Partial:
    examples = tuple(x for x in examples if x is not None)
    program = opened(lambda time, *inputs: call(name, function, time, *inputs), TIME, *examples)
    return Partial(_with_time, program)


def _with_time(function: Partial, *inputs: Any, time: Array) -> Any:
    return function(time, *inputs)


def _stay(key: Array, state: Any, *action: Array) -> Any:
    return state


opening_closures = opening(_opened_arguments)
