"""Ready-made models."""

from probjax.problems._grid import grid_world
from probjax.problems._radar import radar
from probjax.problems._range_bearing import range_bearing_radar

__all__ = ["grid_world", "radar", "range_bearing_radar"]
