"""A world given as functions, and how each of them is called on one particle."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jaxtyping import PRNGKeyArray

from probjax._core import checks
from probjax._core.arrays import default_float
from probjax._core.pytree import Model

# An array, or a tuple or dictionary of arrays.
State = Any

TIME = ShapeDtypeStruct((), jnp.int32)


class World(Model):
    """A hidden state that can be sampled, and observations that can be scored.

    Each function takes one state. Without actions, the `action` arguments are left out. A function
    with the keyword-only parameter `time` is also given the step of its `state`, counted from 0.

    Attributes:
        initial: `(key) -> state`.
        transition: `(key, state, action) -> next state`.
        log_likelihood: `(observation, state) -> log p(observation | state)`: a scalar, or one term
            for each coordinate of the observation, which lets single coordinates be missing.
        emission: `(key, state) -> observation`. Needed for a policy to act on.
        transition_log_prob: `(next_state, state, action) -> log p(next_state | state, action)`,
            up to a term in `next_state` alone. It keeps smoothed trajectories apart.

    >>> walk = World(
    ...     initial=jax.random.normal,
    ...     transition=lambda key, state: state + jax.random.normal(key),
    ...     log_likelihood=lambda y, state: jax.scipy.stats.norm.logpdf(y, state),
    ... )
    """

    initial: Callable[..., State]
    transition: Callable[..., State]
    log_likelihood: Callable[..., Array]
    emission: Callable[..., Array] | None = None
    transition_log_prob: Callable[..., Array] | None = None


def call(name: str, function: Any, time: Any, *inputs: Any) -> Any:
    """A user's function, with arrays for its result. Inputs that are None are left out."""
    inputs = tuple(x for x in inputs if x is not None)
    try:
        result = function(*inputs, time=time) if _takes_time(function) else function(*inputs)
    except jax.errors.JAXTypeError:
        raise
    except TypeError as error:  # How Python refuses a count of arguments, and JAX a shape.
        given = ", ".join(map(_describe, inputs))
        raise ValueError(f"{name} cannot take the arguments ({given}): {error}") from error
    if result is None:
        raise ValueError(f"{name} must return a value, but returns None")
    return jax.tree.map(jnp.asarray, result, is_leaf=lambda x: isinstance(x, list))


def result_like(name: str, function: Any, *inputs: Any) -> Any:
    """The shapes and types of what `call` gives."""
    return jax.eval_shape(lambda time, xs: call(name, function, time, *xs), TIME, inputs)


def first_like(world: World, key: PRNGKeyArray) -> State:
    return jax.tree.map(_holding, result_like("world.initial", world.initial, key))


def state_like(world: World, key: PRNGKeyArray, action: Any) -> State:
    """The shapes of a state, in types that hold both a first state and a later one."""
    first = first_like(world, key)
    later = result_like("world.transition", world.transition, key, first, action)
    if _shapes(later) != _shapes(first):
        raise ValueError(
            f"the result of world.transition has shape {_shapes(later)}, but must have shape "
            f"{_shapes(first)}, like that of world.initial"
        )
    return jax.tree.map(_holding, first, later)


def emits_floats(world: World, key: PRNGKeyArray) -> bool:
    seen = result_like("world.emission", world.emission, key, first_like(world, key))
    return jnp.issubdtype(jnp.result_type(*jax.tree.leaves(seen)), jnp.floating)


def draw_first(world: World, key: PRNGKeyArray, like: State) -> State:
    return _cast(call("world.initial", world.initial, jnp.int32(0), key), like)


def draw_next(
    world: World, key: PRNGKeyArray, state: State, action: Array | None, time: Array
) -> State:
    return _cast(call("world.transition", world.transition, time, key, state, action), state)


def scalar(name: str, function: Any, time: Array, *inputs: Any) -> Array:
    """`call`, for a result that must be one float."""
    return as_float(
        checks.with_shape(
            f"the result of {name}", _one(call(name, function, time, *inputs)), "", ()
        )
    )


def as_float(array: Array) -> Array:
    return array.astype(default_float())


def particle_keys(key: PRNGKeyArray, number: int) -> PRNGKeyArray:
    """A key for each particle, from a `key` that has no other use."""
    if jax.random.key_impl(key) != "threefry2x32":
        return jax.random.split(key, number)
    # Threefry's streams are independent for any distinct keys, so these need no hashing.
    high, low = jax.random.key_data(key)
    words = jnp.full(number, high), low + jnp.arange(number, dtype=low.dtype)
    return jax.random.wrap_key_data(jnp.stack(words, -1), impl="threefry2x32")


def _holding(*arrays: Any) -> ShapeDtypeStruct:
    """All floats take the default type, whichever the functions return."""
    dtype = jnp.result_type(*arrays)
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return ShapeDtypeStruct(arrays[0].shape, default_float() if is_float else dtype)


def _one(result: Any) -> Any:
    return result.reshape(()) if getattr(result, "size", 0) == 1 else result


def _takes_time(function: Any) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get("time")
    except ValueError:  # Some built-in functions have no signature.
        return False
    return parameter is not None and parameter.kind == parameter.KEYWORD_ONLY


def _cast(state: State, like: State) -> State:
    return jax.tree.map(lambda x, y: x.astype(y.dtype), state, like)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(np.shape, tree)


def _describe(tree: Any) -> str:
    return str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)).replace("'", "")
