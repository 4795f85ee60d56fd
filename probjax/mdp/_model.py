"""The model, its solution, and the checks on models and policies."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, instance_of
from probjax._core.arrays import as_array, as_floats, as_indices
from probjax._core.pytree import Model, Pytree
from probjax._numerics.linalg import min_last, sum_last


class Sparse(Model):
    """Transitions with at most B successors: action a in state s leads to `next_states[s, a, b]`
    with probability `probs[s, a, b]`. Pad with any state at probability 0; repeats add up."""

    next_states: Int[Array, "S A B"] = dataclasses.field(metadata={"convert": as_indices})
    probs: Float[Array, "S A B"]


class MDP(Model):
    """States, actions, and the discounted sum of rewards to maximise.

    Attributes:
        transitions: `transitions[state, action, next_state]`, or a `Sparse`.
        rewards: per state, per state and action, or per successor, in the shape of the
            transition probabilities. A reward of -inf forbids the action.
        discount: from 0 to 1.

    >>> MDP([[[1]]], [2], 0.5)
    MDP(transitions=[[[1.]]], rewards=[2.], discount=0.5)
    """

    transitions: Float[Array, "S A S"] | Sparse
    rewards: Float[Array, " S"] | Float[Array, "S A"] | Float[Array, "S A B"]
    discount: Float[Array, ""]


class Solution(Pytree):
    """The best that can be done in an MDP.

    Attributes:
        values: the optimal value of each state.
        policy: an action for each state that attains it.
        q_values: the value of each action, -inf if it is forbidden.
        error_bound: no entry of `values` is further than this from the truth, rounding included.
        num_iters: the number of Bellman backups made.
        converged: whether `error_bound` met the tolerance.
    """

    values: Float[Array, " S"]
    policy: Int[Array, " S"]
    q_values: Float[Array, "S A"]
    error_bound: Float[Array, ""]
    num_iters: Int[Array, ""]
    converged: Bool[Array, ""]


def probabilities(model: MDP) -> Float[Array, "S A B"]:
    return model.transitions.probs if isinstance(model.transitions, Sparse) else model.transitions


def allowed_actions(probs: Array, rewards: Array) -> Bool[Array, "S A"]:
    if rewards.ndim == 2:
        return rewards != -jnp.inf
    forbidding = rewards == -jnp.inf
    return ~((forbidding & (probs > 0)).any(-1) | forbidding.all(-1))


def _check_model(name: str, model: MDP, _: Arguments) -> MDP:
    """The model with rewards [S, A] or [S, A, B]. Its probabilities stay as given."""
    transitions, probs, probs_name = model.transitions, probabilities(model), f"{name}.transitions"
    if isinstance(transitions, Sparse):
        if probs.ndim != 3 or probs.size == 0:
            raise checks.shape_error(f"{probs_name}.probs", probs, "[S, A, B]")
        states_name, probs_name = f"{probs_name}.next_states", f"{probs_name}.probs"
        checks.with_shape(states_name, transitions.next_states, "S, A, B", probs.shape)
        checks.require_indices(states_name, transitions.next_states, 0, len(probs))
    elif probs.ndim != 3 or probs.shape[0] != probs.shape[2] or probs.size == 0:
        wanted = "[S, A, S]"
        if probs.ndim == 3 and probs.shape[1] == probs.shape[2]:
            wanted += ". It looks like [A, S, S], pymdptoolbox's order: pass it .swapaxes(0, 1)"
        raise checks.shape_error(probs_name, probs, wanted)

    rewards, shape = model.rewards, probs.shape
    if rewards.shape not in (shape[:1], shape[:2], shape):
        wanted = f"[S] = {shape[:1]}, [S, A] = {shape[:2]} or, one per successor, {shape}"
        raise checks.shape_error(f"{name}.rewards", rewards, wanted)
    checks.require(
        f"{name}.rewards",
        "be finite, or -inf to forbid",
        _is_reward,
        rewards,
        quick=checks.has_finite_sum,
    )
    if rewards.ndim == 1:
        rewards = jnp.broadcast_to(rewards[:, None], shape[:2])
    checks.require(probs_name, "be probabilities that sum to 1", _is_transition, probs, rewards)
    checks.require(f"{name}.rewards", "allow an action in each state", _has_action, rewards, probs)
    discount = checks.with_shape(f"{name}.discount", model.discount, "", ())
    checks.require(f"{name}.discount", "be from 0 to 1", _is_discount, discount)
    return MDP(transitions, rewards, discount)


def _check_values(name: str, values: Array, arguments: Arguments) -> Array:
    values = checks.with_shape(name, values, "S", arguments["model"].rewards.shape[:1])
    checks.require_finite(name, values)
    return values


def _convert_policy(name: str, policy: Any) -> Any:
    policy = as_array(name, policy)
    return as_indices(name, policy) if np.ndim(policy) == 1 else as_floats(name, policy)


def _check_policy(name: str, policy: Array, arguments: Arguments) -> Array:
    model = arguments["model"]
    shape = model.rewards.shape[:2]
    if jnp.shape(policy) == shape[:1]:
        checks.require_indices(name, policy, 0, shape[1])
    elif jnp.shape(policy) != shape:
        raise checks.shape_error(name, policy, f"[S] = {shape[:1]} or [S, A] = {shape}")
    demand = "take no forbidden action"
    checks.require(name, demand, _avoids_forbidden, policy, probabilities(model), model.rewards)
    return policy if policy.ndim == 1 else checks.normalized(name, policy)


def _is_reward(rewards: Array) -> Array:
    return rewards < jnp.inf


def _is_transition(probs: Array, rewards: Array) -> Array:
    """A forbidden action's row need not sum to 1."""
    sums = sum_last(lax.stop_gradient, probs)
    valid = checks.is_one(sums) & (min_last(probs) >= 0)
    return valid | (~allowed_actions(probs, rewards) & jnp.isfinite(sums))


def _has_action(rewards: Array, probs: Array) -> Array:
    return allowed_actions(probs, rewards).any(1)


def _is_discount(discount: Array) -> Array:
    return (discount >= 0) & (discount <= 1)


def _avoids_forbidden(policy: Array, probs: Array, rewards: Array) -> Array:
    allowed = allowed_actions(probs, rewards)
    taken = policy[:, None] == jnp.arange(allowed.shape[1]) if policy.ndim == 1 else policy > 0
    return (allowed | ~taken).all(1)


MODEL = Argument(instance_of(MDP), _check_model)
VALUES = Argument(as_floats, _check_values)
POLICY = Argument(_convert_policy, _check_policy)
