"""One line and one band for many runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from probjax.plot._canvas import draw_band, draw_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Band = Literal["mean", "spread", "runs"]


def require_band(band: Any) -> None:
    if band not in get_args(Band):
        raise ValueError(f"band must be one of {get_args(Band)}, but is {band!r}")


def draw_runs(
    ax: Axes, x: np.ndarray, runs: np.ndarray, band: Band, level: float, **style: Any
) -> None:
    """Runs [R, P]. Each point is summarised over the runs that are not NaN there."""
    summary = np.full((3, len(x)), np.nan)
    known = ~np.isnan(runs).all(0)
    if known.any():
        summary[:, known] = (_mean if band == "mean" else _spread)(runs[:, known], level)
    centre, low, high = summary
    color = draw_line(ax, x, centre, **style)
    if len(runs) > 1 and band == "runs":
        for run in runs:
            draw_line(ax, x, run, color=color, linewidth=0.7, alpha=max(len(runs) ** -0.5, 0.1))
    elif len(runs) > 1:
        draw_band(ax, x, low, high, color)


def _mean(runs: np.ndarray, level: float) -> np.ndarray:
    """The mean and Student's interval for it, which a point with a single run lacks."""
    from scipy.special import stdtrit

    mean, counts = np.nanmean(runs, 0), (~np.isnan(runs)).sum(0)
    degrees = np.where(counts > 1, counts - 1, np.nan)
    error = np.sqrt(np.nansum((runs - mean) ** 2, 0) / (degrees * counts))
    margin = stdtrit(degrees, (1 + level) / 2) * error
    return np.stack([mean, mean - margin, mean + margin])


def _spread(runs: np.ndarray, level: float) -> np.ndarray:
    quantile = np.nanquantile if np.isnan(runs).any() else np.quantile
    return quantile(runs, [0.5, (1 - level) / 2, (1 + level) / 2], axis=0)
