"""Ready-made models."""

from probjax.problems._grid import grid_world
from probjax.problems._radar import radar

__all__ = ["grid_world", "radar"]
