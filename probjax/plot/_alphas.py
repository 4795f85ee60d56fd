"""A POMDP's value over the beliefs between two states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from probjax import pomdp
from probjax._core.checks import shape_error
from probjax.plot import _inputs
from probjax.plot._canvas import axes_or_new, name_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def alphas(
    solution: pomdp.Solution,
    *,
    states: tuple[int, int] | None = None,
    names: Sequence[str] | None = None,
    color: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The alpha vectors as faint lines, under their upper envelope, coloured by action.

    Args:
        solution: from `pomdp.solve`, `solve_finite` or `qmdp`.
        states: the two states that share the belief, needed if there are more. The horizontal axis
            is the probability of the second.
        names: of the actions.
        color, label: one colour and one entry in the legend, in place of those of each action.
    """
    if not isinstance(solution, pomdp.Solution):
        raise _inputs.wrong_type("solution", solution, "a solution from pomdp")
    vectors = _inputs.rows("solution.alphas", solution.alphas, "N, S")
    actions = _inputs.floats("solution.actions", solution.actions).astype(int)
    if actions.shape != vectors.shape[:1]:
        raise shape_error("solution.actions", actions, f"[N] = ({len(vectors)},)")
    if np.isnan(vectors).any():
        raise ValueError("solution.alphas has NaN, so there is nothing to draw")
    size, count = vectors.shape[1], int(solution.num_alphas)
    chosen = (0, 1) if states is None else states
    if np.shape(chosen) != (2,) or (states is None and size != 2):
        raise ValueError(f"states must name two of the {size} states, such as (0, 1), not {states}")
    pair = _inputs.indices("states", chosen, size)
    ends, actions = vectors[:count, pair], actions[:count]
    labels = _inputs.checked_names(names, "action", actions.max() + 1)
    colors = [f"C{action}" if color is None else color for action in actions]

    ax = axes_or_new(ax)
    from matplotlib.collections import LineCollection

    # The view follows the envelope: a bad action's vector may end far below it.
    lines = np.stack(np.broadcast_arrays([0.0, 1.0], ends), -1)
    faint = LineCollection(list(lines), colors=colors, linewidths=0.8, alpha=0.35)
    ax.add_collection(faint, autolim=False)
    best, breaks = _envelope(ends)
    by_action = color is None and label is None
    for action in np.unique(actions[best]):
        own = np.flatnonzero(actions[best] == action)
        x = np.stack([breaks[own], breaks[own + 1], np.full(len(own), np.nan)], 1)
        y = (1 - x) * ends[best[own], :1] + x * ends[best[own], 1:]
        style = {"color": colors[best[own[0]]], "label": labels[action] if by_action else label}
        ax.plot(x.ravel(), y.ravel(), linewidth=2.5, solid_capstyle="round", **style)
        label = None
    ax.set(xlim=(0, 1), ymargin=0.15)
    name_axes(ax, f"probability of state {pair[1]}, against state {pair[0]}", "value")
    if by_action:
        ax.legend(loc="upper center")
    return ax


def _envelope(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lines that are highest somewhere in [0, 1], in order, and the ends of their pieces."""
    heights, slopes = ends[:, 0], ends[:, 1] - ends[:, 0]
    best, starts = [], []
    # By rising slope, each line is the highest from some point on, and may hide earlier ones.
    for line in np.lexsort((heights, slopes)):
        start = 0.0
        while best:
            lead, gain = heights[best[-1]] - heights[line], slopes[line] - slopes[best[-1]]
            if lead > starts[-1] * gain:
                start = lead / gain if lead < gain else 1.0
                break
            best.pop()
            starts.pop()
        if start < 1:
            best.append(line)
            starts.append(start)
    return np.array(best), np.array([*starts, 1.0])
