"""Pictures of models and results. Each function draws on `ax`, or a new figure, and returns it.

They need matplotlib, from the `plot` extra, and import it only when called.
"""

from probjax.plot._alphas import alphas
from probjax.plot._curves import curve, history
from probjax.plot._grid import grid
from probjax.plot._mixture import mixture
from probjax.plot._states import states
from probjax.plot._track import track

__all__ = ["alphas", "curve", "grid", "history", "mixture", "states", "track"]
