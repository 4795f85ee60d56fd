"""From a world, which says what happens, to a POMDP, which also says what it is worth."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probjax._core import checks
from probjax._core.arguments import FRACTION, Argument, Arguments
from probjax._core.arrays import as_floats
from probjax._core.kernel import kernel
from probjax.decision._arguments import WORLD
from probjax.decision._world import World
from probjax.pomdp._model import POMDP


def _check_rewards(name: str, rewards: Array, arguments: Arguments) -> Array:
    shape = arguments["world"].transitions.shape[-3:]
    if rewards.shape not in (shape[:1], shape[:2], shape):
        raise checks.shape_error(name, rewards, f"[S], [S, A] or [S, A, S] = {shape}")
    checks.require_finite(name, rewards)
    return rewards


@kernel(world=WORLD, rewards=Argument(as_floats, _check_rewards), discount=FRACTION)
def from_world(world: World, rewards: Float[Array, "S ..."], discount: float | Array) -> POMDP:
    """The POMDP of a world that does not vary with time. Rewards are as in an MDP.

    A world's agent also sees the first state: `update` with None for the action takes that in.

    >>> from_world(World([1], [[[1]]], [[1]]), [2], 0.5).emissions.shape
    (1, 1)
    """
    for name, axes in {"transitions": ("S", "A", "S"), "emissions": ("S", "O")}.items():
        if (table := getattr(world, name)).ndim > len(axes):
            raise checks.shape_error(f"world.{name}", table, f"[{', '.join(axes)}], without time")
    return POMDP(world.initial, world.transitions, world.emissions, rewards, jnp.asarray(discount))
