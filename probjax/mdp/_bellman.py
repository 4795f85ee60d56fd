"""The Bellman backup: nature picks a successor for each action, then the agent an action.

Nature draws at random, or picks the worst or the best. The agent takes the best action, or a
soft maximum, or follows a given policy. With both choices fixed, the backup is linear.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from probjax._core.arguments import Static
from probjax._numerics.linalg import unless_zero
from probjax.mdp._dynamics import Dynamics, is_chosen, pick, pick_rows, row_sums
from probjax.mdp._model import MDP, allowed_actions, next_states, probabilities

# Actions [S], or their probabilities [A, S].
Policy = Int[Array, " S"] | Float[Array, "A S"]
# For each state and action, the place of nature's choice among the successors.
Replies = Int[Array, "S A"]

_SIDES = {"expected": 0, "worst": -1, "best": 1}


class Problem(NamedTuple):
    """A checked MDP and its criterion, ready for backups.

    Attributes:
        rewards: -inf where forbidden. Otherwise the expected rewards or, if nature chooses,
            what an action earns besides `payments`.
        payments: the rewards per successor, with 0 for -inf, if they were given so or nature
            chooses.
        side: -1 if nature picks the worst successor, 1 the best, and 0 if it draws one.
        temperature: of the soft maximum, if the agent takes that; it may be 0.
        weights: the probabilities of the actions, if they are given.
    """

    dynamics: Dynamics
    rewards: Float[Array, "A S"]
    payments: Float[Array, "S A #B"] | None
    discount: Float[Array, ""]
    side: Static = Static(0)
    temperature: Float[Array, "#S"] | None = None
    weights: Float[Array, "A S"] | None = None

    @property
    def is_game(self) -> bool:
        return self.side.value != 0

    @property
    def game_payments(self) -> Float[Array, "S A #B"] | None:
        """The payments among which nature chooses, or None if it draws."""
        return self.payments if self.is_game else None

    @property
    def is_plain(self) -> bool:
        """Whether this is the textbook's problem: the best action for the expected outcome."""
        return not self.is_game and self.temperature is None and self.weights is None

    def future(self, values: Float[Array, " S"]) -> Float[Array, "A S"]:
        """What each action is worth beyond `rewards`."""
        if (payments := self.game_payments) is None:
            return self.discount * self.dynamics.expect(values)
        return self.extreme(lambda v, paid: paid + self.discount * v, values, payments)

    def extreme(self, function: Callable, values: Array, *others: Array) -> Float[Array, "A S"]:
        """Like `Dynamics.average`, but for nature's choice; 0 for a forbidden action."""
        sign = -self.side.value
        least = self.dynamics.least(lambda *args: sign * function(*args), values, *others)
        return jnp.where(self.dynamics.scales > 0, sign * least, 0)

    def backup(self, values: Float[Array, " S"]) -> Float[Array, "A S"]:
        """Q(s, a) = R(s, a) + discount * the expected, worst or best V(s')"""
        return self.rewards + self.future(values)

    def worth(self, q_values: Float[Array, "A S"], actions: Array | None = None) -> Array:
        """The value of each state, given those of its actions.

        At temperature 0, derivatives follow `actions`, which attain the maximum.
        """
        if self.weights is not None:
            return (self.weights * jnp.where(q_values == -jnp.inf, 0, q_values)).sum(0)
        if self.temperature is None:
            return q_values.max(0)
        best, logits = _logits(q_values, self.temperature)
        soft = best + self.temperature * jnp.log(jnp.exp(logits).sum(0))
        if actions is None:
            return soft
        return jnp.where(self.temperature > 0, soft, pick(q_values, actions))

    def choose(self, q_values: Float[Array, "A S"], actions: Int[Array, " S"]) -> Policy:
        """The policy that attains `worth`, given actions that attain the maximum."""
        if self.temperature is not None:
            return jnp.exp(log_policy(q_values, actions, self.temperature))
        return actions if self.weights is None else self.weights

    def following(self, policy: Policy) -> Problem:
        """The problem in which the agent has no choice. Entropy becomes a reward."""
        if policy.ndim == 1:
            rewards, payments = pick(self.rewards, policy)[None], pick_rows(self.payments, policy)
            return Problem(self.dynamics.under(policy), rewards, payments, self.discount, self.side)
        rewards = self.rewards
        if self.temperature is not None:
            rewards -= self.temperature * unless_zero(jnp.log, policy)
        return self._replace(rewards=rewards, temperature=None, weights=policy)

    def following_choice(
        self, q_values: Float[Array, "A S"], actions: Int[Array, " S"]
    ) -> "Problem":
        return self.following(self.choose(q_values, actions))

    def against(self, replies: Replies | None) -> Problem:
        """The problem in which nature has no choice, as it has none if `replies` is None."""
        if replies is None or self.payments is None:
            return self

        def chosen(array: Array) -> Array:
            array = jnp.broadcast_to(array, self.dynamics.probs.shape)
            return jnp.take_along_axis(array, replies[..., None], 2, mode="promise_in_bounds")

        _, successors, scales = self.dynamics
        payments = chosen(self.payments)
        successors = replies[..., None] if successors is None else chosen(successors)
        dynamics = Dynamics(jnp.ones_like(payments), successors, jnp.sign(scales))
        rewards = self.rewards + payments[..., 0].T
        return self._replace(dynamics=dynamics, rewards=rewards, payments=None, side=Static(0))

    def markov_chain(self) -> Dynamics:
        """The dynamics when neither the agent nor nature has a choice."""
        return self.dynamics if self.weights is None else self.dynamics.mixed(self.weights)

    def merged(self) -> Problem:
        """A problem without choices, as one with a single action."""
        if self.weights is None:
            return self
        dynamics = self.dynamics._replace(scales=self.dynamics.scales * self.weights).merged()
        return Problem(dynamics, self.worth(self.rewards)[None], None, self.discount)

    def unpaid_in(self, states: Bool[Array, " S"]) -> Problem:
        paid = self.payments
        paid = None if paid is None else jnp.where(states[:, None, None], 0, paid)
        return self._replace(rewards=jnp.where(states, 0, self.rewards), payments=paid)

    def stakes(self) -> Float[Array, "A S"]:
        """The expected size of the reward, whatever its sign; 0 for a forbidden action."""
        paid = self.payments
        sizes = jnp.abs(self.rewards) if paid is None else self.dynamics.mean(jnp.abs(paid))
        return jnp.where(self.rewards == -jnp.inf, 0, sizes)

    def terminal(self) -> Bool[Array, " S"]:
        """The states in which nothing happens ever again."""
        unpaid = (self.stakes() if self.is_game else self.rewards) == 0
        return self.dynamics.absorbing() & (unpaid | (self.rewards == -jnp.inf)).all(0)


