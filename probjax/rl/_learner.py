"""What an agent with networks holds between updates, and how a run of one begins."""

from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray

from probjax._core.pytree import Pytree
from probjax._numerics.words import as_key, seed_of, words_at
from probjax.rl._blueprints import Blueprint
from probjax.rl._mlp import flattened
from probjax.rl._networks import ValueFunction
from probjax.rl._policies import ContinuousPolicy, DiscretePolicy, Policy
from probjax.rl._simulator import Simulator
from probjax.rl._walking import Walker, start_many

# What `network` is for: a policy, beside a `value_network`; action values; or state values.
Role = Literal["policy", "action values", "values"]

_FIRST_LOG_STD = -0.5


class Learner(Pytree):
    """A run of an agent with networks.

    Attributes:
        walkers: the episodes under way.
        steps: the environment steps taken.
        reward_power: the running mean square of the rewards, which sets the values' scale.
        memory: what else the agent keeps, such as past steps.
    """

    policy: Policy | None
    critic: ValueFunction
    walkers: Walker
    steps: Array
    reward_power: Array
    optimizer_state: Any = None
    memory: Any = None

    @classmethod
    def start(
        cls,
        key: PRNGKeyArray,
        simulator: Simulator,
        role: Role,
        networks: tuple[Blueprint, ...],
        num_envs: int,
        dtype: Any,
    ) -> Self:
        before = -1 - jnp.arange(num_envs, dtype=jnp.int32)
        words = words_at(seed_of(key), before, simulator.num_words[0] + 2)
        key, zero = as_key(words[-2:, 0]), jnp.zeros((), dtype)
        policy, name, size = None, "network", 1
        if role == "policy":
            policy, name = _new_policy(key, simulator, networks[0], dtype), "value_network"
        elif role == "action values":
            size = simulator.require_actions("dqn")
        critic = ValueFunction(
            networks[-1].build(name, key, simulator, size, dtype), zero, zero + 1
        )
        walkers = start_many(simulator, words, dtype)
        return cls(policy, critic, walkers, jnp.int32(0), zero)

    def moved_to(self, simulator: Simulator) -> Self:
        """With the allowed actions or the bounds of the environment in which the run goes on."""
        policy = self.policy
        if isinstance(policy, DiscretePolicy):
            policy = policy.replace(allowed=simulator.allowed)
        elif isinstance(policy, ContinuousPolicy):
            low, high, _ = jax.lax.stop_gradient(simulator.action_range(policy.low.dtype))
            policy = policy.replace(low=low, high=high)
        return self.replace(policy=policy)

    @property
    def weights(self) -> dict[str, Any]:
        """What the optimiser sees."""
        weights = {"value": self.critic.network.params}
        if self.policy is not None:
            weights["policy"] = self.policy.network.params
        if isinstance(self.policy, ContinuousPolicy):
            weights["log_std"] = self.policy.log_std
        return weights

    def with_weights(self, weights: dict[str, Any]) -> Self:
        policy, critic = self.policy, _with_params(self.critic, weights["value"])
        if policy is not None:
            policy = _with_params(policy, weights["policy"])
        if isinstance(policy, ContinuousPolicy):
            policy = policy.replace(log_std=weights["log_std"])
        return self.replace(policy=policy, critic=critic)

    def having_seen(self, observations: Any, weight: Array) -> Self:
        """With the networks' input moments moved towards those of a batch."""

        holders = [holder for holder in (self.policy, self.critic) if holder is not None]
        known = [x.network.moments for x in holders if x.network.moments is not None]
        if not known:
            return self
        moments = known[0].updated(jax.vmap(flattened)(observations).astype(weight.dtype), weight)

        def updated(holder: Any) -> Any:
            return holder.replace(network=holder.network.with_moments(moments))

        policy = None if self.policy is None else updated(self.policy)
        return self.replace(policy=policy, critic=updated(self.critic))


def _with_params(holder: Any, params: Any) -> Any:
    return holder.replace(network=holder.network.replace(params=params))


def _new_policy(key: PRNGKeyArray, simulator: Simulator, network: Blueprint, dtype: Any) -> Policy:
    if (size := simulator.num_actions) is not None:
        built = network.build("network", key, simulator, size, dtype)
        return DiscretePolicy(built, simulator.allowed)
    low, high, scale = jax.lax.stop_gradient(simulator.action_range(dtype))
    built = network.build("network", key, simulator, low.size, dtype)
    return ContinuousPolicy(built, jnp.full(low.size, _FIRST_LOG_STD, dtype), low, high, scale)
