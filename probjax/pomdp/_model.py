"""The model, and the results of planning in it."""

from jax import Array
from jaxtyping import Float

from probjax._core.pytree import Model
from probjax.mdp._model import MDP, Sparse


class POMDP(Model):
    """An MDP whose state is hidden. Each action is followed by an observation of the state reached.

    Attributes:
        initial: the belief before the first action.
        transitions: `transitions[state, action, next_state]`, or an `mdp.Sparse`.
        emissions: `emissions[action, next_state, observation]`, or the same for every action.
        rewards: per state, per state and action, or per successor. They are finite, and unseen.
        discount: from 0 to 1.

    >>> POMDP([1], [[[1]]], [[1]], [2], 0.5).rewards.tolist()
    [2.0]
    """

    initial: Float[Array, " S"]
    transitions: Float[Array, "S A S"] | Sparse
    emissions: Float[Array, "A S O"] | Float[Array, "S O"]
    rewards: Float[Array, " S"] | Float[Array, "S A"] | Float[Array, "S A B"]
    discount: Float[Array, ""]


def fully_observed(model: POMDP) -> MDP:
    return MDP(model.transitions, model.rewards, model.discount)
