"""The regions that hold a given share of a Gaussian."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from probjax._core.checks import shape_error

_ANGLES = np.linspace(0, 2 * np.pi, 121)
_ROUNDING = 1e-3


class Marginals(NamedTuple):
    """N Gaussians in one or two coordinates.

    Deviations and a correlation, unlike eigenvectors, stay accurate when the two units differ.
    """

    means: np.ndarray
    deviations: np.ndarray
    correlations: np.ndarray

    def take(self, members: np.ndarray) -> Marginals:
        return Marginals(*(field[members] for field in self))

    def intervals(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the central intervals of the first coordinate."""
        margins = -NormalDist().inv_cdf((1 - level) / 2) * self.deviations[:, 0]
        return self.means[:, 0] - margins, self.means[:, 0] + margins

    def ellipses(self, level: float) -> np.ndarray:
        """Closed outlines [N, points, 2]. The squared radius is chi-squared with two degrees."""
        radius = np.sqrt(-2 * np.log1p(-level))
        turned = _ANGLES - np.arccos(self.correlations)[:, None]
        standard = np.stack(np.broadcast_arrays(np.cos(_ANGLES), np.cos(turned)), -1)
        return self.means[:, None] + radius * self.deviations[:, None] * standard


def marginals(name: str, means: np.ndarray, covs: np.ndarray, dims: list[int]) -> Marginals:
    """From means [N, D] and full, diagonal or spherical covariances."""
    size, dimension = means.shape
    covs, cross = np.atleast_1d(covs), np.zeros(size)
    if covs.shape == (size, dimension, dimension):
        variances, cross = covs[:, dims, dims], covs[:, dims[0], dims[-1]]
    elif covs.shape in (means.shape, (size,)):
        variances = np.broadcast_to(covs.reshape(size, -1), means.shape)[:, dims]
    else:
        wanted = f"{(size, dimension, dimension)}, {means.shape} or {(size,)}"
        raise shape_error(name, covs, wanted)
    deviations = np.sqrt(abs(variances))
    if np.isinf(deviations).any():
        raise ValueError(f"{name} has inf")
    scale = deviations[:, 0] * deviations[:, -1]
    correlations = cross / np.where(scale > 0, scale, np.inf)
    if (variances < 0).any() or (abs(correlations) > 1 + _ROUNDING).any():
        raise ValueError(f"{name} must be positive semi-definite")
    return Marginals(means[:, dims], deviations, correlations.clip(-1, 1))
