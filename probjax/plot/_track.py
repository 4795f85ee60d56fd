"""An estimated trajectory with its uncertainty, against time or in the plane."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from probjax import lds, particle
from probjax._core.checks import shape_error
from probjax.plot import _inputs
from probjax.plot._canvas import axes_or_new, draw_band, draw_dots, draw_line, short_ticks
from probjax.plot._gaussians import Marginals, marginals
from probjax.plot._thinning import outline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OBSERVED: dict[str, Any] = {"color": "0.55", "label": "observed"}
_TRUTH: dict[str, Any] = {"color": "k", "linestyle": "--", "linewidth": 1, "label": "truth"}


def track(
    result: Any,
    observations: Any = None,
    *,
    truth: Any = None,
    dims: int | tuple[int, int] = 0,
    times: Any = None,
    level: float = 0.95,
    num_ellipses: int = 20,
    color: Any = None,
    label: str | None = "estimate",
    ax: Axes | None = None,
) -> Axes:
    """One coordinate of the state against time with a band, or two in the plane with ellipses.

    Args:
        result: what a filter, smoother or forecast of `lds`, `nonlinear` or `particle` returns,
            or a tuple (means [T, n], covariances [T, n, n] or variances [T, n]).
        observations: [T, m], drawn as dots. `dims` picks the columns; where it cannot, there must
            be just one column for each of `dims`.
        truth: the true states, drawn as a dashed line. Its columns are picked in the same way.
        dims: one coordinate, or a pair for the plane.
        times: [T] numbers or dates for the horizontal axis; by default 0, 1, ...
        level: the probability that the band, at any one step, or an ellipse holds the state.
        num_ellipses: how many, at evenly spaced steps.
    """
    name, means, covs = _moments(result)
    chosen, level = _inputs.indices("dims", dims, means.shape[1]), _inputs.checked_level(level)
    beliefs = marginals(name, means, covs, chosen)
    observations = _columns("observations", observations, len(means), chosen)
    truth = _columns("truth", truth, len(means), chosen)
    if not isinstance(num_ellipses, int | np.integer) or num_ellipses < 0:
        raise ValueError(f"num_ellipses must be a whole number, at least 0, but is {num_ellipses}")
    if len(chosen) == 2 and times is not None:
        raise ValueError("times needs a single coordinate in dims: the plane has no time axis")
    times = _inputs.checked_times("times", times, len(means))

    ax = axes_or_new(ax)
    if len(chosen) == 1:
        color = draw_line(ax, times, beliefs.means[:, 0], color=color, label=label)
        draw_band(ax, times, *beliefs.intervals(level), color)
        if observations is not None:
            draw_dots(ax, times, observations[:, 0], **_OBSERVED)
        if truth is not None:
            draw_line(ax, times, truth[:, 0], **_TRUTH)
        short_ticks(ax)
    else:
        color = _draw_path(ax, beliefs.means, color=color, label=label)
        _draw_ellipses(ax, beliefs, level, num_ellipses, color)
        if observations is not None:
            draw_dots(ax, *observations.T, **_OBSERVED)
        if truth is not None:
            _draw_path(ax, truth, **_TRUTH)
    return ax


def _moments(result: Any) -> tuple[str, np.ndarray, np.ndarray]:
    """The name of the spreads, the means and the spreads."""
    if isinstance(result, lds.Filtered | lds.Smoothed | lds.Forecast):
        name, means, spreads = "result.covs", result.means, result.covs
    elif isinstance(result, particle.Filtered):
        name, means, spreads = "result.variances", result.means, result.variances
        if not hasattr(means, "shape"):
            raise TypeError("result has a structured state: pass (means, variances) of one part")
    elif isinstance(result, tuple) and len(result) == 2:
        name, (means, spreads) = "result.covs", result
    else:
        wanted = "the result of a filter, smoother or forecast, or a tuple (means, covs)"
        raise _inputs.wrong_type("result", result, wanted)
    return name, _inputs.rows("result.means", means, "T, n"), _inputs.floats(name, spreads)


def _columns(name: str, value: Any, length: int, dims: list[int]) -> np.ndarray | None:
    if value is None:
        return None
    table = _inputs.rows(name, value, "T, m")
    has_dims = table.shape[1] > max(dims)
    if len(table) != length or not (has_dims or table.shape[1] == len(dims)):
        raise shape_error(name, value, f"({length}, {len(dims)}), or have the columns {dims} too")
    return table[:, dims] if has_dims else table


def _draw_path(ax: Axes, points: np.ndarray, **style: Any) -> Any:
    return ax.plot(*points[outline(*points.T)].T, **style)[0].get_color()


def _draw_ellipses(ax: Axes, beliefs: Marginals, level: float, number: int, color: Any) -> None:
    from matplotlib.colors import to_rgba

    last = len(beliefs.means) - 1
    # From the end, so that a single ellipse is that of the last belief.
    steps = np.unique(np.linspace(last, 0, min(number, last + 1)).round().astype(int))
    face, edge = to_rgba(color, 0.15), to_rgba(color, 0.6)
    for ellipse in beliefs.take(steps).ellipses(level):
        if not np.isnan(ellipse).any():
            ax.fill(*ellipse.T, facecolor=face, edgecolor=edge, linewidth=0.8)
