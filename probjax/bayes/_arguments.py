"""The checks on beliefs, their parts and their sizes."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, instance_of
from probjax.bayes._belief import Belief
from probjax.bayes._rewards import NormalGamma
from probjax.bayes._transitions import SparseDirichlet
from probjax.mdp._arguments import require_finite_or_forbidden

_MOST_ENTRIES = 2**28


def require_size(what: str, shape: tuple[int, ...], advice: str) -> None:
    if math.prod(shape) > _MOST_ENTRIES:
        limit = f"more than the limit of {_MOST_ENTRIES:,}"
        raise ValueError(f"{what} would have {list(shape)} entries, {limit}: {advice}")


def require_positive(name: str, array: Array) -> None:
    demand = f"be finite and at least {jnp.finfo(array.dtype).tiny:.2g}"
    checks.require(name, demand, _is_positive, array)


def require_unit(name: str, array: Array) -> None:
    checks.require(name, f"be {units(array)}", _is_unit, array)


def require_noise(name: str, noise: Array, scale: Array) -> None:
    require_unit(name, noise)
    checks.require(name, "be within a factor of 1e9 of the scale", _is_near, noise, scale)


def _is_near(a: Array, b: Array) -> Array:
    return (a <= 1e9 * b) & (b <= 1e9 * a)


def units(like: Array) -> str:
    """The sizes of reward whose squares can be added up."""
    return "from {:.0e} to {:.0e} in {}".format(*_unit_range(like), like.dtype)


def _unit_range(like: Array) -> tuple[float, float]:
    digits = 15 if like.dtype == jnp.float32 else 150
    return 10.0**-digits, 10.0**digits


def _is_unit(array: Array) -> Array:
    lowest, highest = _unit_range(array)
    return (array >= lowest) & (array <= highest)


def require_rewards(name: str, rewards: Float[Array, "S A *B"]) -> None:
    require_finite_or_forbidden(name, rewards)
    explain = "all are -inf in state {}".format
    checks.require(name, "allow an action in each state", _has_action, rewards, explain=explain)


def require_concentration(name: str, concentration: Array, shape: tuple[int, ...]) -> None:
    sizes = zip(concentration.shape[::-1], shape[::-1], strict=False)
    if concentration.ndim > 3 or any(size not in (1, whole) for size, whole in sizes):
        raise checks.shape_error(name, concentration, f"[S, A, S] = {shape}, or broadcast to it")
    if concentration.ndim == 0:
        require_positive(name, concentration)
    else:
        checks.require_non_negative(name, concentration)
        checks.require(name, "have a positive entry in each row", _has_positive, concentration)


def require_sparse_concentration(name: str, concentration: Array) -> None:
    """With more, the posterior over the number of successors would lose its digits."""
    require_positive(name, checks.with_shape(f"{name}, in a sparse prior,", concentration, "", ()))
    checks.require(name, "be at most 100 in a sparse prior", _is_moderate, concentration)


def _is_moderate(concentration: Array) -> Array:
    return concentration <= 100


def _check_shapes(name: str, belief: Belief, _: Arguments) -> Belief:
    transitions, rewards = belief.transitions, belief.rewards
    if belief.endings.ndim > 1:
        raise ValueError(f"{name} holds {belief.endings.shape[:-1]} beliefs: vmap over them")
    states, actions = shape = belief.num_states, belief.num_actions
    checks.with_shape(f"{name}.endings", belief.endings, "S", (states,))
    counts = transitions.counts
    if isinstance(transitions, SparseDirichlet):
        slots = *shape, transitions.next_states.shape[-1]
        for field in ("counts", "next_states"):
            array = getattr(transitions, field)
            checks.with_shape(f"{name}.transitions.{field}", array, "S, A, B", slots)
    elif counts.shape != (1, actions, states):
        checks.with_shape(f"{name}.transitions.counts", counts, "S, A, S", (*shape, states))
    if isinstance(rewards, NormalGamma):
        for field, array in vars(rewards).items():
            checks.with_shape(f"{name}.rewards.{field}", array, "S, A", shape)
    elif np.shape(rewards) != (*shape, states):
        checks.with_shape(f"{name}.rewards", rewards, "S, A, 1", (*shape, 1))
    return belief


def _check_belief(name: str, belief: Belief, arguments: Arguments) -> Belief:
    _check_shapes(name, belief, arguments)
    transitions, rewards = belief.transitions, belief.rewards
    checks.require_non_negative(f"{name}.transitions.counts", transitions.counts)
    concentration = f"{name}.transitions.concentration", transitions.concentration
    if isinstance(transitions, SparseDirichlet):
        require_sparse_concentration(*concentration)
        checks.require_finite(f"{name}.transitions.sparsity", transitions.sparsity)
        labels = f"{name}.transitions.next_states", transitions.next_states
        checks.require_indices(*labels, 0, belief.num_states)
    else:
        require_concentration(*concentration, transitions.counts.shape)
    if isinstance(rewards, NormalGamma):
        require_rewards(f"{name}.rewards.mean", rewards.mean)
        require_unit(f"{name}.rewards.scale", rewards.scale)
        require_noise(f"{name}.rewards.noise", rewards.noise, rewards.scale)
        require_positive(f"{name}.rewards.noise_count", rewards.noise_count)
    else:
        require_rewards(f"{name}.rewards", rewards)
    return belief


def _is_positive(array: Array) -> Array:
    return (array >= jnp.finfo(array.dtype).tiny) & (array < jnp.inf)


def _has_positive(array: Array) -> Array:
    return _is_positive(array).any(-1)


def _has_action(rewards: Array) -> Array:
    return (rewards.reshape(*rewards.shape[:2], -1) > -jnp.inf).all(-1).any(-1)


BELIEF = Argument(instance_of(Belief), _check_belief)
# An update touches few entries, so it does not look at the rest.
BELIEF_TO_UPDATE = BELIEF._replace(check=_check_shapes)
