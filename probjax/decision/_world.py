"""The model, and its tables at given steps."""

from jax import Array
from jaxtyping import Float

from probjax._core import checks
from probjax._core.pytree import Model


class World(Model):
    """A hidden state that the agent observes and then acts on.

    s[0]   ~ initial
    o[t]   ~ emissions[s[t]]
    a[t]   ~ policy[o[t]], or as the agent decides
    s[t+1] ~ transitions[s[t], a[t]]

    `transitions`, `emissions` and a policy may each have a leading time axis, as long as a
    question needs or longer.

    >>> World([1], [[[1], [1]]], [[0.5, 0.5]])
    World(initial=[1.], transitions=[[[1.], [1.]]], emissions=[[0.5, 0.5]])
    """

    initial: Float[Array, " S"]
    transitions: Float[Array, "*T S A S"]
    emissions: Float[Array, "*T S O"]


def num_actions(world: World) -> int:
    return world.transitions.shape[-2]


def num_symbols(world: World) -> int:
    return world.emissions.shape[-1]


def transitions_at(world: World, steps: int | slice) -> Float[Array, "*T S A S"]:
    return _at("world.transitions", world.transitions, 3, steps)


def emissions_at(world: World, steps: int | slice) -> Float[Array, "*T S O"]:
    return _at("world.emissions", world.emissions, 2, steps)


def policy_at(policy: Array, steps: slice) -> Float[Array, "*T O A"]:
    return _at("policy", policy, 2, steps)


def require_constant(world: World, policy: Array | None, reason: str) -> None:
    """Refuse a time axis. `reason` follows the shape wanted in the message."""
    for name, table, axes in [
        ("world.transitions", world.transitions, ["S", "A", "S"]),
        ("world.emissions", world.emissions, ["S", "O"]),
        ("policy", policy, ["O", "A"]),
    ]:
        if table is not None and table.ndim > len(axes):
            raise checks.shape_error(name, table, f"[{', '.join(axes)}]{reason}")


def _at(name: str, table: Array, rank: int, steps: int | slice) -> Array:
    """The entries for `steps`, or the whole table if it has no time axis."""
    if table.ndim == rank:
        return table
    needed = steps.stop if isinstance(steps, slice) else steps + 1
    if len(table) < needed:
        wanted = f"{(needed, *table.shape[1:])} or longer: step {needed - 1} is needed"
        raise checks.shape_error(name, table, wanted)
    return table[steps]
