"""Hidden Markov models: inference, sampling and learning by Baum-Welch."""

from probjax.hmm._continuous import Gaussian, Mixture
from probjax.hmm._discrete import Categorical, Poisson
from probjax.hmm._emission import Emission
from probjax.hmm._inference import (
    filter,
    forecast,
    log_likelihood,
    predict,
    smooth,
    update,
    viterbi,
)
from probjax.hmm._learning import Statistics, bic, e_step, em, em_batches, fit, m_step
from probjax.hmm._model import HMM, Beliefs
from probjax.hmm._sampling import sample, sample_posterior

__all__ = [
    "HMM",
    "Beliefs",
    "Categorical",
    "Emission",
    "Gaussian",
    "Mixture",
    "Poisson",
    "Statistics",
    "bic",
    "e_step",
    "em",
    "em_batches",
    "filter",
    "fit",
    "forecast",
    "log_likelihood",
    "m_step",
    "predict",
    "sample",
    "sample_posterior",
    "smooth",
    "update",
    "viterbi",
]
