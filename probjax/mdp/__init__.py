"""Markov decision processes: planning with a true error bound and implicit derivatives."""

from probjax.mdp._gymnasium import from_gymnasium
from probjax.mdp._model import MDP, Solution, Sparse
from probjax.mdp._planning import backup, evaluate, policy_iteration, solve, value_iteration

__all__ = [
    "MDP",
    "Solution",
    "Sparse",
    "backup",
    "evaluate",
    "from_gymnasium",
    "policy_iteration",
    "solve",
    "value_iteration",
]
