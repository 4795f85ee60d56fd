"""The MDPs that a belief stands for: its mean, and samples."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core.arguments import FRACTION
from probjax._core.kernel import kernel
from probjax._numerics.gamma import NUM_SEEDS
from probjax._numerics.words import seed_of, words_at
from probjax.bayes._arguments import BELIEF, require_size
from probjax.bayes._belief import Belief
from probjax.bayes._rewards import NormalGamma
from probjax.bayes._transitions import as_transitions
from probjax.mdp._model import MDP, Sparse

# For the transitions, and again for the rewards.
_NUM_SEEDS = NUM_SEEDS + 2


class World(NamedTuple):
    """A draw from a belief, with the states on the last axis. Terminal states are not marked."""

    probs: Float[Array, "B A #S"]
    next_states: Int[Array, "B A S"] | None
    rewards: Float[Array, "#B A S"]
    noise: Float[Array, "S A"]

    @classmethod
    def drawn(cls, belief: Belief, seed: Array, number: Array) -> World:
        """Each `number` has its own random words."""
        seeds = words_at(seed, number, 4 * _NUM_SEEDS).reshape(2, -1, 2)
        probs, next_states = belief.transitions.draw(seeds[0])
        if isinstance(belief.rewards, NormalGamma):
            means, noise = belief.rewards.draw(seeds[1, 1:], belief.observed)
            return cls(probs, next_states, means.T[None], noise)
        rewards = belief.rewards.T
        if next_states is not None and len(rewards) > 1:
            rewards = jnp.take_along_axis(rewards, next_states, 0)
        return cls(probs, next_states, rewards, jnp.zeros_like(belief.visits))


@kernel(belief=BELIEF, discount=FRACTION)
def mean(belief: Belief, discount: float | Array) -> MDP:
    """The MDP of the posterior means. It is dense, for a sparse belief too.

    >>> from probjax import bayes
    >>> mean(bayes.prior(2, 1, terminal=[1], reward_mean=-1), 1)
    MDP(transitions=[[[0.5, 0.5]], [[0. , 1. ]]], rewards=[[-1.], [ 0.]], discount=1.)
    """
    shape = belief.num_states, belief.num_actions, belief.num_states
    require_size("the mean MDP", shape, "draw samples from a sparse prior, which are sparse too")
    probs = jnp.broadcast_to(belief.transitions.chances(belief.transitions.all_counts()), shape)
    return _ended(belief, probs, belief.expected_rewards(), discount)


@kernel(belief=BELIEF, discount=FRACTION)
def sample(key: PRNGKeyArray, belief: Belief, discount: float | Array) -> MDP:
    """An MDP drawn from the belief. That of a sparse belief has `Sparse` transitions.

    >>> import jax, probjax as pj
    >>> belief = pj.bayes.prior(1, 1, reward_mean=1, reward_scale=0.1)
    >>> def value(key):
    ...     return pj.mdp.solve(sample(key, belief, 0.9)).values[0]
    >>> round(float(jax.vmap(value)(jax.random.split(jax.random.key(0), 1000)).mean()))
    10
    """
    shape = *belief.visits.shape, belief.transitions.counts.shape[-1]
    require_size("a sample", shape, "use fewer states")
    world = World.drawn(belief, seed_of(key), jnp.int32(0))
    transitions = as_transitions(world.probs, world.next_states, belief.num_states)
    return _ended(belief, transitions, world.rewards.T, discount)


@kernel(belief=BELIEF)
def sample_noise(key: PRNGKeyArray, belief: Belief) -> Float[Array, "S A"]:
    """The standard deviation of single rewards in the world that `sample` draws with this key.

    >>> import jax, probjax as pj
    >>> belief = pj.bayes.prior(1, 1, reward_noise=2, noise_count=1e6)
    >>> round(sample_noise(jax.random.key(0), belief).item(), 1)
    2.0
    """
    noise = World.drawn(belief, seed_of(key), jnp.int32(0)).noise
    return jnp.where(belief.terminal[:, None], 0, noise)


def _ended(
    belief: Belief, transitions: Array | Sparse, rewards: Array, discount: float | Array
) -> MDP:
    """The MDP in which the terminal states are absorbing, and pay nothing."""
    terminal = belief.terminal[:, None, None]
    states = jnp.arange(belief.num_states, dtype=jnp.int32)
    if isinstance(transitions, Sparse):
        next_states = jnp.where(terminal, states[:, None, None], transitions.next_states)
        transitions = transitions.replace(next_states=next_states)
    else:
        transitions = jnp.where(terminal, states[:, None, None] == states, transitions)
    rewards = jnp.where(terminal, 0, rewards)
    return MDP(
        transitions, rewards[..., 0] if rewards.shape[-1] == 1 else rewards, jnp.asarray(discount)
    )
