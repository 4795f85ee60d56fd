"""The demo's picture."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probjax._demo.jobs import Clusters, Flight, Route


def draw(clusters: Clusters, flight: Flight, route: Route) -> Figure:
    figure = Figure(figsize=(14, 4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    _draw_clusters(left, clusters)
    _draw_flight(middle, flight)
    _draw_route(right, route)
    return figure


def _draw_clusters(axes: Axes, clusters: Clusters) -> None:
    angles = np.linspace(0, 2 * np.pi, 100)
    circle = 2 * np.stack([np.cos(angles), np.sin(angles)])
    for k, (mean, cov) in enumerate(zip(clusters.model.means, clusters.model.covs, strict=True)):
        axes.plot(*clusters.points[clusters.labels == k].T, ".", markersize=2)
        axes.plot(*(np.asarray(mean)[:, None] + np.linalg.cholesky(cov) @ circle), "k")
    axes.set_title("Fitted components, at two standard deviations")


def _draw_flight(axes: Axes, flight: Flight) -> None:
    axes.plot(*flight.readings.T / 1000, ".", color="C1", markersize=4, label="radar")
    axes.plot(*flight.states[:, :2].T / 1000, "k--", linewidth=1, label="truth")
    axes.plot(*flight.estimates[:, :2].T / 1000, color="C0", label="filter")
    axes.set(title="Missile track", xlabel="range (km)", ylabel="height (km)")
    axes.legend()


def _draw_route(axes: Axes, route: Route) -> None:
    axes.set_facecolor("0.25")
    axes.figure.colorbar(axes.imshow(route.values, cmap="RdYlGn"), label="value", shrink=0.7)
    rows, columns = np.transpose(route.path)
    axes.plot(columns, rows, "o-", color="k", markersize=4)
    axes.set(title="Values and the planned route", xticks=[], yticks=[])
