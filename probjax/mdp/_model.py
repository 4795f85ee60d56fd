"""The model, and the results of planning in it."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from probjax._core.arrays import as_indices
from probjax._core.pytree import Model, Pytree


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

    Over a finite horizon, any of them may have a leading time axis.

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
        log_probs: with a temperature, the soft policy's log probabilities. They keep the digits
            that differences of large `q_values` lose.
    """

    values: Float[Array, " S"]
    policy: Int[Array, " S"]
    q_values: Float[Array, "S A"]
    error_bound: Float[Array, ""]
    num_iters: Int[Array, ""]
    converged: Bool[Array, ""]
    log_probs: Float[Array, "S A"] | None = None


class FiniteValues(Pytree):
    """What a policy earns over a finite horizon, from each starting state.

    Attributes:
        values: the discounted total, terminal values included.
        mean_reward: the undiscounted reward per step, without terminal values or entropy.
    """

    values: Float[Array, " S"]
    mean_reward: Float[Array, " S"]


class FiniteSolution(FiniteValues):
    """The policy with the largest `values`, and what it earns.

    Attributes:
        policy: the action for each step and state. Row 0 acts first.
        log_probs: with a temperature, the soft policy's log probabilities.
    """

    policy: Int[Array, "T S"]
    log_probs: Float[Array, "T S A"] | None = None


class AverageValues(Pytree):
    """What a policy earns in the long run: about gain * n + bias in n steps.

    Attributes:
        gain: the reward per step from each starting state.
        bias: the total by which rewards exceed the gain. Its long-run mean is 0.
    """

    gain: Float[Array, " S"]
    bias: Float[Array, " S"]


class AverageSolution(AverageValues):
    """A policy with the largest gain in every state, and what it earns.

    Attributes:
        policy: an action for each state.
        num_iters: the number of Bellman backups made.
        converged: whether `gain` and `bias` solve the optimality equations.
    """

    policy: Int[Array, " S"]
    num_iters: Int[Array, ""]
    converged: Bool[Array, ""]


def probabilities(model: MDP) -> Float[Array, "*T S A B"]:
    return model.transitions.probs if isinstance(model.transitions, Sparse) else model.transitions


def next_states(model: MDP) -> Int[Array, "*T S A B"] | None:
    return model.transitions.next_states if isinstance(model.transitions, Sparse) else None


def allowed_actions(probs: Array, rewards: Float[Array, "*T S A #B"]) -> Bool[Array, "*T S A"]:
    forbidding = rewards == -jnp.inf
    if rewards.shape[-1] == 1:
        return ~forbidding[..., 0]
    return ~((forbidding & (probs > 0)).any(-1) | forbidding.all(-1))
