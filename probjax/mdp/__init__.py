"""Markov decision processes: planning with a true error bound and implicit derivatives."""

from probjax.mdp._builders import from_function
from probjax.mdp._gymnasium import from_gymnasium
from probjax.mdp._model import MDP, Solution, Sparse
from probjax.mdp._planning import backup, evaluate, policy_iteration, solve, value_iteration
from probjax.mdp._scipy import from_scipy

__all__ = [
    "MDP",
    "Solution",
    "Sparse",
    "backup",
    "evaluate",
    "from_function",
    "from_gymnasium",
    "from_scipy",
    "policy_iteration",
    "solve",
    "value_iteration",
]
