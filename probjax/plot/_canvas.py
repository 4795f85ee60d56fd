"""The way into matplotlib, and the marks that several pictures share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from probjax.plot._thinning import MOST_POINTS, outline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The length of matplotlib's default colour cycle.
NUM_COLORS = 10


def axes_or_new(ax: Axes | None) -> Axes:
    """Call it after the checks, so that bad input leaves no empty figure open."""
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise ImportError(
            "probjax.plot needs matplotlib: install it, or probjax with the 'plot' extra"
        ) from error
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, but is a {type(ax).__name__}")
    return ax


def name_axes(ax: Axes, x: str, y: str) -> None:
    """Labels that are already there stay."""
    ax.set(xlabel=ax.get_xlabel() or x, ylabel=ax.get_ylabel() or y)


def whole_ticks(axis: Any) -> None:
    """No ticks between whole numbers, unless the user has chosen a scale or ticks."""
    from matplotlib.ticker import AutoLocator

    if isinstance(locator := axis.get_major_locator(), AutoLocator):
        locator.set_params(integer=True)


def short_ticks(ax: Axes) -> None:
    """Dates and large step counts, written so that they do not run into each other."""
    from matplotlib.dates import AutoDateFormatter, ConciseDateFormatter
    from matplotlib.ticker import ScalarFormatter

    formatter = ax.xaxis.get_major_formatter()
    if isinstance(formatter, AutoDateFormatter):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    elif isinstance(formatter, ScalarFormatter):
        formatter.set_powerlimits((-4, 4))


def draw_line(ax: Axes, x: np.ndarray, y: np.ndarray, **style: Any) -> Any:
    """A function of x. Returns its colour."""
    kept = outline(y)
    marker = "o" if len(y) == 1 else ""
    return ax.plot(x[kept], y[kept], marker=marker, **style)[0].get_color()


def draw_band(ax: Axes, x: np.ndarray, low: np.ndarray, high: np.ndarray, color: Any) -> None:
    kept = outline(low, high)
    ax.fill_between(x[kept], low[kept], high[kept], color=color, alpha=0.25, linewidth=0)


def draw_dots(ax: Axes, x: np.ndarray, y: np.ndarray, *, crowd: int = 0, **style: Any) -> None:
    """They shrink as the picture's `crowd` of dots, by default these alone, grows."""
    size = float(np.clip(70 / max(crowd or len(x), 1) ** 0.5, 2, 5))
    if len(x) > MOST_POINTS:
        x, y = x[~np.isnan(y)], y[~np.isnan(y)]
        kept = np.union1d(outline(y), np.arange(0, len(y), len(y) // MOST_POINTS + 1))
        x, y = x[kept], y[kept]
    ax.plot(x, y, "o", markersize=size, markeredgewidth=0, zorder=0.9, **style)
