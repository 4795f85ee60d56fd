"""Values and a policy on the map of a grid world."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from probjax import mdp
from probjax._core.checks import shape_error
from probjax._core.pytree import Pytree
from probjax.plot import _inputs
from probjax.plot._canvas import axes_or_new
from probjax.problems._grid import _MOVES, parse

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NUMBERED = 8  # The widest map on which numbers fit.
_MOST_RULED = 40
_MINUS = "\N{MINUS SIGN}"


def grid(
    text_map: str,
    result: Any = None,
    *,
    values: Any = None,
    policy: Any = None,
    flags: int = 0,
    numbers: bool | None = None,
    cmap: Any = "viridis",
    ax: Axes | None = None,
) -> Axes:
    """A map with its walls and exits, the values as colours and the policy as arrows.

    A cell's centre is at x = column, y = row, so a route can be drawn on top.

    Args:
        text_map: that of `problems.grid_world` or `problems.flag_maze`.
        result: a solution from `mdp`, or a tabular one from `rl` or `bayes`. Of a finite horizon
            the first step is drawn, and of an average-reward solution the bias.
        values: [S], in place of those of `result`.
        policy: actions [S] or probabilities [S, 4], in place of that of `result`.
        flags: in a maze, the flags held, as bits.
        numbers: whether to print the values, or else show a colour bar. Small maps get numbers.
    """
    if not isinstance(text_map, str):
        raise _inputs.wrong_type("text_map", text_map, "the text that the world was made from")
    cells = parse(text_map, set(text_map))
    own_values, own_policy = _unpacked(result)
    values, policy = (
        (own_values if values is None else values),
        (own_policy if policy is None else policy),
    )
    shades, arrows = np.full(cells.shape, np.nan), np.zeros((*cells.shape, 4))
    if values is not None:
        values = _inputs.floats("values", values)
        if values.ndim != 1:
            raise shape_error("values", values, "[S]")
        shades[cells != "#"] = values[_states_of(cells, "values", len(values), flags)]
    if policy is not None:
        probs = _action_probs(policy)
        arrows[cells != "#"] = probs[_states_of(cells, "policy", len(probs), flags)]
        arrows[~np.isin(cells, list(".SF" if _is_maze(cells, len(probs)) else "."))] = 0
    numbers = max(cells.shape) <= _MOST_NUMBERED if numbers is None else numbers

    ax = axes_or_new(ax)
    inks = _draw_cells(ax, cells, shades, cmap, has_bar=not numbers)
    has_numbers = bool(numbers) and values is not None
    _draw_arrows(ax, arrows, inks, has_numbers)
    _draw_text(ax, cells, shades, arrows.any(-1), inks, has_numbers)
    return ax


def _unpacked(result: Any) -> tuple[Any, Any]:
    if result is None:
        return None, None
    values = getattr(result, "values", getattr(result, "bias", None))
    policy = getattr(result, "policy", None)
    is_tabular = (values is not None or policy is not None) and not any(
        map(callable, (values, policy))
    )
    if not isinstance(result, Pytree) or not is_tabular:
        wanted = "a solution with a table of values or a policy (arrays go in values= and policy=)"
        raise _inputs.wrong_type("result", result, wanted)
    if (log_probs := getattr(result, "log_probs", None)) is not None:
        policy = np.exp(_inputs.floats("result.log_probs", log_probs))
    if isinstance(result, mdp.FiniteSolution) and policy is not None:
        policy = policy[0] if len(policy) else None
    return values, policy


def _action_probs(policy: Any) -> np.ndarray:
    policy = _inputs.floats("policy", policy)
    if policy.ndim == 1:
        _inputs.require_indices("policy", policy, 4)
        return (policy[:, None] == np.arange(4)).astype(float)
    if policy.shape[1:] != (4,):
        raise shape_error("policy", policy, "[S] or [S, 4]")
    _inputs.require_probabilities("policy", policy)
    return np.nan_to_num(policy)


def _is_maze(cells: np.ndarray, num_states: int) -> bool:
    size, num_flags = int((cells != "#").sum()), int((cells == "F").sum())
    return (cells == "S").sum() == 1 and num_states == size << num_flags


def _states_of(cells: np.ndarray, name: str, num_states: int, flags: int) -> np.ndarray:
    """The state of each cell that is no wall, in reading order."""
    kinds = cells[cells != "#"]
    size, is_maze = len(kinds), _is_maze(cells, num_states)
    if not is_maze and num_states not in (size, size + 1):
        raise ValueError(
            f"{name} is for {num_states} states, but text_map has {size} cells to stand on, "
            f"which make {size + 1} states in a grid world"
        )
    if flags not in range(num_states // size if is_maze else 1):
        raise ValueError(f"flags must be bits for the flags of a maze, but is {flags}")
    first = (kinds == "S").argmax() if is_maze else 0
    return (np.arange(size) - first) % size + size * int(flags)


def _draw_cells(
    ax: Axes, cells: np.ndarray, shades: np.ndarray, cmap: Any, *, has_bar: bool
) -> np.ndarray:
    """Returns, for each cell, the colour that can be read on it."""
    height, width = cells.shape
    floor = np.where(cells[..., None] == "#", np.full(3, 0.6), np.full(3, 0.92))
    ax.imshow(floor, origin="upper", interpolation="nearest")
    if (known := np.isfinite(shades)).any():
        image = ax.imshow(shades, cmap=cmap, origin="upper", interpolation="nearest")
        if has_bar:
            ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label="value")
        floor[known] = np.asarray(image.to_rgba(shades[known]))[:, :3]
    if max(cells.shape) <= _MOST_RULED:
        ax.hlines(np.arange(1, height) - 0.5, -0.5, width - 0.5, "w", linewidth=0.8)
        ax.vlines(np.arange(1, width) - 0.5, -0.5, height - 0.5, "w", linewidth=0.8)
    ax.set(xticks=[], yticks=[], xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
    return np.where(floor @ [0.3, 0.59, 0.11] > 0.42, "k", "w")


def _draw_arrows(ax: Axes, probs: np.ndarray, inks: np.ndarray, has_numbers: bool) -> None:
    """A certain action crosses its cell's centre. Others start there, longer if likelier."""
    rows, columns, actions = np.nonzero(probs > 0.02)
    if not len(rows):
        return
    chances = probs[rows, columns, actions]
    is_certain = (probs[rows, columns] > 0.02).sum(-1) == 1
    lengths = np.where(is_certain, 0.5, 0.45 * np.sqrt(chances)) * (0.8 if has_numbers else 1)
    down, right = _MOVES[actions].T * lengths
    x, y = columns - is_certain * right / 2, rows - is_certain * down / 2 - 0.1 * has_numbers
    # In data units, so that "up" follows the rows, which count downwards.
    units = {"angles": "xy", "scale_units": "xy", "units": "xy", "scale": 1}
    units["width"] = 0.04 if is_certain.all() else 0.018  # Thick ones would merge into a blot.
    head = {"headwidth": 4.5, "headlength": 4.5, "headaxislength": 4}
    ax.quiver(x, y, right, down, color=inks[rows, columns].tolist(), zorder=3, **units, **head)


def _draw_text(
    ax: Axes,
    cells: np.ndarray,
    shades: np.ndarray,
    has_arrow: np.ndarray,
    inks: np.ndarray,
    has_numbers: bool,
) -> None:
    def write(cell: tuple, right: float, down: float, text: str, **font: Any) -> None:
        x, y = cell[1] + right, cell[0] + down
        ax.text(x, y, text, color=inks[cell], ha="center", va="center", parse_math=False, **font)

    size = float(np.clip(130 / max(cells.shape), 4, 14))
    for cell in map(tuple, np.argwhere(~np.isin(cells, [".", "#"]))):
        kind = str(cells[cell]).replace("-", _MINUS)
        if has_arrow[cell]:
            write(cell, -0.3, -0.28, kind, weight="bold", size=0.7 * size)
        else:
            write(cell, 0, -0.1 * has_numbers, kind, weight="bold", size=size)
    if has_numbers:
        for cell in map(tuple, np.argwhere(~np.isnan(shades))):
            number = f"{shades[cell]:.3g}".replace("-", _MINUS)
            write(cell, 0, 0.34, number, size=min(9, 60 / max(cells.shape)))
