"""Bayes' rule, for one step or a whole log."""

import functools

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments
from probjax._core.arrays import as_data, as_symbols
from probjax._core.kernel import kernel, raise_unless
from probjax.bayes._arguments import BELIEF_TO_UPDATE, units
from probjax.bayes._belief import Belief
from probjax.bayes._rewards import Moments


def _like_states(name: str, value: Array, arguments: Arguments) -> Array:
    shape = arguments["states"].shape
    if value.shape != shape:
        raise checks.shape_error(name, value, f"{shape}, like states")
    return value


def _check_indices(size: str, name: str, value: Array, arguments: Arguments) -> Array:
    """-1 is a missing value."""
    checks.require_indices(name, value, -1, getattr(arguments["belief"], size))
    return _like_states(name, value, arguments)


def _check_rewards(name: str, value: Array, arguments: Arguments) -> Array:
    checks.require_no_infinity(name, value)
    return _like_states(name, value, arguments)


def _check_flags(name: str, value: Array, arguments: Arguments) -> Array:
    checks.require_indices(name, value, -1, 2)
    return _like_states(name, value, arguments) > 0


_STATES = Argument(as_symbols, functools.partial(_check_indices, "num_states"))


@kernel(
    belief=BELIEF_TO_UPDATE,
    states=_STATES,
    actions=Argument(as_symbols, functools.partial(_check_indices, "num_actions")),
    rewards=Argument(as_data, _check_rewards),
    next_states=_STATES,
    terminated=Argument(as_symbols, _check_flags),
)
def update(
    belief: Belief,
    states: Int[Array, "*T"],
    actions: Int[Array, "*T"],
    rewards: Float[Array, "*T"],
    next_states: Int[Array, "*T"],
    *,
    terminated: Bool[Array, "*T"] | None = None,
) -> Belief:
    """The posterior after one step, or after a log of steps in any order and of any shape.

    NaN, or -1 for an index, is a missing value. A step without a state or an action is padding.
    Of one without a reward or a next state, the rest is used.

    Args:
        terminated: whether the step ended its episode. The state that it reached is then terminal.

    >>> from probjax import bayes
    >>> belief = bayes.prior(2, 1, concentration=1, rewards=0)
    >>> belief = update(belief, [0, 0], [0, 0], [0, 0], [1, 1])
    >>> bayes.mean(belief, 0.9).transitions[0].tolist()
    [[0.25, 0.75]]
    """
    if states.size == 0:
        return belief
    log = states, actions, rewards, next_states
    is_single = states.size == 1
    states, actions, rewards, next_states = (x.reshape(() if is_single else -1) for x in log)
    is_step = (states >= 0) & (actions >= 0)
    is_paid, has_arrived = is_step & ~jnp.isnan(rewards), is_step & (next_states >= 0)
    states, actions = jnp.maximum(states, 0), jnp.maximum(actions, 0)
    rewards, arrivals = jnp.where(is_paid, rewards, 0), jnp.maximum(next_states, 0)

    method = "with_one" if is_single else "with_many"
    transitions, fits = getattr(belief.transitions, method)(states, actions, arrivals, has_arrived)
    observed = getattr(belief.observed, method)(states, actions, rewards, is_paid)
    belief = belief.replace(transitions=transitions, observed=observed)
    if terminated is not None:
        ended = terminated.reshape(states.shape) & is_step
        message = "a terminated step must have a next state: give the end a state of its own"
        raise_unless(~(ended & ~has_arrived).any(), message)
        belief = belief.replace(endings=belief.endings.at[arrivals].add(ended))

    is_forbidden = is_step & ~belief.allowed[states, actions]
    message = "actions must be allowed, but action {} is forbidden in state {}"
    first = is_forbidden.argmax()
    raise_unless(~is_forbidden.any(), message, actions.ravel()[first], states.ravel()[first])
    require_kept(belief, fits, jnp.stack([states, arrivals]) if is_single else None)
    return belief


def require_kept(belief: Belief, fits: Array, states: Array | None = None) -> None:
    """Refuse a belief that could not hold its steps, or that they contradict, in these `states`."""
    counts, observed, terminal = belief.transitions.counts, belief.observed, belief.terminal
    is_shared, width = len(counts) < len(terminal), counts.shape[-1]
    if states is not None:
        counts, observed = counts if is_shared else counts[states], Moments(observed.table[states])
        terminal = terminal[states]
    moves, visits = counts.max((1, 2)), observed.count.max(1)
    message = f"the size of the rewards must be {units(belief.endings)}: change their unit"
    raise_unless(jnp.isfinite(observed.squares.sum()), message)
    message = f"an action led to more than max_successors = {width} states: raise it in the prior"
    raise_unless(fits, message)
    most = 2 ** (jnp.finfo(visits.dtype).nmant + 1)
    message = f"an action can be counted {most - 1:,} times in one state: turn on float64 for more"
    raise_unless((visits.max() < most) & (moves.max() < most), message)
    is_left = terminal & ((visits > 0) | (moves > 0) & (not is_shared))
    message = (
        "state {} ends episodes, but steps also start from it: give the end a state of its own, "
        "and mark steps after it with -1"
    )
    first = is_left.argmax()
    raise_unless(~is_left.any(), message, first if states is None else states[first])
