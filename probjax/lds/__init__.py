"""Linear dynamical systems with Gaussian noise: Kalman filtering, smoothing and learning."""

from probjax.lds._continuous import discretize
from probjax.lds._expectation import Regression, Statistics
from probjax.lds._inference import (
    filter,
    forecast,
    initial_belief,
    log_likelihood,
    predict,
    smooth,
    update,
)
from probjax.lds._learning import e_step, em, em_batches, fit, m_step
from probjax.lds._model import LDS, Belief, Filtered, Forecast, Smoothed
from probjax.lds._sampling import sample, sample_posterior
from probjax.lds._steady import SteadyState, steady_state

__all__ = [
    "LDS",
    "Belief",
    "Filtered",
    "Forecast",
    "Regression",
    "Smoothed",
    "Statistics",
    "SteadyState",
    "discretize",
    "e_step",
    "em",
    "em_batches",
    "filter",
    "fit",
    "forecast",
    "initial_belief",
    "log_likelihood",
    "m_step",
    "predict",
    "sample",
    "sample_posterior",
    "smooth",
    "steady_state",
    "update",
]
