"""One elevator that answers calls."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int

from probjax._core import checks
from probjax._core.arguments import count
from probjax._core.arrays import as_floats
from probjax.mdp import MDP, from_function

# Any set of floors may call, so the model has 3 * floors * 4^floors entries.
_MAX_FLOORS = 10
_OPEN = 1


def elevator(
    num_floors: int = 5,
    *,
    arrival_probs: ArrayLike | Sequence[float] | None = None,
    discount: float | Array = 0.95,
) -> MDP:
    """A car that goes down a floor, opens its doors or goes up a floor (actions 0 to 2).

    State `floor * 2**num_floors + calls` has the car at `floor`, from 0, and a call waiting at
    floor f if bit f of `calls` is set. A step costs 1 for each waiting call. Then the car acts:
    opening clears the call at its floor, and the ends of the shaft block. Then new calls arrive.

    Args:
        num_floors: from 1 to 10.
        arrival_probs: the chance of a call in each step, for all floors or for each. By default
            it is 0.3 at floor 0, the lobby, and 0.05 elsewhere. A floor holds at most one call.
        discount: as in `MDP`.

    >>> elevator().transitions.probs.shape
    (160, 3, 32)
    """
    bits = _call_bits(num_floors)
    num_sets, num_floors = bits.shape
    if arrival_probs is None:
        arrival_probs = [0.3] + [0.05] * (num_floors - 1)
    chances = as_floats("arrival_probs", arrival_probs)
    if np.shape(chances) not in ((), (num_floors,)):
        raise checks.shape_error("arrival_probs", chances, f"[num_floors] = ({num_floors},) or ()")
    checks.require_fraction("arrival_probs", chances)
    probs = jnp.where(bits, chances, 1 - chances).prod(1)

    def successors(state: Array, action: Array) -> tuple[Array, Array, Array]:
        floor, calls = divmod(state, num_sets)
        left = jnp.where(action == _OPEN, calls & ~(1 << floor), calls)
        floor = jnp.clip(floor + action - _OPEN, 0, num_floors - 1)
        cost = jnp.bitwise_count(calls).astype(jnp.int32)
        return floor * num_sets + (left | jnp.arange(num_sets)), probs, -cost

    return from_function(successors, num_floors * num_sets, 3, discount)


def nearest_call(num_floors: int = 5) -> Int[Array, " S"]:
    """The policy for `elevator` that heads for the nearest call and opens there.

    Of two calls equally near it takes the lower. With no call it waits, with its doors open.

    >>> nearest_call(2).tolist()
    [1, 1, 2, 1, 1, 0, 1, 1]
    """
    bits = _call_bits(num_floors)
    floors = np.arange(bits.shape[1])
    distances = np.where(bits, np.abs(floors - floors[:, None, None]), np.inf)
    directions = np.sign(distances.argmin(-1) - floors[:, None]) * bits.any(1)
    return jnp.asarray(_OPEN + directions.ravel(), jnp.int32)


def _call_bits(num_floors: int) -> np.ndarray:
    """Whether each floor is in each set of calls: [2**num_floors, num_floors]."""
    num_floors = count(1).convert("num_floors", num_floors).value
    if num_floors > _MAX_FLOORS:
        raise ValueError(f"num_floors must be from 1 to {_MAX_FLOORS}, but is {num_floors}")
    return (np.arange(2**num_floors)[:, None] >> np.arange(num_floors)) % 2 == 1
