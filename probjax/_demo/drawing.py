"""The demo's picture."""

import numpy as np
from matplotlib.figure import Figure

from probjax import plot
from probjax._demo.jobs import WAREHOUSE, Clusters, Flight, Route


def draw(clusters: Clusters, flight: Flight, route: Route) -> Figure:
    figure = Figure(figsize=(14, 4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)

    plot.mixture(clusters.model, clusters.points, ax=left)
    left.set_title("Fitted components, with 95% ellipses")

    plot.track(flight.track, flight.readings, truth=flight.states, dims=(0, 1), ax=middle)
    middle.set(title="Missile track", xlabel="range (m)", ylabel="height (m)")
    middle.legend()

    plot.grid(WAREHOUSE, route.plan, ax=right)
    rows, columns = np.transpose(route.path)
    right.plot(columns, rows, color="C3", linewidth=7, alpha=0.6)
    right.set_title("Values, policy and the planned route")
    return figure
