"""Inference on a finite Markov chain, given evidence about each of its states."""

from probjax._numerics.chain.inference import likelihood, run_filter, run_smoother
from probjax._numerics.chain.paths import best_path, random_path
from probjax._numerics.chain.problem import Chain, Evidence
from probjax._numerics.chain.wide import update

__all__ = [
    "Chain",
    "Evidence",
    "best_path",
    "likelihood",
    "random_path",
    "run_filter",
    "run_smoother",
    "update",
]
