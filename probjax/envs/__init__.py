"""Environments: pytrees with `reset` and `step`, whose parameters can be vmapped."""

from probjax.envs._base import Env, State
from probjax.envs._classic import CartPole, Pendulum
from probjax.envs._tabular import Tabular, from_mdp

__all__ = ["CartPole", "Env", "Pendulum", "State", "Tabular", "from_mdp"]
