"""How often a policy takes each action in each state."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.kernel import kernel, warn_unless
from probjax._numerics.fixed_point import known_value
from probjax._numerics.series import transposed
from probjax.mdp._arguments import DISTRIBUTION, MODEL, POLICY
from probjax.mdp._bellman import prepare
from probjax.mdp._chain import TOO_SLOW, solve_exactly
from probjax.mdp._dynamics import is_chosen
from probjax.mdp._graph import ended, first, reaches
from probjax.mdp._model import MDP

_MAX_LOST = 0.01


@kernel(TOO_SLOW, model=MODEL, policy=POLICY, initial=DISTRIBUTION)
def occupancy(
    model: MDP, policy: Int[Array, " S"] | Float[Array, "S A"], initial: Float[Array, " S"]
) -> Float[Array, "S A"]:
    """The expected discounted number of times that each action is taken in each state.

    It sums to 1 / (1 - discount), and its product with the rewards to `initial @ values`. At
    discount 1 it counts the steps until the episode ends.

    >>> occupancy(MDP([[[1], [1]]], [[1, 3]], 0.5), [[0.25, 0.75]], [1]).tolist()
    [[0.5, 1.5]]
    """
    problem = prepare(model)
    fixed = problem.following(policy.T)
    chain, over = fixed.markov_chain(), ended(lax.stop_gradient(fixed))
    stranded = ~reaches(lax.stop_gradient(chain), over | (model.discount < 1))
    endless = first(reaches(lax.stop_gradient(chain), stranded) & (initial > 0))
    warn_unless(endless < 0, "at discount 1, the policy may never end from state {}", endless)

    discounts = jnp.where(over | stranded, 0, model.discount)
    visits = transposed(lambda b: solve_exactly(chain, discounts, b))(initial)
    # All that starts is discounted away or ends, unless rounding has lost it.
    conserved = jnp.abs(((1 - discounts) * visits).sum() - 1) < _MAX_LOST
    warn_unless(conserved)
    # Rounding can leave a state that is never visited just below 0.
    visits = jnp.where(over, 0, known_value(lambda x: x, jnp.maximum(visits, 0), visits))
    weights = is_chosen(problem.rewards, policy).T if policy.ndim == 1 else policy
    return visits[:, None] * weights * jnp.where(conserved & (endless < 0), 1, jnp.nan)
