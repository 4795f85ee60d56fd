"""Markov decision processes: planning with a true error bound and implicit derivatives."""

from probjax.mdp._average import evaluate_average, solve_average
from probjax.mdp._builders import from_function
from probjax.mdp._finite import evaluate_finite, solve_finite
from probjax.mdp._gymnasium import from_gymnasium
from probjax.mdp._model import (
    MDP,
    AverageSolution,
    AverageValues,
    FiniteSolution,
    FiniteValues,
    Solution,
    Sparse,
)
from probjax.mdp._occupancy import occupancy
from probjax.mdp._planning import (
    backup,
    evaluate,
    policy_iteration,
    solve,
    value_iteration,
)
from probjax.mdp._scipy import from_scipy

__all__ = [
    "MDP",
    "AverageSolution",
    "AverageValues",
    "FiniteSolution",
    "FiniteValues",
    "Solution",
    "Sparse",
    "backup",
    "evaluate",
    "evaluate_average",
    "evaluate_finite",
    "from_function",
    "from_gymnasium",
    "from_scipy",
    "occupancy",
    "policy_iteration",
    "solve",
    "solve_average",
    "solve_finite",
    "value_iteration",
]
