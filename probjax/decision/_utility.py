"""The exact expected utility of each action, for a utility that is a sum over steps."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.arguments import FRACTION
from probjax._core.kernel import kernel, warn_unless
from probjax.decision._arguments import (
    HISTORY_BEFORE_CHOICE,
    HORIZON_OR_NONE,
    UTILITY,
    WORLD,
)
from probjax.decision._future import Future, future_of
from probjax.decision._history import last_belief
from probjax.decision._world import World, emissions_at, require_constant, transitions_at
from probjax.mdp._bellman import prepare
from probjax.mdp._chain import TOO_SLOW
from probjax.mdp._finite import evaluate_stages
from probjax.mdp._induction import Stages
from probjax.mdp._model import MDP
from probjax.mdp._planning import evaluate_forever

_UNBOUNDED = "the utility of action {} is unbounded: at discount 1, its sum may never end"

_choice = kernel(
    TOO_SLOW, utility=UTILITY, horizon=HORIZON_OR_NONE, discount=FRACTION, **HISTORY_BEFORE_CHOICE
)


@_choice
def expected_utility(
    world: World,
    utility: Float[Array, " S"] | Float[Array, "S A"] | Float[Array, "S A S"],
    observations: Int[Array, " t"],
    actions: Int[Array, " t-1"] | tuple[int, ...] = (),
    *,
    policy: Float[Array, "*T O A"] | None = None,
    horizon: int | None = 1,
    discount: float | Array = 1,
) -> Float[Array, " A"]:
    """What each action is worth if it is taken now, and `policy` acts from then on.

    Args:
        world: the model.
        utility: that of one step, by the state reached [S], by state and action [S, A], or by
            state, action and next state [S, A, S].
        observations: those made so far, with -1 or NaN for a missing one.
        actions: those taken between them.
        policy: needed unless `horizon` is 1.
        horizon: the number of steps whose utilities are summed, or None for ever.
        discount: the factor on each step after the first, from 0 to 1.

    >>> stay_or_flip = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    >>> world = World([0.5, 0.5], stay_or_flip, [[0.75, 0.25], [0.25, 0.75]])
    >>> expected_utility(world, [0, 8], [0]).tolist()
    [2.0, 6.0]
    """
    return _action_values(world, utility, observations, actions, policy, horizon, discount)


@_choice
def best_action(
    world: World,
    utility: Float[Array, " S"] | Float[Array, "S A"] | Float[Array, "S A S"],
    observations: Int[Array, " t"],
    actions: Int[Array, " t-1"] | tuple[int, ...] = (),
    *,
    policy: Float[Array, "*T O A"] | None = None,
    horizon: int | None = 1,
    discount: float | Array = 1,
) -> Int[Array, ""]:
    """The first action with the greatest `expected_utility`, or -1 if one of those is NaN.

    >>> stay_or_flip = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    >>> world = World([0.5, 0.5], stay_or_flip, [[0.75, 0.25], [0.25, 0.75]])
    >>> best_action(world, [0, 8], [0]).item()
    1
    """
    values = _action_values(world, utility, observations, actions, policy, horizon, discount)
    return jnp.where(jnp.isnan(values).any(), -1, values.argmax()).astype(jnp.int32)


@kernel(world=WORLD, utility=UTILITY)
def value_of_information(
    world: World, utility: Float[Array, " S"] | Float[Array, "S A"] | Float[Array, "S A S"]
) -> Float[Array, ""]:
    """What is gained, in one step's `utility`, by seeing the first observation before acting.

    E over o of max over a of E[utility | o, a], less max over a of E[utility | a]

    >>> stay_or_flip = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    >>> world = World([0.5, 0.5], stay_or_flip, [[0.75, 0.25], [0.25, 0.75]])
    >>> value_of_information(world, [0, 8]).item()
    2.0
    """
    rewards, emissions = _rewards(transitions_at(world, 0), utility), emissions_at(world, 0)
    blind = rewards[:, (world.initial @ rewards).argmax()]
    # Measured from the best blind action, what all actions share cancels first.
    gains = (world.initial[:, None] * emissions).T @ (rewards - blind[:, None])
    # That relies on emissions that sum to 1. Their derivatives need not.
    surplus = (emissions - lax.stop_gradient(emissions)).sum(1)
    return gains.max(1).sum() + (world.initial * surplus) @ blind


def _action_values(
    world: World,
    utility: Array,
    observations: Array,
    actions: Array | tuple[int, ...],
    policy: Array | None,
    horizon: int | None,
    discount: Array | float,
) -> Float[Array, " A"]:
    if horizon is None:
        require_constant(world, policy, ": no time axis is long enough for horizon=None")
    length, discount = len(observations), jnp.asarray(discount)
    future = future_of(world, policy, length, 1 if horizon is None else horizon - 1)
    transitions = transitions_at(world, length - 1)
    belief = last_belief(world, observations, jnp.asarray(actions))
    now = belief @ _rewards(transitions, utility)
    if future is None:
        return now
    arrivals = jnp.tensordot(belief, transitions, 1)
    model = MDP(future.transitions, _rewards(future.transitions, utility)[..., None], discount)
    if horizon is None:
        return now + discount * _forever(model, future, arrivals)
    later = evaluate_stages(Stages(model, future.weights, None, None), horizon - 1).values
    return now + discount * (arrivals @ later)


def _forever(model: MDP, future: Future, arrivals: Float[Array, "A S"]) -> Float[Array, " A"]:
    """An unbounded value counts only for the actions that may lead to its state."""
    values, infinite = evaluate_forever(prepare(model).following(future.weights.T))
    infinite = jnp.where(arrivals > 0, infinite, 0).sum(1)
    warn_unless((infinite == 0).all(), _UNBOUNDED, (infinite != 0).argmax())
    return arrivals @ values + infinite


def _rewards(transitions: Float[Array, "*T S A S"], utility: Array) -> Float[Array, "*T S A"]:
    """The expected utility of one step."""
    return utility if utility.ndim == 2 else (transitions * utility).sum(-1)
