"""Beliefs and decisions by sampling, in any world that is given as functions."""

from probjax.particle._deciding import best_action, expected_utility
from probjax.particle._inference import filter, log_likelihood, next_state_posterior, smooth
from probjax.particle._results import Filtered, Posterior, Smoothed, Utilities
from probjax.particle._world import World

__all__ = [
    "Filtered",
    "Posterior",
    "Smoothed",
    "Utilities",
    "World",
    "best_action",
    "expected_utility",
    "filter",
    "log_likelihood",
    "next_state_posterior",
    "smooth",
]
