"""DeepSea, bsuite's test of exploration."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from probjax._core.arguments import FLAG, NON_NEGATIVE, count
from probjax._core.kernel import kernel
from probjax._numerics.scan import entry
from probjax._numerics.words import below, normal
from probjax.envs._tabular import Tabular, from_mdp
from probjax.mdp._model import MDP, Sparse


class Noisy(Tabular):
    """An MDP whose rewards have normal noise, with a standard deviation for each state."""

    deviations: Float[Array, " S"]

    @property
    def num_words(self) -> tuple[int, int]:
        return 1, 2

    def _move(self, words: Array, value: Array, action: Array) -> tuple[Array, Array, Array, Array]:
        observation, state, reward, ended = super()._move(words, value, action)
        noise = entry(self.deviations, value) * normal(words[1], reward.dtype)
        return observation, state, reward + noise, ended


@kernel(size=count(1), noisy=FLAG, move_cost=NON_NEGATIVE)
def DeepSea(
    key: PRNGKeyArray, size: int, *, noisy: bool = False, move_cost: float | Array = 0.01
) -> Tabular:
    """A square grid whose one treasure a random policy finds with probability 2^-size.

    From the top left, each step sinks a row and goes a column left or right, within the edges.
    `key` draws which action means right in each cell. Right costs `move_cost / size`, and in the
    last column also pays 1. The observation is row * size + column; after `size` steps it is
    size^2, and the episode has terminated.

    Args:
        noisy: a move to the right then fails with probability 1 / size, and the two bottom corners
            add standard normal noise to the reward.

    >>> env = DeepSea(jax.random.key(0), 10)
    >>> env.num_observations, env.num_actions, float(env.discount)
    (101, 2, 1.0)
    """
    end, last, dtype = size**2, size - 1, jnp.result_type(move_cost)
    cells = jnp.arange(end + 1, dtype=jnp.int32)[:, None]
    row, column = jnp.divmod(cells, size)
    right = below(jax.random.bits(key, cells.shape, jnp.uint32), 2) == jnp.arange(2)
    rewards = jnp.where(right & (cells < end), (column == last) - move_cost / size, 0)
    # A move to the right that fails sinks straight down.
    shifts = jnp.where(right[..., None], jnp.array([1, 0] if noisy else [1], jnp.int32), -1)
    probs = jnp.array([1 - 1 / size, 1 / size] if noisy else [1], dtype)
    columns = jnp.clip(column[..., None] + shifts, 0, last)
    successors = jnp.minimum((row[..., None] + 1) * size + columns, end)
    transitions = Sparse(successors, jnp.broadcast_to(probs, successors.shape))
    env = from_mdp(MDP(transitions, rewards, jnp.ones((), dtype)), (cells[:, 0] == 0).astype(dtype))
    if not noisy:
        return env
    corners = (row == last) & ((column == 0) | (column == last))
    return Noisy(**vars(env), deviations=corners[:, 0].astype(dtype))
