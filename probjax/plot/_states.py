"""The probabilities of discrete states over time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from probjax import hmm
from probjax._core.checks import shape_error
from probjax.plot import _inputs
from probjax.plot._canvas import NUM_COLORS, axes_or_new, short_ticks, whole_ticks
from probjax.plot._thinning import NUM_BINS, bin_edges, bin_means

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STRIP = 1.03, 1.09


def states(
    result: Any,
    *,
    path: Any = None,
    times: Any = None,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The probability of each state at each step, stacked; for over ten states, a heat map.

    Args:
        result: what `hmm.filter` or `hmm.smooth` returns, or probabilities [T, K].
        path: states [T] to compare with, such as the truth or Viterbi's, with -1 where unknown.
            They make a strip above the stack, or a line on the heat map.
        times: [T] numbers or dates for the horizontal axis; by default 0, 1, ...
        names: of the states.
    """
    table = result.probs if isinstance(result, hmm.Beliefs) else result
    probs = _inputs.rows("result", table, "T, K", "a filtered or smoothed HMM, or probabilities")
    _inputs.require_probabilities("result", probs)
    length, num_states = probs.shape
    labels = _inputs.checked_names(names, "state", num_states)
    if path is not None:
        path = _inputs.floats("path", path)
        if path.shape != (length,):
            raise shape_error("path", path, f"[T] = ({length},)")
        _inputs.require_indices("path", path, num_states)
    bins = bin_edges(length, NUM_BINS)
    edges = _edges(_inputs.checked_times("times", times, length))[bins]
    probs = bin_means(probs, bins)

    ax = axes_or_new(ax)
    if num_states <= NUM_COLORS:
        _draw_stack(ax, edges, probs, (0, 1), labels)
        if path is not None:
            shares = bin_means(path[:, None] == np.arange(num_states), bins)
            _draw_stack(ax, edges, shares, _STRIP, [None] * num_states)
        ax.set(ylim=(0, 1 if path is None else _STRIP[1]), yticks=np.linspace(0, 1, 6))
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, reverse=True)
    else:
        _draw_heat_map(ax, edges, probs)
        if path is not None:
            known = np.where(path < 0, np.nan, path)[np.append(bins[:-1], length - 1)]
            ax.step(edges, known, where="post", color="C1", linewidth=1)
        if names is not None:
            ax.set_yticks(range(num_states), labels[:num_states])
    ax.set_xlim(edges[0], edges[-1])
    ax.set_ylabel(ax.get_ylabel() or ("probability" if num_states <= NUM_COLORS else "state"))
    short_ticks(ax)
    if times is None:
        whole_ticks(ax.xaxis)
    return ax


def _edges(times: np.ndarray) -> np.ndarray:
    """Each step reaches halfway to its neighbours."""
    is_date = times.dtype.kind == "M"
    if is_date:
        # Dates in whole days or months could not be halved.
        times = times.astype(np.promote_types(times.dtype, "datetime64[ms]"))
    halves = np.diff(times) / 2
    if not len(halves):
        halves = np.array([np.timedelta64(12, "h") if is_date else 0.5])
    return np.concatenate([times[:1] - halves[0], times[:-1] + halves, times[-1:] + halves[-1]])


def _draw_stack(
    ax: Axes, edges: np.ndarray, shares: np.ndarray, span: tuple[float, float], labels: list
) -> None:
    totals = np.pad(np.pad(shares.cumsum(1), ((0, 0), (1, 0))), ((0, 1), (0, 0)), mode="edge")
    levels = span[0] + (span[1] - span[0]) * np.nan_to_num(totals).T
    for k in range(shares.shape[1]):
        style = {"color": f"C{k}", "alpha": 0.8, "linewidth": 0, "label": labels[k]}
        ax.fill_between(edges, levels[k], levels[k + 1], step="post", **style)


def _draw_heat_map(ax: Axes, edges: np.ndarray, probs: np.ndarray) -> None:
    rows = np.arange(probs.shape[1] + 1) - 0.5
    mesh = ax.pcolormesh(edges, rows, probs.T, cmap="Blues", vmin=0, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label="probability")
    whole_ticks(ax.yaxis)
