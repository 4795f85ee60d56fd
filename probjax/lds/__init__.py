"""Linear dynamical systems with Gaussian noise: Kalman filtering and sampling."""

from probjax.lds._inference import filter, initial_belief, log_likelihood, predict, sample, update
from probjax.lds._model import LDS, Belief, Filtered

__all__ = [
    "LDS",
    "Belief",
    "Filtered",
    "filter",
    "initial_belief",
    "log_likelihood",
    "predict",
    "sample",
    "update",
]
