"""From belief to decision in JAX."""

from probjax import gmm, lds, mdp, problems
from probjax._core.kernel import ConvergenceWarning
from probjax._numerics.em import Fit

__all__ = ["ConvergenceWarning", "Fit", "gmm", "lds", "mdp", "problems"]
