"""Models given by a function of one state and one action."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core import checks
from probjax._core.arguments import count
from probjax._core.arrays import as_floats, as_indices
from probjax._core.kernel import full_precision
from probjax._numerics.program import Program, trace
from probjax.mdp._model import MDP, Sparse

_MAX_PAIRS = 2**31 - 1
_BLOCK_ENTRIES = 2**18
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@full_precision
def from_function(
    successors: Callable[[Array, Array], Any],
    num_states: int,
    num_actions: int,
    discount: float | Array,
) -> MDP:
    """The sparse MDP in which `successors(state, action)` says what happens next.

    It is differentiable in whatever `successors` closes over.

    Args:
        successors: written with `jax.numpy` for one state and one action, both int32 scalars.
            It returns `(next_states[B], probs[B], rewards)`, with one reward or one per
            successor; -inf forbids the action. A sure step is `(next_state, 1, reward)`.
        num_states, num_actions: S and A.
        discount: as in `MDP`.

    >>> def ring(state, action):
    ...     return [(state + action) % 3, state], [0.9, 0.1], state == 2
    >>> from_function(ring, 3, 2, 0.9).transitions.next_states[:, 1].tolist()
    [[1, 0], [2, 1], [0, 2]]
    """
    if not callable(successors):
        raise ValueError(
            f"successors must be a function of a state and an action, but is {successors!r}"
        )
    num_states = count(1).convert("num_states", num_states).value
    num_actions = count(1).convert("num_actions", num_actions).value
    if num_states * num_actions > _MAX_PAIRS:
        raise ValueError(
            f"num_states * num_actions must be at most {_MAX_PAIRS}, to be indexed in int32, "
            f"but is {num_states} * {num_actions} = {num_states * num_actions}"
        )
    try:
        program, closure = trace(lambda pair: _outcome(successors(*pair)), jnp.zeros(2, jnp.int32))
    except _NEEDS_VALUES as error:
        raise ValueError(
            "successors must be written with jax.numpy, but asked for the value of a traced "
            "array: use jnp.where for `if`, and jnp.asarray(table)[state] to look up"
        ) from error
    next_states, probs, rewards = _tabulate(program, num_states, num_actions, closure)
    return MDP(Sparse(next_states, probs), rewards, discount)  # pyright: ignore[reportArgumentType]


def _outcome(result: Any) -> tuple[Array, Array, Array]:
    """What `successors` returned, as next_states [B], probs [B], and rewards [] or [B]."""
    if not isinstance(result, tuple | list) or len(result) != 3:
        seen = f"{len(result)} values" if isinstance(result, tuple | list) else repr(result)
        raise ValueError(f"successors must return (next_states, probs, rewards), not {seen}")
    names = [f"successors' {part}" for part in ("next_states", "probs", "rewards")]
    next_states, probs, rewards = map(_as_numbers, names, result, strict=True)
    probs, rewards = as_floats(names[1], probs), as_floats(names[2], rewards)
    if next_states.ndim > 1 or next_states.size == 0:
        raise checks.shape_error(names[0], next_states, "[B] with B at least 1, or ()")
    # Floats would skip states above 2^24 without a sign.
    if next_states.dtype.kind not in "biu":
        raise ValueError(f"{names[0]} must be integers, but their type is {next_states.dtype}")
    shape = (next_states.size,)
    for name, part in zip(names[1:], (probs, rewards), strict=True):
        if part.shape not in ((), (1,), shape):
            raise checks.shape_error(name, part, f"[B] = {shape}, like next_states, or ()")
    next_states = jnp.reshape(as_indices(names[0], next_states), shape)
    return next_states, jnp.broadcast_to(probs, shape), rewards.squeeze()


def _as_numbers(name: str, part: Any) -> Array:
    try:
        return jnp.asarray(part)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be an array of numbers, but is {part!r}") from error


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _tabulate(
    program: Program, num_states: int, num_actions: int, closure: list[Array]
) -> list[Array]:
    """The program's results for every state and action.

    They are written in place, a block of states at a time, to keep intermediate arrays small.
    """

    def row(state: Array) -> list[Array]:
        actions = jnp.arange(num_actions, dtype=jnp.int32)
        return jax.vmap(lambda action: program(jnp.stack([state, action]), closure))(actions)

    rows = jax.eval_shape(row, jnp.int32(0))
    size = min(num_states, max(1, _BLOCK_ENTRIES // rows[0].size))

    def fill(tables: list[Array], start: Array) -> tuple[list[Array], None]:
        parts = zip(tables, jax.vmap(row)(start + jnp.arange(size, dtype=jnp.int32)), strict=True)
        return [lax.dynamic_update_slice_in_dim(table, x, start, 0) for table, x in parts], None

    # The last block overlaps the one before, so that no state is out of range.
    starts = jnp.minimum(jnp.arange(0, num_states, size, dtype=jnp.int32), num_states - size)
    return lax.scan(fill, [jnp.zeros((num_states, *x.shape), x.dtype) for x in rows], starts)[0]
