"""From belief to decision in JAX."""

from probjax import (
    bayes,
    decision,
    envs,
    gmm,
    hmm,
    lds,
    lqg,
    mdp,
    nonlinear,
    particle,
    plot,
    pomdp,
    problems,
    rl,
)
from probjax._core.kernel import ConvergenceWarning
from probjax._core.sequences import pad
from probjax._numerics.em import Fit
from probjax._numerics.maximize import Maximum, maximize
from probjax._saving import load, save

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "Maximum",
    "bayes",
    "decision",
    "envs",
    "gmm",
    "hmm",
    "lds",
    "load",
    "lqg",
    "maximize",
    "mdp",
    "nonlinear",
    "pad",
    "particle",
    "plot",
    "pomdp",
    "problems",
    "rl",
    "save",
]
