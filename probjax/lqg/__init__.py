"""Linear-quadratic-Gaussian control: the best way to steer a linear system seen through noise."""

from probjax.lqg._acting import Trajectory, act, simulate
from probjax.lqg._planning import expected_cost, solve
from probjax.lqg._problem import Solution

__all__ = ["Solution", "Trajectory", "act", "expected_cost", "simulate", "solve"]
