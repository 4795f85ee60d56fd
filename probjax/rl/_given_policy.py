"""Policies that users pass in: tables, learned ones, and functions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments
from probjax._numerics.alias import AliasTable
from probjax._numerics.cells import load
from probjax._numerics.closures import opened
from probjax._numerics.words import as_key
from probjax.mdp import _arguments as mdp_arguments
from probjax.rl._policies import DiscretePolicy, Policy
from probjax.rl._simulator import ENV, Simulator, as_index
from probjax.rl._walking import Actor


def actor_of(policy: Any) -> Actor:
    """The actor of a checked policy. A function has come through `opened_policy`."""
    if isinstance(policy, Policy):
        actor = policy.actor()
        return Actor(actor.num_words, lambda *inputs: actor.perform(actor.choose(*inputs)))
    if callable(policy):
        return Actor(2, policy)
    if policy.ndim == 1:
        return Actor(0, lambda _, observation: load(policy, observation))
    table = AliasTable.of(policy)
    return Actor(1, lambda words, row: table.draw(row, words[0]))


def opened_policy(arguments: Arguments) -> Arguments:
    """A function as a program of two words and an observation.

    So it is never stale, and a new lambda compiles nothing.
    """
    policy = arguments["policy"]
    if isinstance(policy, Policy) or not callable(policy):
        return {}
    ENV.convert("env", arguments["env"])
    simulator = Simulator(arguments["env"])

    def act(words: Array, observation: Any) -> Any:
        return _as_action(simulator, policy(as_key(words), observation))

    words = jax.ShapeDtypeStruct((2,), jnp.uint32)
    return {"policy": opened(act, words, simulator.observation_like)}


def _as_action(simulator: Simulator, action: Any) -> Any:
    name, bounds = "policy's action", getattr(simulator.env, "action_bounds", None)
    if simulator.num_actions is not None:
        return as_index(name, action)
    if bounds is None:
        return jax.tree.map(jnp.asarray, action)
    shape = jnp.broadcast_shapes(*map(jnp.shape, bounds))
    return checks.with_shape(name, jnp.asarray(action, jnp.result_type(float)), "k", shape)


def _convert(name: str, policy: Any) -> Any:
    if hasattr(policy, "policy"):
        raise TypeError(f"{name} is a {type(policy).__name__}: pass its .policy")
    return policy if callable(policy) else mdp_arguments.POLICY.convert(name, policy)


def _check(name: str, policy: Any, arguments: Arguments) -> Any:
    simulator = Simulator(arguments["env"])
    if isinstance(policy, Policy):
        return _check_learned(name, policy, simulator)
    if callable(policy):
        return policy
    shape = simulator.table_shape(f"a {name} that is a table")
    if policy.shape == shape[:1]:
        checks.require_indices(name, policy, 0, shape[1])
    elif policy.shape == shape:
        policy = checks.normalized(name, policy.astype(jnp.result_type(float, policy)))
    else:
        raise checks.shape_error(name, policy, f"[S] = {shape[:1]} or [S, A] = {shape}")
    if simulator.allowed is not None:
        mdp_arguments.require_allowed(name, policy, simulator.allowed)
    return policy


def _check_learned(name: str, policy: Policy, simulator: Simulator) -> Policy:
    policy.network.require_fit(name, simulator, simulator.num_outputs)
    if isinstance(policy, DiscretePolicy) != (simulator.num_actions is not None):
        raise ValueError(f"{name} is a {type(policy).__name__}, but env has other actions")
    checks.require(name, "be finite", jnp.asarray, policy.is_finite(), explain=lambda: "is not")
    return policy


POLICY = Argument(_convert, _check)
