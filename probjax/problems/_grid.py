"""Robot navigation on a map drawn in text."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._core.arguments import FRACTION
from probjax.mdp import MDP, Sparse

_MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])  # up, right, down, left


def grid_world(
    text_map: str,
    *,
    slip: float | Array = 0.2,
    step_reward: float | Array = -0.04,
    rewards: Mapping[str, float | Array] | None = None,
    discount: float | Array = 1.0,
) -> MDP:
    """A robot that moves up, right, down or left (actions 0 to 3) until it reaches an exit.

    The states are the cells that are not walls, in reading order, and then one absorbing state
    for after the exit. The defaults are those of Russell and Norvig's 4x3 world.

    Args:
        text_map: one line per row: "." is free, "#" a wall, and a key of `rewards` an exit.
            Spaces and blank lines are ignored.
        slip: the chance of moving to one side or the other instead. Walls and edges block.
        step_reward: the reward for each step spent in a free cell.
        rewards: the reward of each kind of exit; by default {"+": 1, "-": -1}.
        discount: as in `MDP`.

    >>> from probjax import mdp
    >>> mdp.solve(grid_world(". . +", slip=0, step_reward=-0.25)).values.tolist()
    [0.5, 0.75, 1.0, 0.0]
    """
    exits = {"+": 1.0, "-": -1.0} if rewards is None else rewards
    cells = parse(text_map, {".", "#", *exits})
    kinds = np.append(cells[cells != "#"], "#")
    end = len(kinds) - 1
    arrivals = np.where(kinds[:, None] == ".", np.vstack([neighbours_of(cells), [end] * 4]), end)
    payments = sum((kinds == kind) * jnp.asarray(reward) for kind, reward in exits.items())
    payments += (kinds == ".") * jnp.asarray(step_reward)
    return MDP(slippery(arrivals, slip), payments, discount)  # pyright: ignore


def neighbours_of(cells: np.ndarray) -> np.ndarray:
    """Where each of the four moves leads from each cell that is no wall, in reading order."""
    rows, columns = np.nonzero(cells != "#")
    own, numbers = np.arange(len(rows)), np.full(np.add(cells.shape, 2), -1)
    numbers[rows + 1, columns + 1] = own
    neighbours = numbers[rows[:, None] + 1 + _MOVES[:, 0], columns[:, None] + 1 + _MOVES[:, 1]]
    return np.where(neighbours < 0, own[:, None], neighbours)


def checked_slip(slip: float | Array) -> Array:
    return FRACTION.check("slip", FRACTION.convert("slip", slip), {})


def slippery(arrivals: np.ndarray, slip: float | Array) -> Sparse:
    """Moves that lead to `arrivals[state, move]`, or with probability `slip` go to a side."""
    slip = checked_slip(slip)
    next_states = arrivals[:, (np.arange(4)[:, None] + [0, 1, -1]) % 4]
    probs = jnp.broadcast_to(jnp.array([1 - slip, slip / 2, slip / 2]), next_states.shape)
    return Sparse(jnp.asarray(next_states), probs)


def parse(text_map: str, known: set[str]) -> np.ndarray:
    rows = [list("".join(line.split())) for line in text_map.splitlines() if line.strip()]
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"text_map row {number} has {len(row)} cells, but row 1 has {len(rows[0])}"
            )
        if unknown := set(row) - known:
            raise ValueError(
                f"text_map row {number} has {min(unknown)!r}, not one of {sorted(known)}"
            )
    if all(cell == "#" for row in rows for cell in row):
        raise ValueError("text_map has no cell to stand on")
    return np.array(rows)
