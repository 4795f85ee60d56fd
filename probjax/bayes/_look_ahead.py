"""Exact planning in the Bayes-adaptive MDP."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._core import checks
from probjax._core.arguments import FRACTION, Argument, Arguments, count
from probjax._core.arrays import as_indices
from probjax._core.kernel import kernel
from probjax._numerics.linalg import fold, sum_last
from probjax._numerics.scan import written
from probjax.bayes._arguments import BELIEF, require_size
from probjax.bayes._belief import Belief
from probjax.bayes._histories import LONGEST, MOST_BRANCHES, TooDeep, histories
from probjax.bayes._transitions import Dirichlet
from probjax.mdp._dynamics import take


def _check_state(name: str, state: Array, arguments: Arguments) -> Array:
    checks.require_indices(name, state, 0, arguments["belief"].num_states)
    return checks.with_shape(name, state, "", ())


@kernel(
    belief=BELIEF, state=Argument(as_indices, _check_state), horizon=count(1), discount=FRACTION
)
def plan(
    belief: Belief, state: int | Array, horizon: int, *, discount: float | Array = 1.0
) -> Float[Array, " A"]:
    """The expected total of `horizon` rewards after each action, for an agent that goes on to learn
    from each state that it reaches, and makes the best use of that (Duff, 2002).

    Q(b, s, a) = sum over s' of P(s' | b, s, a) (r + discount max over a' of Q(b', s', a')),

    where b' is the belief b after that step. Unknown rewards count as their posterior means.
    Histories with the same counts are solved once, and may have 2^22 outcomes in all.

    >>> from probjax import bayes
    >>> arms = bayes.prior(2, 2, memoryless=True, concentration=1, rewards=[[[0, 1]] * 2] * 2)
    >>> print(f"{plan(arms, 0, 2).max() * 12:.1f} twelfths")
    13.0 twelfths
    """
    if horizon > LONGEST:
        raise ValueError(f"horizon must be at most {LONGEST}, but is {horizon}")
    rewards = jnp.where(belief.terminal[:, None, None], 0, belief.expected_rewards())
    allowed = belief.allowed | belief.terminal[:, None]
    rewards = jnp.where(allowed[..., None], rewards, 0)
    # If no reward depends on the next state, what was learned on the way is of no use at the end.
    spared = int(rewards.shape[-1] == 1)
    last = jnp.where(allowed, rewards[..., 0], -jnp.inf)
    if horizon == spared:
        return last[state]

    num_states, transitions = belief.num_states, belief.transitions
    shape = num_states, belief.num_actions, num_states
    memoryless = isinstance(transitions, Dirichlet) and len(transitions.counts) == 1
    if not memoryless:
        require_size("the counts for plan", shape, "use explore or psrl")
    try:
        graph = histories(*shape[:2], horizon - spared, memoryless)
    except TooDeep as error:
        raise ValueError(
            f"horizon must be at most {error.args[0] + spared} for this belief, but is {horizon}: "
            f"its histories have more than {MOST_BRANCHES:,} outcomes. Use explore or psrl"
        ) from None
    # The graph starts from state 0, so that changes places with `state`.
    order = jnp.arange(num_states, dtype=jnp.int32).at[state].set(0).at[0].set(state)

    def swapped(table: Array) -> Array:
        table = table[order] if len(table) > 1 else table
        return table[..., order] if table.shape[-1] > 1 else table

    counts, terminal = swapped(transitions.all_counts()), belief.terminal[order]
    if isinstance(transitions, Dirichlet):
        weights = jnp.array(transitions.concentration, ndmin=3)
        transitions = transitions.replace(concentration=swapped(weights))
    tables = counts, swapped(rewards), jnp.where(allowed, 0, -jnp.inf)[order], 1 - terminal
    counts, rewards, penalties, goes_on = lax.optimization_barrier(tables)

    def solve(carry: Any, chunk: Any) -> tuple[Any, None]:
        (values, start, _), (states, added, children) = carry, chunk
        rows = jnp.int32(0) if memoryless else states
        probs = transitions.chances(take(counts, rows) + added, rows)
        later = lax.optimization_barrier(take(values, children.ravel())).reshape(children.shape)
        q_values = sum_last(jnp.multiply, probs, take(rewards, states) + discount * later)
        q_values = q_values * take(goes_on, states)[:, None] + take(penalties, states)
        best = fold(jnp.maximum, q_values.T)
        return (written(values, best, start), start + len(states), q_values[0]), None

    values = jnp.zeros(num_states + graph.states.size, rewards.dtype)
    values = values.at[:num_states].set(last.max(1)[order] if spared else 0)
    start = values, jnp.int32(num_states), last[0]
    return lax.scan(solve, start, lax.optimization_barrier(tuple(graph)))[0][2]
