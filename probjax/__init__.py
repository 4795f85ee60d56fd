"""From belief to decision in JAX."""

from probjax import gmm, hmm, lds, mdp, nonlinear, problems
from probjax._core.kernel import ConvergenceWarning
from probjax._core.sequences import pad
from probjax._numerics.em import Fit
from probjax._numerics.maximize import Maximum, maximize

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "Maximum",
    "gmm",
    "hmm",
    "lds",
    "maximize",
    "mdp",
    "nonlinear",
    "pad",
    "problems",
]
