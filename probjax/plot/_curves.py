"""The progress of EM and of agents, for one run or many."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from probjax._core.checks import shape_error
from probjax._core.pytree import Pytree
from probjax._numerics.em import Fit
from probjax.bayes._living import Run
from probjax.plot import _inputs
from probjax.plot._bands import Band, draw_runs, require_band
from probjax.plot._canvas import axes_or_new, name_axes, short_ticks, whole_ticks
from probjax.plot._thinning import NUM_BINS, bin_edges, bin_means
from probjax.rl._curve import Training

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NUM_PERIODS, _FEWEST_EPISODES = 100, 10
_QUANTITIES = {"returns": "return per episode", "rewards": "reward per step", None: ""}
# A smaller gain in log-likelihood means nothing, so it should look flat.
_LEAST_NATS = 1.0


def history(
    fit: Any,
    *,
    start: int = 0,
    band: Band = "spread",
    level: float = 0.95,
    color: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """EM's log-likelihood after each iteration made.

    Args:
        fit: a `Fit`, a vmapped one or a list of them, or log-likelihoods [P] or [runs, P]. A fit
            that stops before the others keeps its last value.
        start: the first iteration to draw. The gain of the first few often dwarfs the rest.
        band, level: how to sum up several runs, as in `curve`.
    """
    require_band(band)
    level = _inputs.checked_level(level)
    if fits := _results(fit, Fit):
        tables = [_runs("fit.history", each.history) for each in fits]
        length = 1 + max(0, *(int(np.max(each.num_iters)) for each in fits))
        padded = (np.pad(table, ((0, 0), (0, length)), mode="edge") for table in tables)
        runs = np.concatenate([table[:, :length] for table in padded])
    else:
        runs = _runs("fit", fit, "a Fit, or log-likelihoods")
    length = runs.shape[1]
    if not isinstance(start, int | np.integer) or not 0 <= start < length:
        raise ValueError(f"start must be an iteration from 0 to {length - 1}, but is {start}")

    ax = axes_or_new(ax)
    draw_runs(ax, np.arange(start, length), runs[:, start:], band, level, color=color, label=label)
    name_axes(ax, "iteration", "log-likelihood")
    whole_ticks(ax.xaxis)
    if 0 < ax.dataLim.height < _LEAST_NATS:
        ax.update_datalim([(start, ax.dataLim.ymax - _LEAST_NATS)])
        ax.autoscale_view()
    ax.ticklabel_format(axis="y", useOffset=False)
    return ax


def curve(
    result: Any,
    *,
    of: Literal["returns", "rewards"] | None = None,
    steps: Any = None,
    num_points: int | None = None,
    band: Band = "mean",
    level: float = 0.95,
    color: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A learning curve against environment steps, with a band if there are several runs.

    Args:
        result: what an agent of `rl` or `bayes` returns, a vmapped result or a list of results,
            or values [P] or [runs, P].
        of: "returns", per episode, or "rewards", per step. The default is the first, unless no
            episode ended or `ax` shows the second. `bayes` has only the second.
        steps: [P], the horizontal axis; by default the result's own steps, or 1, 2, ...
        num_points: average over periods, down to this many points. The default is 100 for the
            rewards of `bayes`, and otherwise 2,000.
        band: "mean" draws the mean with its confidence interval, "spread" the median with the
            central share of the runs, and "runs" the median with every run.
        level: that confidence or share.
    """
    require_band(band)
    level = _inputs.checked_level(level)
    if of not in (None, "returns", "rewards"):
        raise ValueError(f"of must be 'returns' or 'rewards', but is {of!r}")
    own_steps, most_points, ends = None, NUM_BINS, None
    shown = "" if ax is None else axes_or_new(ax).get_ylabel()
    if results := _results(result, Training):
        has_returns = any(np.max(each.episodes) > 0 for each in results)
        of = of or ("returns" if has_returns and shown != _QUANTITIES["rewards"] else "rewards")
        runs, own_steps = _pooled(results, of), _pooled(results, "steps")
    elif results := _results(result, Run):
        if of == "returns":
            raise ValueError("of must be 'rewards' for an agent of bayes, which has no returns")
        of, runs, most_points = "rewards", _pooled(results, "rewards"), _NUM_PERIODS
        ends = _pooled(results, "is_last").all(0)
    else:
        runs = _runs("result", result, "what an agent of rl or bayes returns, or an array")
    x = _steps(steps, own_steps, runs.shape[1])
    num_points = most_points if num_points is None else num_points
    if not isinstance(num_points, int | np.integer) or num_points < 1:
        raise ValueError(f"num_points must be a whole number, at least 1, but is {num_points}")
    if of and shown in set(_QUANTITIES.values()) - {"", _QUANTITIES[of]}:
        raise ValueError(f"ax shows the {shown}, not {of}: draw each curve with of='rewards'")
    edges = _periods(len(x), num_points, ends)

    ax = axes_or_new(ax)
    # As in an agent's own curve, a period's mean stands at its end.
    x, runs = x[edges[1:] - 1], bin_means(runs.T, edges).T
    draw_runs(ax, x, runs, band, level, color=color, label=label)
    name_axes(ax, "steps" if results else "", _QUANTITIES[of])
    short_ticks(ax)
    return ax


def _periods(length: int, number: int, is_end: np.ndarray | None) -> np.ndarray:
    """Their edges. Where all runs end their episodes together, a period holds whole episodes, or
    the curve would swing with its place in them."""
    if is_end is None or is_end.sum() < _FEWEST_EPISODES:
        return bin_edges(length, number)
    ends = np.union1d([0, length], np.flatnonzero(is_end) + 1)
    return ends[bin_edges(len(ends) - 1, number)]


def _results(value: Any, kind: type[Pytree]) -> list[Any]:
    """`value` as a list of results of that kind, or else an empty one."""
    members = list(value) if isinstance(value, list | tuple) else [value]
    return members if all(isinstance(member, kind) for member in members) else []


def _runs(name: str, value: Any, wanted: str = "an array") -> np.ndarray:
    """[runs, P], with NaN for what cannot be drawn, such as a log-likelihood of -inf."""
    array = _inputs.floats(name, value, wanted)
    if array.ndim not in (1, 2) or array.size == 0:
        hint = "; draw each setting of a sweep with its own call" if array.ndim > 2 else ""
        raise shape_error(name, array, f"[P] or [runs, P], with at least one point{hint}")
    return np.atleast_2d(np.where(np.isfinite(array), array, np.nan))


def _pooled(results: list[Any], field: str) -> np.ndarray:
    tables = [_runs(f"result.{field}", getattr(result, field)) for result in results]
    if len(lengths := {table.shape[1] for table in tables}) > 1:
        raise ValueError(f"result must have runs of one length, but has {sorted(lengths)}")
    return np.concatenate(tables)


def _steps(given: Any, own: np.ndarray | None, length: int) -> np.ndarray:
    if given is not None:
        return _inputs.checked_times("steps", given, length)
    if own is None:
        return np.arange(1, length + 1)
    # A run that failed under `vmap` has -1 for its steps.
    steps = own.max(0)
    if ((own != steps) & (own >= 0)).any():
        raise ValueError("result has runs with different steps: draw each with its own call")
    return steps
