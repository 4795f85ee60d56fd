"""Environments: pytrees with `reset` and `step`, whose parameters can be vmapped."""

from probjax.envs._base import Env, State
from probjax.envs._classic import CartPole, Pendulum
from probjax.envs._deep_sea import DeepSea
from probjax.envs._gymnax import from_gymnax
from probjax.envs._lds import from_lds
from probjax.envs._pomdp import from_pomdp
from probjax.envs._tabular import Tabular, from_mdp

__all__ = [
    "CartPole",
    "DeepSea",
    "Env",
    "Pendulum",
    "State",
    "Tabular",
    "from_gymnax",
    "from_lds",
    "from_mdp",
    "from_pomdp",
]
