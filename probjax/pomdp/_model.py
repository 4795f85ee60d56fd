"""The model, and the results of planning in it."""

from jax import Array
from jaxtyping import Bool, Float, Int

from probjax._core.pytree import Model, Pytree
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


class Solution(Pytree):
    """A policy over beliefs: take the action of the alpha vector that is worth most.

    Attributes:
        alphas: the value, in each state, of a plan that starts with the matching action.
        actions: that action. The rows from `num_alphas` on repeat the first.
        lower_bound: the policy earns at least this from the initial belief.
        upper_bound: no policy earns more.
        num_alphas: the number of rows in use.
        num_iters: the number of rounds, steps or backups made.
        converged: whether the solver met its own test. The bounds hold in any case.
    """

    alphas: Float[Array, "N S"]
    actions: Int[Array, " N"]
    lower_bound: Float[Array, ""]
    upper_bound: Float[Array, ""]
    num_alphas: Int[Array, ""]
    num_iters: Int[Array, ""]
    converged: Bool[Array, ""]


class FiniteSolution(Solution):
    """The best policy for a number of steps. `alphas` and `actions` are those of the first.

    Attributes:
        step_alphas, step_actions: those of each step. Row 0 acts first.
    """

    step_alphas: Float[Array, "T N S"]
    step_actions: Int[Array, "T N"]


def fully_observed(model: POMDP) -> MDP:
    return MDP(model.transitions, model.rewards, model.discount)
