"""From a world, which says what happens, to a POMDP, which also says what it is worth."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probjax._core.arguments import FRACTION
from probjax._core.kernel import kernel
from probjax.decision._arguments import UTILITY, WORLD
from probjax.decision._world import World, require_constant
from probjax.pomdp._model import POMDP


@kernel(world=WORLD, rewards=UTILITY, discount=FRACTION)
def from_world(world: World, rewards: Float[Array, "S ..."], discount: float | Array) -> POMDP:
    """The POMDP of a world that does not vary with time. Rewards are as in an MDP.

    A world's agent also sees the first state: `update` with None for the action takes that in.

    >>> from_world(World([1], [[[1]]], [[1]]), [2], 0.5).emissions.shape
    (1, 1)
    """
    require_constant(world, None, ", without time")
    return POMDP(world.initial, world.transitions, world.emissions, rewards, jnp.asarray(discount))
