"""Inference on a finite Markov chain, given evidence about each of its states."""

from probjax._numerics.chain.inference import likelihood, run_filter, run_smoother
from probjax._numerics.chain.paths import best_path, random_path, random_paths
from probjax._numerics.chain.problem import Chain, Evidence
from probjax._numerics.chain.wide import filter_wide, update

__all__ = [
    "Chain",
    "Evidence",
    "best_path",
    "filter_wide",
    "likelihood",
    "random_path",
    "random_paths",
    "run_filter",
    "run_smoother",
    "update",
]
