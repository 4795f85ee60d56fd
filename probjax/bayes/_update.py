"""Bayes' rule, for one step or a whole log."""

import functools

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments
from probjax._core.arrays import as_data, as_indices
from probjax._core.kernel import kernel, raise_unless
from probjax.bayes._belief import BELIEF_TO_UPDATE, Belief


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


_STATES = Argument(as_indices, functools.partial(_check_indices, "num_states"))


@kernel(
    belief=BELIEF_TO_UPDATE,
    states=_STATES,
    actions=Argument(as_indices, functools.partial(_check_indices, "num_actions")),
    rewards=Argument(as_data, _check_rewards),
    next_states=_STATES,
    terminated=Argument(as_indices, _check_flags),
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

    A step whose state or action is -1 is padding. A reward of NaN, or a next state of -1, is
    missing, and the rest of that step is used.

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
        ended = terminated.reshape(states.shape) & has_arrived
        belief = belief.replace(endings=belief.endings.at[arrivals].add(ended))

    is_forbidden = is_step & ~belief.allowed[states, actions]
    message = "actions must be allowed, but action {} is forbidden in state {}"
    first = is_forbidden.argmax()
    raise_unless(~is_forbidden.any(), message, actions.ravel()[first], states.ravel()[first])
    require_kept(belief, fits)
    return belief


def require_kept(belief: Belief, fits: Array) -> None:
    """Refuse a belief that could not hold its steps, or that they contradict."""
    width, visits = belief.transitions.counts.shape[-1], belief.visits
    message = f"an action led to more than max_successors = {width} states: raise it in the prior"
    raise_unless(fits, message)
    most = 2 ** (jnp.finfo(visits.dtype).nmant + 1)
    message = f"an action can be counted {most - 1:,} times in one state: turn on float64 for more"
    raise_unless((visits.max() < most) & (belief.transitions.counts.max() < most), message)
    is_left = belief.terminal & (visits > 0).any(1)
    message = (
        "state {} ends episodes, but steps also start from it: give the end a state of its own, "
        "and mark steps after it with -1"
    )
    raise_unless(~is_left.any(), message, is_left.argmax())
