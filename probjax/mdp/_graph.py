"""What a Markov chain can reach, whatever the probabilities."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core.batching import update_if
from probjax._numerics.series import Linear
from probjax.mdp._bellman import Problem
from probjax.mdp._dynamics import Dynamics, take


def reaches(chain: Dynamics, goal: Bool[Array, " S"]) -> Bool[Array, " S"]:
    """The states from which the goal can be reached."""
    return _spread(lambda x: chain.expect(x).sum(0), goal, chain)


def ended(fixed: Problem) -> Bool[Array, " S"]:
    """At discount 1, the states in which the episode is over, given everyone's choices."""

    def find() -> Array:
        chain, paid = fixed.markov_chain(), fixed.worth(fixed.stakes()) > 0
        terminal = chain.absorbing() & (fixed.worth(fixed.rewards) == 0)
        return terminal | ~reaches(chain, paid | terminal)

    return update_if(fixed.discount == 1, find, jnp.zeros_like(fixed.rewards[0], bool))


def unbounded_values(fixed: Problem) -> Float[Array, " S"]:
    """0 where a policy's value is finite. Else inf or -inf, or NaN if both signs go on."""

    def find() -> Array:
        chain, rewards = fixed.dynamics, fixed.rewards[0]
        endless = find_recurrent(chain, find_roots(chain)) & (fixed.stakes()[0] > 0)
        rises, falls = (reaches(chain, endless & signed) for signed in (rewards >= 0, rewards <= 0))
        return jnp.where(rises, jnp.inf, zeros) - jnp.where(falls, jnp.inf, zeros)

    zeros = jnp.zeros_like(fixed.rewards[0])
    return update_if(fixed.discount == 1, find, zeros)


def find_roots(chain: Dynamics) -> Int[Array, " S"]:
    """For each state, the first state of a recurrent class that it can reach."""

    def spread(marks: Array, sign: int) -> Array:
        """The least or greatest mark within reach. A mark is itself a state within reach."""

        def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
            old = state[0]
            new = jnp.minimum(old, chain.least(lambda mark: mark, old).min(0))
            new = jnp.minimum(new, take(new, sign * new))
            return new, (new != old).any()

        start = sign * marks, jnp.array(True)
        return sign * lax.while_loop(lambda state: state[1], step, start)[0]

    states = jnp.arange(len(chain.probs), dtype=jnp.int32)
    # Often all can reach state 0, which is quicker to see. Otherwise the first state within reach
    # rises along a path, until a class holds it constant.
    divided = ~reaches(chain, states == 0).all()
    return update_if(divided, lambda: spread(spread(states, 1), -1), jnp.zeros_like(states))


def find_recurrent(chain: Dynamics, roots: Int[Array, " S"]) -> Bool[Array, " S"]:
    """The states that the chain keeps coming back to: those that a root can reach."""
    return _spread(chain.stepper(backward=True), roots == jnp.arange(len(roots)), chain)


def _spread(step: Linear, states: Bool[Array, " S"], chain: Dynamics) -> Bool[Array, " S"]:
    def grow(state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = (step(state[0].astype(chain.probs.dtype)) > 0) & ~state[0]
        return state[0] | new, new.any()

    return lax.while_loop(lambda state: state[1], grow, (states, states.any() & ~states.all()))[0]


def first(states: Bool[Array, " S"]) -> Int[Array, ""]:
    """The first of a set of states, or -1 if it is empty."""
    return jnp.where(states.any(), states.argmax(), -1).astype(jnp.int32)
