"""Reinforcement learning. A whole training run is one compiled, pure function."""

from probjax.rl._mlp import MLP
from probjax.rl._returns import gae, lambda_returns

__all__ = ["MLP", "gae", "lambda_returns"]
