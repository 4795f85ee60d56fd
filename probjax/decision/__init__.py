"""Finite worlds seen through noisy observations: beliefs, expected utility and learning."""

from probjax.decision._estimation import Estimate, estimate_utility
from probjax.decision._learning import Statistics, e_step, em, em_batches, fit, m_step
from probjax.decision._posteriors import (
    log_likelihood,
    next_state_posterior,
    state_posteriors,
    trajectory_log_prob,
)
from probjax.decision._sampling import sample, sample_trajectories
from probjax.decision._utility import best_action, expected_utility, value_of_information
from probjax.decision._world import World

__all__ = [
    "Estimate",
    "Statistics",
    "World",
    "best_action",
    "e_step",
    "em",
    "em_batches",
    "estimate_utility",
    "expected_utility",
    "fit",
    "log_likelihood",
    "m_step",
    "next_state_posterior",
    "sample",
    "sample_trajectories",
    "state_posteriors",
    "trajectory_log_prob",
    "value_of_information",
]
