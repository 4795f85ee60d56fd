"""Gaussian mixtures: scoring, conditioning, sampling and learning by EM."""

from probjax.gmm._inference import bic, condition, impute, log_prob, posterior, sample
from probjax.gmm._learning import e_step, em, em_batches, fit, fit_labeled, m_step
from probjax.gmm._model import GMM, Statistics

__all__ = [
    "GMM",
    "Statistics",
    "bic",
    "condition",
    "e_step",
    "em",
    "em_batches",
    "fit",
    "fit_labeled",
    "impute",
    "log_prob",
    "m_step",
    "posterior",
    "sample",
]
