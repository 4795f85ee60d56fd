"""A belief over MDPs."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from probjax._core.pytree import Model
from probjax.bayes._rewards import Moments, NormalGamma
from probjax.bayes._transitions import Dirichlet, SparseDirichlet


class Belief(Model):
    """A prior over MDPs, beside a summary of the steps seen. `prior` makes it.

    Attributes:
        transitions: their prior and counts.
        rewards: their prior or, if they are known, a table [S, A, 1] or [S, A, S].
        observed: the rewards seen.
        endings: how many episodes ended on reaching each state. One that has any is terminal.
    """

    transitions: Dirichlet | SparseDirichlet
    rewards: NormalGamma | Float[Array, "S A #S"]
    observed: Moments
    endings: Float[Array, " S"]

    @property
    def num_states(self) -> int:
        return self.observed.shape[-3]

    @property
    def num_actions(self) -> int:
        return self.observed.shape[-2]

    @property
    def visits(self) -> Float[Array, "S A"]:
        """How often each action was taken in each state, and its reward seen."""
        return self.observed.count

    @property
    def terminal(self) -> Bool[Array, " S"]:
        return self.endings > 0

    @property
    def allowed(self) -> Bool[Array, "S A"]:
        known = not isinstance(self.rewards, NormalGamma)
        return (self.rewards[..., 0] if known else self.rewards.mean) != -jnp.inf  # pyright: ignore

    def restricted(self, allowed: Bool[Array, "S A"]) -> Belief:
        if not isinstance(self.rewards, NormalGamma):
            return self.replace(rewards=jnp.where(allowed[..., None], self.rewards, -jnp.inf))
        mean = jnp.where(allowed, self.rewards.mean, -jnp.inf)
        return self.replace(rewards=self.rewards.replace(mean=mean))

    def expected_rewards(self) -> Float[Array, "S A #S"]:
        if isinstance(self.rewards, NormalGamma):
            return self.rewards.expected(self.observed)[..., None]
        return self.rewards
