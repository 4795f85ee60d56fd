"""Reinforcement learning. A whole training run is one compiled, pure function."""

from probjax.rl._control import ActionValues, q_learning, sarsa
from probjax.rl._curve import Training
from probjax.rl._dqn import LearnedActionValues, dqn
from probjax.rl._mlp import MLP
from probjax.rl._networks import Network, ValueFunction
from probjax.rl._pathwise import pathwise
from probjax.rl._policies import ContinuousPolicy, DiscretePolicy
from probjax.rl._policy_gradient import LearnedPolicy, actor_critic, ppo, reinforce
from probjax.rl._returns import gae, lambda_returns
from probjax.rl._rollout import evaluate, rollout
from probjax.rl._score import Gradient, reinforce_gradient
from probjax.rl._td import StateValues, td
from probjax.rl._walking import Trajectory

__all__ = [
    "MLP",
    "ActionValues",
    "ContinuousPolicy",
    "DiscretePolicy",
    "Gradient",
    "LearnedActionValues",
    "LearnedPolicy",
    "Network",
    "StateValues",
    "Training",
    "Trajectory",
    "ValueFunction",
    "actor_critic",
    "dqn",
    "evaluate",
    "gae",
    "lambda_returns",
    "pathwise",
    "ppo",
    "q_learning",
    "reinforce",
    "reinforce_gradient",
    "rollout",
    "sarsa",
    "td",
]
