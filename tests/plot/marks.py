"""Reading back what was drawn."""

import numpy as np


def band_at(band, x):
    """The lowest and highest point of a filled band above each x."""
    corners = np.concatenate([path.vertices for path in band.get_paths()])
    heights = [corners[corners[:, 0] == each, 1] for each in x]
    return np.array([(h.min(), h.max()) if len(h) else (np.nan, np.nan) for h in heights]).T


def squared_distances(points, mean, cov):
    centred = points - mean
    return (centred * np.linalg.solve(cov, centred.T).T).sum(1)
