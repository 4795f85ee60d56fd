"""Ready-made models."""

from probjax.problems._elevator import elevator, nearest_call
from probjax.problems._exploration import chain, double_loop, river_swim
from probjax.problems._grid import grid_world
from probjax.problems._maze import corner_grid, flag_maze
from probjax.problems._radar import radar
from probjax.problems._range_bearing import range_bearing_radar
from probjax.problems._tiger import tiger

__all__ = [
    "chain",
    "corner_grid",
    "double_loop",
    "elevator",
    "flag_maze",
    "grid_world",
    "nearest_call",
    "radar",
    "range_bearing_radar",
    "river_swim",
    "tiger",
]
