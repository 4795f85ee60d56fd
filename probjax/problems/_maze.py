"""Slippery mazes that pay at a goal and then start again."""

import numpy as np
from jax import Array

from probjax._core.arguments import count
from probjax.mdp import MDP
from probjax.problems._grid import neighbours_of, parse, slippery

_DEARDEN = """
    S # F . # . G
    . # . . # . .
    . . . . . . .
    # # . . . # #
    . . . . . . F
    F . . . . . #
"""
_MOST_STATES = 2**24


def flag_maze(
    text_map: str = _DEARDEN, *, slip: float | Array = 0.1, discount: float | Array = 0.95
) -> MDP:
    """Collect flags and carry them to the goal. The default is Dearden's maze.

    The moves are those of `grid_world`. Entering a flag's cell collects it. Any action in a goal
    pays the number of flags held, or 1 if the map has none, and starts afresh.

    State `cell + number of cells * flags` holds flag f if bit f of `flags` is set. Cells and flags
    are numbered in reading order from the start on, and round to it, so the start is state 0.

    Args:
        text_map: one line per row: "S" is the start, "G" a goal, "F" a flag, "." free and "#" a
            wall.

    >>> flag_maze().rewards.shape
    (264,)
    """
    cells = parse(text_map, set("SGF.#"))
    kinds = cells[cells != "#"]
    starts, goals = (kinds == "S").sum(), (kinds == "G").sum()
    if starts != 1 or goals == 0:
        raise ValueError(f"text_map must have one S and a G, but has {starts} S and {goals} G")
    first, size = (kinds == "S").argmax(), len(kinds)
    kinds, neighbours = np.roll(kinds, -first), np.roll(neighbours_of(cells) - first, -first, 0)
    is_flag, is_goal = kinds == "F", kinds == "G"
    num_flags = int(is_flag.sum())
    if size << num_flags > _MOST_STATES:
        limit = f"more than {_MOST_STATES:,} states"
        raise ValueError(f"text_map has {size} cells and {num_flags} flags, which make {limit}")
    bits = is_flag.astype(int) << np.maximum(is_flag.cumsum() - 1, 0)
    held, neighbours = np.arange(1 << num_flags), neighbours % size
    arrivals = neighbours + size * (held[:, None, None] | bits[neighbours])
    arrivals = np.where(is_goal[:, None], 0, arrivals).reshape(-1, 4)
    rewards = np.outer(np.bitwise_count(held) if num_flags else 1, is_goal).ravel()
    return MDP(slippery(arrivals, slip), rewards, discount)  # pyright: ignore


def corner_grid(size: int, *, slip: float | Array = 0.2, discount: float | Array = 0.95) -> MDP:
    """A `flag_maze` without flags or walls: a square, from one corner to the opposite one.

    >>> from probjax import mdp
    >>> print(f"{mdp.solve(corner_grid(5)).values[0]:.4f}")
    1.4386
    """
    size = count(2).convert("size", size).value
    cells = np.array(list("S" + "." * (size**2 - 2) + "G")).reshape(size, size)
    return flag_maze("\n".join(map("".join, cells)), slip=slip, discount=discount)
