"""Nature's best reply to a policy, under the worst or the best outcome.

Improving both sides' choices at once can go round in circles. Giving nature its full say after
each change of policy cannot (Hoffman and Karp, 1966).
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax.mdp._bellman import Problem, Replies
from probjax.mdp._chain import MAX_SWEEPS
from probjax.mdp._rounding import unit_roundoff

# Rounding could keep nature wavering. If it has more to say, it goes on at the next policy.
_MAX_REPLIES = 100


def reply(problem: Problem, values: Array, old: Replies | None = None) -> Replies | None:
    """Nature's choices, if it has any. `old` ones stand unless beaten by more than rounding."""
    if (payments := problem.game_payments) is None:
        return None
    dynamics = problem.dynamics
    ahead = problem.discount * dynamics.at_successors(values)
    scores = jnp.where(dynamics.probs > 0, problem.side.value * (payments + ahead), -jnp.inf)
    if old is not None:
        margins = 8 * unit_roundoff(values) * (jnp.abs(payments) + jnp.abs(ahead))
        scores += jnp.where(jnp.arange(scores.shape[2]) == old[..., None], margins, 0)
    best = lax.argmax(scores, 2, jnp.int32)
    if old is None:
        return best
    kept = jnp.take_along_axis(scores, old[..., None], 2)[..., 0] == scores.max(2)
    return jnp.where(kept, old, best)


def play_out(
    following: Problem,
    values: Float[Array, " S"],
    replies: Replies | None,
    evaluate: Callable[[Problem, Array], tuple[Array, Array]],
) -> tuple[Float[Array, " S"], Array, Replies | None]:
    """Policy iteration for nature: the values, the work done, and the replies.

    `evaluate(fixed, values)` gives the first two for a problem without choices.
    """
    if replies is None:
        return *evaluate(following, values), None

    def step(state: tuple) -> tuple:
        values, work, _, replies, num_replies = state
        values, more = evaluate(following.against(replies), values)
        return values, work + more, replies, reply(following, values, replies), num_replies + 1

    def unfinished(state: tuple) -> Array:
        return (state[2] != state[3]).any() & (state[1] < MAX_SWEEPS) & (state[4] < _MAX_REPLIES)

    return lax.while_loop(unfinished, step, (values, jnp.int32(0), replies - 1, replies, 0))[:3]
