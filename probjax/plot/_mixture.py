"""A Gaussian mixture: ellipses in the plane, or a density on a line."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from probjax import gmm, hmm
from probjax._core.checks import shape_error
from probjax._numerics.em import Fit
from probjax.plot import _inputs
from probjax.plot._canvas import axes_or_new, draw_dots
from probjax.plot._gaussians import Marginals, marginals
from probjax.plot._thinning import MOST_POINTS

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def mixture(
    model: gmm.GMM | hmm.HMM | Fit,
    x: Any = None,
    *,
    dims: int | tuple[int, int] | None = None,
    level: float = 0.95,
    color: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """An ellipse for each component, over points coloured by their likeliest component.

    In one dimension it draws the density and its weighted components, over a histogram.

    Args:
        model: a `GMM`, an `HMM` with Gaussian or mixture emissions, or a `Fit` of either. An HMM's
            states count as equally likely.
        x: points [N, D]. One that lacks a drawn coordinate is left out.
        dims: the coordinate or pair of coordinates whose marginal to draw; by default the first
            two.
        level: the share of its component that an ellipse holds.
        color: one colour for everything, in place of one for each component.
    """
    components, level = _components(model), _inputs.checked_level(level)
    weights, means, covs = _fields(components)
    dimension = means.shape[1]
    chosen = _inputs.indices("dims", [0, 1][:dimension] if dims is None else dims, dimension)
    shown = marginals("model.covs", means, covs, chosen)
    points = np.empty((0, dimension)) if x is None else _inputs.rows("x", x, "N, D")
    if points.shape[1] != dimension:
        raise shape_error("x", x, f"[N, D] = (N, {dimension})")
    points = points[~np.isnan(points[:, chosen]).any(1)]
    colors = [f"C{k}" if color is None else color for k in range(len(weights))]

    if len(chosen) == 1:
        if (shown.deviations == 0).any():
            raise ValueError(f"model has no density in coordinate {chosen[0]}: a variance is 0")
        ax = axes_or_new(ax)
        _draw_histogram(ax, points[:, chosen[0]])
        _draw_density(ax, weights, shown, colors, "k" if color is None else color, label)
        return ax

    if len(points) > MOST_POINTS:
        points = points[np.random.default_rng(0).choice(len(points), MOST_POINTS, replace=False)]
    owners = np.zeros(len(points), int)
    if len(points) and color is None:
        owners = np.asarray(gmm.posterior(components, points)).argmax(1)  # pyright: ignore
    ax = axes_or_new(ax)
    for k in np.unique(owners):
        own = points[owners == k][:, chosen]
        draw_dots(ax, *own.T, crowd=len(points), color=colors[k], alpha=0.5)
    ellipses = shown.ellipses(level)
    for k in np.flatnonzero(weights > 0):
        ax.plot(*ellipses[k].T, color=colors[k], label=label)
        ax.plot(*shown.means[k], "+", color="k" if color is None else color)
        label = None
    return ax


def _components(model: Any) -> gmm.GMM:
    model = model.model if isinstance(model, Fit) else model
    model = model.emission if isinstance(model, hmm.HMM) else model
    if isinstance(model, hmm.Gaussian):
        size = len(np.atleast_1d(_inputs.floats("model.means", model.means)))
        return gmm.GMM(np.full(size, 1 / size), model.means, model.covs)  # pyright: ignore
    if isinstance(model, hmm.Mixture):
        pooled = model.components()
        return pooled.replace(weights=pooled.weights / len(model.gmms.weights))
    if not isinstance(model, gmm.GMM):
        raise _inputs.wrong_type("model", model, "a GMM, an HMM of Gaussians, or a Fit of either")
    return model


def _fields(model: gmm.GMM) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    weights, means, covs = (
        np.atleast_1d(_inputs.floats(f"model.{name}", getattr(model, name)))
        for name in ("weights", "means", "covs")
    )
    if weights.ndim != 1:
        raise shape_error("model.weights", weights, "[K]; index a batch to draw one member")
    means = _inputs.rows("model.means", means, "K, D")
    if len(means) != len(weights):
        raise shape_error("model.means", means, f"[K, D] = ({len(weights)}, D)")
    if any(np.isnan(field).any() for field in (weights, means, covs)):
        raise ValueError("model has NaN, so there is nothing to draw")
    _inputs.require_probabilities("model.weights", weights)
    return weights, means, covs


def _draw_histogram(ax: Axes, values: np.ndarray) -> None:
    if len(values) and np.ptp(values) > 0:
        num_bins = int(np.clip(len(values) ** 0.5, 5, 100))
        ax.stairs(*np.histogram(values, num_bins, density=True), fill=True, color="0.85")


def _draw_density(
    ax: Axes, weights: np.ndarray, shown: Marginals, colors: list, color: Any, label: str | None
) -> None:
    used = np.flatnonzero(weights > 0)
    means, deviations = shown.means[used], shown.deviations[used]
    # Each component brings its own points, so that a narrow one is not stepped over.
    near = means + deviations * np.linspace(-4, 4, 81)
    x = np.union1d(near, np.linspace(near.min(), near.max(), 400))
    heights = weights[used, None] / (deviations * np.sqrt(2 * np.pi))
    parts = heights * np.exp(-0.5 * ((x - means) / deviations) ** 2)
    for k, part in zip(used, parts, strict=True):
        ax.fill_between(x, part, color=colors[k], alpha=0.35, linewidth=0)
    ax.plot(x, parts.sum(0), color=color, label=label)
    ax.set_ylabel(ax.get_ylabel() or "density")
