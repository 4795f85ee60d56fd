"""Bayesian reinforcement learning: a belief over MDPs, and agents that act on it."""

from probjax.bayes._belief import Belief
from probjax.bayes._explore import explore
from probjax.bayes._living import Run
from probjax.bayes._look_ahead import plan
from probjax.bayes._prior import prior
from probjax.bayes._psrl import psrl
from probjax.bayes._rewards import Moments, NormalGamma
from probjax.bayes._transitions import Dirichlet, SparseDirichlet
from probjax.bayes._update import update
from probjax.bayes._worlds import mean, sample, sample_noise

__all__ = [
    "Belief",
    "Dirichlet",
    "Moments",
    "NormalGamma",
    "Run",
    "SparseDirichlet",
    "explore",
    "mean",
    "plan",
    "prior",
    "psrl",
    "sample",
    "sample_noise",
    "update",
]
