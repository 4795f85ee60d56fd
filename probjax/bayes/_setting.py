"""What an agent takes from its environment: a horizon, and a first belief that suits it."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from probjax._core.arguments import Arguments
from probjax._core.kernel import raise_unless
from probjax.bayes._arguments import BELIEF, require_size
from probjax.bayes._belief import Belief
from probjax.bayes._prior import prior
from probjax.envs._tabular import Tabular
from probjax.rl._simulator import Simulator

# The end of a longer episode is discounted to next to nothing, so plans need not count the steps.
_LONG_EPISODE = 500
# Up to so many states the default prior is dense, and a sparse one has at least so many slots.
_FEW_STATES, _LEAST_SLOTS = 16, 4


def horizon_of(env: Any, episode_length: int | None) -> int | None:
    limits = episode_length, getattr(env, "max_steps", None)
    return min((int(limit) for limit in limits if limit is not None), default=None)


def short_horizon_of(env: Any, episode_length: int | None) -> int | None:
    horizon = horizon_of(env, episode_length)
    return horizon if horizon is not None and horizon <= _LONG_EPISODE else None


def _belief_shape(simulator: Simulator) -> tuple[int, int]:
    """Only in a model is it sure that an ending can be told from its observation. So any other
    environment has one more state, last, for ended episodes."""
    num_states, num_actions = simulator.table_shape("a belief over MDPs")
    return num_states + (not isinstance(simulator.env, Tabular)), num_actions


def default_prior(simulator: Simulator, lowest: Array, highest: Array) -> Belief:
    """For rewards in this range. It is sparse for a large model that was given as `Sparse`."""
    shape, env = _belief_shape(simulator), simulator.env
    slots = max(_LEAST_SLOTS, env.moves.shape[-1]) if isinstance(env, Tabular) else shape[0]
    is_sparse = shape[0] > max(_FEW_STATES, slots)
    if not is_sparse:
        advice = f"start from a sparse one, bayes.prior({shape[0]}, {shape[1]}, max_successors=...)"
        require_size("the default belief", (*shape, shape[0]), advice)
    width = jnp.where(highest > lowest, highest - lowest, jnp.where(highest == 0, 1, abs(highest)))
    return prior(
        *shape,
        max_successors=slots if is_sparse else None,
        reward_mean=(lowest + highest) / 2,
        reward_scale=width * (2 / 3),
    )


def suited(belief: Belief, simulator: Simulator) -> Belief:
    """With the actions that the environment forbids."""
    extra = belief.num_states - simulator.require_observations("a belief over MDPs")
    if simulator.allowed is None:
        return belief
    belief = belief.restricted(jnp.pad(simulator.allowed, [(0, extra), (0, 0)], constant_values=1))
    has_action = belief.allowed.any(1)
    message = "env and the belief must allow a common action, but have none in state {}"
    raise_unless(has_action.all(), message, has_action.argmin())
    return belief


def _check_belief(name: str, belief: Belief, arguments: Arguments) -> Belief:
    simulator = Simulator(arguments["env"])
    belief, shape = BELIEF.check(name, belief, arguments), _belief_shape(simulator)
    if belief.visits.shape != shape:
        reason = "" if shape[0] == simulator.num_observations else ": the last is for endings"
        raise ValueError(
            f"{name} has {belief.num_states} states and {belief.num_actions} actions, but env "
            f"needs {shape[1]} actions and {shape[0]} states{reason}"
        )
    return belief


FIRST_BELIEF = BELIEF._replace(check=_check_belief)
