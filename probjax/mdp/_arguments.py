"""The checks on models, policies and values."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, instance_of, one_of
from probjax._core.arrays import as_array, as_floats, as_indices
from probjax.mdp._dynamics import row_sums
from probjax.mdp._model import MDP, Sparse, allowed_actions, probabilities


def _check_model(name: str, model: MDP, arguments: Arguments) -> MDP:
    """The model with rewards [S, A, 1] or [S, A, B]. Its probabilities stay as given.

    If there is a horizon, each field may have a time axis as well.
    """
    horizon = _horizon(arguments)
    probs_name = _check_transitions(f"{name}.transitions", model, horizon)
    probs = probabilities(model)
    rewards = _check_rewards(f"{name}.rewards", model.rewards, probs, horizon)
    checks.require(probs_name, "be probabilities that sum to 1", _is_transition, probs, rewards)
    checks.require(
        f"{name}.rewards",
        "allow an action in each state",
        _has_action,
        probs,
        rewards,
        explain=lambda *index: f"all are -inf in {_place(*index)}",
    )
    discount = model.discount
    if discount.shape != (horizon,):
        discount = checks.with_shape(f"{name}.discount", discount, "", ())
    checks.require_fraction(f"{name}.discount", discount)
    return MDP(model.transitions, rewards, discount)


def _horizon(arguments: Arguments) -> int | None:
    """It comes after the model, so it may still be wrapped."""
    horizon = arguments.get("horizon")
    return getattr(horizon, "value", horizon)


def _place(*index: int) -> str:
    return f"state {index[-1]}" + (f" at step {index[0]}" if len(index) > 1 else "")


def _or_over_time(wanted: str, horizon: int | None) -> str:
    return wanted if horizon is None else f"{wanted}, perhaps after a time axis of {horizon} steps"


def _check_transitions(name: str, model: MDP, horizon: int | None) -> str:
    """Returns the name of the probabilities."""
    transitions, probs = model.transitions, probabilities(model)
    shape = probs.shape[-3:]
    fits = len(shape) == 3 and probs.size > 0 and probs.shape[:-3] in ((), (horizon,))
    if not isinstance(transitions, Sparse):
        if not fits or shape[0] != shape[2]:
            wanted = _or_over_time("[S, A, S]", horizon)
            if fits and shape[1] == shape[2]:
                axes = "0, 1" if probs.ndim == 3 else "1, 2"
                wanted += (
                    f". It looks like [A, S, S], pymdptoolbox's order: pass it .swapaxes({axes})"
                )
            raise checks.shape_error(name, probs, wanted)
        return name
    if not fits:
        raise checks.shape_error(f"{name}.probs", probs, _or_over_time("[S, A, B]", horizon))
    if transitions.next_states.shape not in (shape, (horizon, *shape)):
        wanted = _or_over_time(f"[S, A, B] = {shape}", horizon)
        raise checks.shape_error(f"{name}.next_states", transitions.next_states, wanted)
    checks.require_indices(f"{name}.next_states", transitions.next_states, 0, shape[0])
    return f"{name}.probs"


def _check_rewards(name: str, rewards: Array, probs: Array, horizon: int | None) -> Array:
    shape = probs.shape[-3:]
    forms = shape[:1], shape[:2], shape
    constant = rewards.shape in forms
    varying = rewards.shape[:1] == (horizon,) and rewards.shape[1:] in forms
    if not (constant or varying):
        wanted = f"[S] = {shape[:1]}, [S, A] = {shape[:2]} or, one per successor, {shape}"
        raise checks.shape_error(name, rewards, _or_over_time(wanted, horizon))
    if constant and varying and (probs.ndim, rewards.ndim) == (4, 3) and rewards.size > 1:
        raise ValueError(
            f"{name} has shape {rewards.shape}, which could be per step, state and action or per "
            f"state, action and successor: broadcast it to [T, S, A, B] = {probs.shape}"
        )
    require_finite_or_forbidden(name, rewards)
    steps = () if constant else rewards.shape[:1]
    rewards = rewards.reshape(rewards.shape + (1,) * (len(steps) + 3 - rewards.ndim))
    return jnp.broadcast_to(rewards, (*steps, *shape[:2], rewards.shape[-1]))


def _states(arguments: Arguments) -> tuple[int]:
    return (arguments["model"].rewards.shape[-3],)


def _check_values(name: str, values: Array, arguments: Arguments) -> Array:
    values = checks.with_shape(name, values, "S", _states(arguments))
    checks.require_finite(name, values)
    return values


def _check_distribution(name: str, probs: Array, arguments: Arguments) -> Array:
    return checks.normalized(name, checks.with_shape(name, probs, "S", _states(arguments)))


def _convert_policy(name: str, policy: Any) -> Any:
    """Integers stay so, for they tell actions [T, S] from probabilities [S, A]."""
    policy = as_array(name, policy)
    whole = np.ndim(policy) == 1 or policy.dtype.kind in "iu"
    return as_indices(name, policy) if whole else as_floats(name, policy)


def _check_policy(name: str, policy: Array, arguments: Arguments) -> Array:
    """Actions as integers, or probabilities as floats."""
    model, horizon = arguments["model"], _horizon(arguments)
    shape = model.rewards.shape[-3:-1]
    may_be_actions = policy.shape in (shape[:1], (horizon, shape[0]))
    if may_be_actions and (policy.dtype == jnp.int32 or policy.shape != shape):
        policy = as_indices(name, policy)
        checks.require_indices(name, policy, 0, shape[1])
    elif policy.shape in (shape, (horizon, *shape)):
        policy = checks.normalized(name, policy.astype(model.rewards.dtype))
    else:
        wanted = _or_over_time(f"[S] = {shape[:1]} or [S, A] = {shape}", horizon)
        raise checks.shape_error(name, policy, wanted)
    require_allowed(name, policy, allowed_actions(probabilities(model), model.rewards))
    return policy


def require_allowed(name: str, policy: Array, allowed: Array) -> None:
    checks.require(
        name,
        "take no forbidden action",
        _avoids_forbidden,
        policy,
        allowed,
        explain=lambda *index: f"it takes action {index[-1]} in {_place(*index[:-1])}",
    )


def require_finite_or_forbidden(name: str, rewards: Array) -> None:
    demand = "be finite, or -inf to forbid"
    checks.require(name, demand, _is_reward, rewards, quick=checks.has_finite_sum)


def _is_reward(rewards: Array) -> Array:
    return rewards < jnp.inf


def _is_transition(probs: Array, rewards: Array) -> Array:
    """A forbidden action's row need not sum to 1."""
    sums = row_sums(probs)
    allowed = allowed_actions(probs, rewards)
    allowed = allowed.any(0) if allowed.ndim > sums.ndim else allowed
    return checks.is_one(sums) | (~allowed & jnp.isfinite(sums))


def _has_action(probs: Array, rewards: Array) -> Array:
    return allowed_actions(probs, rewards).any(-1)


def _avoids_forbidden(policy: Array, allowed: Array) -> Array:
    if policy.dtype == jnp.int32:
        return allowed | (policy[..., None] != jnp.arange(allowed.shape[-1]))
    return allowed | ~(policy > 0)


MODEL = Argument(instance_of(MDP), _check_model)
VALUES = Argument(as_floats, _check_values)
DISTRIBUTION = Argument(as_floats, _check_distribution)
POLICY = Argument(_convert_policy, _check_policy)
OUTCOME = one_of("expected", "worst", "best")