def unless_literal_zero(temperature: Array | float) -> Array | None:
    return temperature if isinstance(temperature, Array) else None


def prepare(
    model: MDP,
    outcome: str = "expected",
    temperature: Array | None = None,
    sums: Array | None = None,
) -> Problem:
    """`sums` are the `row_sums`, if they are at hand."""
    probs, rewards = probabilities(model), model.rewards
    allowed = allowed_actions(probs, rewards).T
    sums = row_sums(probs) if sums is None else sums
    dynamics = Dynamics(probs, next_states(model), jnp.where(allowed, 1 / sums.T, 0))
    payments = jnp.where(rewards == -jnp.inf, 0, rewards)
    if outcome != "expected":
        rewards = jnp.where(allowed, jnp.zeros_like(dynamics.scales), -jnp.inf)
    elif rewards.shape[2] > 1:
        rewards = jnp.where(allowed, dynamics.mean(payments), -jnp.inf)
    else:
        rewards, payments = rewards[..., 0].T, None
    return Problem(
        dynamics, rewards, payments, model.discount, Static(_SIDES[outcome]), temperature
    )


def log_policy(
    q_values: Float[Array, "A S"], actions: Int[Array, " S"], temperature: Array
) -> Float[Array, "A S"]:
    """The soft policy's log probabilities. At temperature 0 it takes `actions`."""
    logits = _logits(q_values, temperature)[1]
    soft = logits - jnp.log(jnp.exp(logits).sum(0))
    return jnp.where(temperature > 0, soft, jnp.where(is_chosen(soft, actions), 0, -jnp.inf))


def _logits(q_values: Float[Array, "A S"], temperature: Array) -> tuple[Array, Array]:
    """The best value, and (q_values - best) / temperature with no NaN in its derivatives."""
    # Differentiated too, it cancels exactly what all actions share, which may be vast.
    best = q_values.max(0)
    scale = jnp.where(temperature > 0, temperature, 1)
    # Beyond this the quotient, or its derivative in the temperature, could overflow.
    possible = q_values - best > -scale * float(jnp.finfo(best.dtype).max) ** 0.5
    return best, jnp.where(possible, jnp.where(possible, q_values - best, 0) / scale, -jnp.inf)
