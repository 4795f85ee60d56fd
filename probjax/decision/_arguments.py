"""The checks on worlds, policies, utilities, histories and batches of episodes."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, Static, count, instance_of
from probjax._core.arrays import as_floats, as_indices, as_symbols
from probjax._core.sequences import BATCH, as_batch, paddable, without_padding
from probjax.decision._world import World, num_actions, num_symbols


def _check_world(name: str, world: World, _: Arguments) -> World:
    initial = jnp.atleast_1d(world.initial)
    transitions, emissions, size = world.transitions, world.emissions, len(initial)
    if initial.ndim != 1 or size == 0:
        raise checks.shape_error(f"{name}.initial", initial, "[S], with S at least 1")
    if not _is_table(transitions, 3) or transitions.shape[-3::2] != (size, size):
        wanted = f"[S, A, S] = ({size}, A, {size}), or [T, S, A, S]"
        raise checks.shape_error(f"{name}.transitions", transitions, wanted)
    if not _is_table(emissions, 2) or emissions.shape[-2] != size:
        wanted = f"[S, O] = ({size}, O), or [T, S, O]"
        raise checks.shape_error(f"{name}.emissions", emissions, wanted)
    return World(
        checks.normalized(f"{name}.initial", initial),
        checks.normalized(f"{name}.transitions", transitions),
        checks.normalized(f"{name}.emissions", emissions),
    )


def _is_table(array: Array, rank: int) -> bool:
    return array.ndim in (rank, rank + 1) and array.size > 0


def _check_policy(name: str, policy: Array, arguments: Arguments) -> Array:
    shape = num_symbols(arguments["world"]), num_actions(arguments["world"])
    if not _is_table(policy, 2) or jnp.shape(policy)[-2:] != shape:
        raise checks.shape_error(name, policy, f"[O, A] = {shape}, or [T, O, A]")
    return checks.normalized(name, policy)


def _convert_policy(name: str, policy: Any) -> Any:
    if policy is None:
        raise ValueError(f"{name} must be given, but is None")
    return as_floats(name, policy)


def _check_utility(name: str, utility: Array, arguments: Arguments) -> Array:
    shape = arguments["world"].transitions.shape[-3:]
    if utility.shape not in (shape[:1], shape[:2], shape):
        wanted = f"[S] = {shape[:1]}, [S, A] = {shape[:2]} or [S, A, S] = {shape}"
        raise checks.shape_error(name, utility, wanted)
    checks.require_finite(name, utility)
    return utility


def _convert_horizon(name: str, horizon: Any) -> Static:
    return Static(None) if horizon is None else count(1).convert(name, horizon)


def _as_series(name: str, indices: Array, start: int, stop: int) -> Array:
    if indices.ndim > 1:
        raise checks.shape_error(name, indices, "[t], with one index a step")
    checks.require_indices(name, indices, start, stop)
    return jnp.atleast_1d(indices)


def _check_observations(name: str, observations: Array, arguments: Arguments) -> Array:
    return _as_series(name, observations, -1, num_symbols(arguments["world"]))


def _check_observations_so_far(name: str, observations: Array, arguments: Arguments) -> Array:
    """A choice made before any observation is one made after a missing one."""
    observations = _check_observations(name, observations, arguments)
    return observations if len(observations) else jnp.full(1, -1, jnp.int32)


def _check_actions(name: str, actions: Array, arguments: Arguments) -> Array:
    series = _as_series(name, actions, 0, num_actions(arguments["world"]))
    length = len(arguments["observations"])
    if len(series) not in (length, length - 1):
        raise checks.shape_error(name, actions, f"({length},), with an action for each observation")
    return series


def _check_earlier_actions(name: str, actions: Array, arguments: Arguments) -> Array:
    series = _as_series(name, actions, 0, num_actions(arguments["world"]))
    if len(series) != (length := len(arguments["observations"]) - 1):
        wanted = f"({length},): the action after the last observation is the one being chosen"
        raise checks.shape_error(name, actions, wanted)
    return series


def _check_states(name: str, states: Array, arguments: Arguments) -> Array:
    return _as_series(name, states, 0, len(arguments["world"].initial))


def _check_observation_batch(name: str, observations: Array, arguments: Arguments) -> Array:
    if observations.ndim > 2:
        raise checks.shape_error(name, observations, "[T] or [B, T]")
    batch = as_batch(name, observations, arguments["lengths"], 0)
    world = arguments.get("world")
    size = arguments["num_symbols"].value if world is None else num_symbols(world)
    checks.require_indices(name, batch.reshape(observations.shape), -1, size)
    return batch


def _check_action_batch(name: str, actions: Array, arguments: Arguments) -> Array:
    """[B, T], with 0 where an action leads to no further step."""
    (number, longest), lengths = arguments["observations"].shape, arguments["lengths"]
    batch = actions[None] if actions.ndim == 1 else actions
    if batch.shape not in ((number, longest), (number, longest - 1)):
        wanted = f"[B, T] = {(number, longest)}, or [B, T - 1]"
        raise checks.shape_error(name, actions, wanted)
    world = arguments.get("world")
    size = arguments["num_actions"].value if world is None else num_actions(world)
    lengths = longest if lengths is None else checks.with_shape("lengths", lengths, "B", (number,))
    moves = without_padding(batch, lengths - 1, 0)  # pyright: ignore
    # The last action of an episode is not used, so it may be missing.
    used = jnp.where(batch == -1, moves, without_padding(batch, lengths, 0))  # pyright: ignore
    checks.require_indices(name, used.reshape(actions.shape), 0, size)
    return checks.over_steps(name, moves.T, longest, 0).T


WORLD = Argument(instance_of(World), _check_world)
POLICY = Argument(_convert_policy, _check_policy)
UTILITY = Argument(as_floats, _check_utility)
HORIZON_OR_NONE = Argument(_convert_horizon)
STATES = Argument(as_indices, _check_states)

HISTORY = {
    "world": WORLD,
    "observations": Argument(as_symbols, _check_observations),
    "actions": Argument(as_indices, _check_actions),
    "policy": POLICY,
}
HISTORY_BEFORE_CHOICE = HISTORY | {
    "observations": Argument(as_symbols, _check_observations_so_far),
    "actions": Argument(as_indices, _check_earlier_actions),
}
EPISODES = BATCH | {
    "world": WORLD,
    "observations": paddable(Argument(as_symbols, _check_observation_batch)),
    "actions": Argument(as_symbols, _check_action_batch),
}
