"""Extended and unscented Kalman filters, for an LDS whose transition or emission is a function."""

from probjax.nonlinear._inference import filter, log_likelihood, sample, smooth

__all__ = ["filter", "log_likelihood", "sample", "smooth"]
