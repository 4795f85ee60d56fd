"""The policies that agents with networks learn."""

import abc
import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PRNGKeyArray

from probjax._core.arguments import AS_GIVEN
from probjax._core.kernel import kernel, raise_unless
from probjax._core.pytree import STATIC, Pytree
from probjax._numerics.linalg import fold, larger
from probjax._numerics.words import draw_words, normal, uniform
from probjax.rl._networks import OBSERVATION, Network, is_finite
from probjax.rl._walking import Actor


class Policy(Pytree, abc.ABC):
    """A network's policy. Call it as `policy(key, observation)` for an action."""

    network: Network

    @kernel(self=AS_GIVEN, observation=OBSERVATION)
    def __call__(self, key: PRNGKeyArray, observation: Any) -> Array:
        raise_unless(self.is_finite(), "the policy's parameters are not finite")
        actor = self.actor()
        return actor.perform(actor.choose(draw_words(key, actor.num_words), observation))

    def is_finite(self) -> Array:
        return is_finite((self.network.params, self.network.moments))

    @abc.abstractmethod
    def greedy(self) -> Self:
        """This policy without its randomness."""

    @abc.abstractmethod
    def actor(self) -> Actor: ...

    @abc.abstractmethod
    def score(self, inputs: Any, choice: Array) -> tuple[Array, Array]:
        """The log probability of the actor's `choice`, and the entropy, at the network's inputs."""


class DiscretePolicy(Policy):
    """The softmax of the network's outputs over the allowed actions, or their largest."""

    allowed: Array | None
    is_greedy: bool = dataclasses.field(default=False, metadata=STATIC)

    def greedy(self) -> Self:
        return self.replace(is_greedy=True)

    @kernel(self=AS_GIVEN, observation=OBSERVATION)
    def probs(self, observation: Any) -> Array:
        """The probability of each action."""
        logits = self.logits(self.network.inputs(observation))
        if self.is_greedy:
            return jax.nn.one_hot(logits.argmax(), len(logits), dtype=logits.dtype)
        return jax.nn.softmax(logits)

    def logits(self, inputs: Any) -> Array:
        """Where there is a table of allowed actions, `inputs` is the observation's index."""
        outputs = self.network.outputs(inputs)
        return (
            outputs if self.allowed is None else jnp.where(self.allowed[inputs], outputs, -jnp.inf)
        )

    def actor(self) -> Actor:
        def choose(words: Array, observation: Any) -> Array:
            logits = self.logits(self.network.inputs(observation))
            if not self.is_greedy:
                logits -= jnp.log(-jnp.log(uniform(words, logits.dtype)))
            return logits.argmax().astype(jnp.int32)

        return Actor(0 if self.is_greedy else self.network.num_outputs, choose)

    def score(self, inputs: Any, choice: Array) -> tuple[Array, Array]:
        logits = self.logits(inputs)
        logits -= lax.stop_gradient(fold(larger, logits))
        weights = jnp.exp(logits)
        total = fold(jnp.add, weights)
        logits = logits if self.allowed is None else jnp.where(self.allowed[inputs], logits, 0)
        chosen = fold(jnp.add, jnp.where(jnp.arange(len(logits)) == choice, logits, 0))
        mean = fold(jnp.add, weights * logits) / total
        return chosen - jnp.log(total), jnp.log(total) - mean


class ContinuousPolicy(Policy):
    """The network's outputs plus Gaussian noise, brought into the range of the actions.

    Between two finite bounds that is done by tanh. Otherwise they are multiplied by `scale`.
    """

    log_std: Array | None
    low: Array
    high: Array
    scale: Array

    def greedy(self) -> Self:
        return self.replace(log_std=None)

    def actor(self) -> Actor:
        def choose(words: Array, observation: Any) -> Array:
            mean = self.network.outputs(self.network.inputs(observation))
            if self.log_std is None:
                return mean
            return mean + jnp.exp(self.log_std) * normal(words, mean.dtype)

        return Actor(0 if self.log_std is None else self.low.size, choose, self._action)

    def _action(self, choice: Array) -> Array:
        choice = choice.reshape(self.low.shape)
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        low, high = jnp.where(has_low, self.low, 0), jnp.where(has_high, self.high, 0)
        between = (high + low) / 2 + (high - low) / 2 * jnp.tanh(choice)
        above = low + self.scale * jax.nn.softplus(choice)
        below = high - self.scale * jax.nn.softplus(-choice)
        cases = [has_low & has_high, has_low, has_high]
        between = jnp.where(between > high, high, jnp.where(between < low, low, between))
        return jnp.select(cases, [between, above, below], self.scale * choice)

    def score(self, inputs: Any, choice: Array) -> tuple[Array, Array]:
        assert self.log_std is not None
        distances = (choice - self.network.outputs(inputs)) * jnp.exp(-self.log_std)
        volume = (self.log_std + 0.5 * math.log(2 * math.pi)).sum()
        return -0.5 * jnp.square(distances).sum() - volume, volume + 0.5 * len(choice)
