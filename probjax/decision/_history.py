"""Observations and actions as a chain with evidence, whose matrices the actions choose."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from probjax._core import checks
from probjax._core.kernel import raise_unless
from probjax._numerics.chain import Chain, run_filter
from probjax._numerics.chain.inference import Pass
from probjax._numerics.chain.problem import Posterior
from probjax._numerics.linalg import unless_zero
from probjax.decision._world import World, emissions_at, num_actions, num_symbols, transitions_at
from probjax.hmm import Categorical

RULED_OUT = "is {}, which the world rules out after the observations and actions before it"


def until(world: World, num_steps: int) -> World:
    """The world with its time axes cut to what `num_steps` observations need."""
    transitions = transitions_at(world, slice(max(num_steps - 1, 1)))
    return World(world.initial, transitions, emissions_at(world, slice(num_steps)))


def as_chain(
    world: World, observations: Array, actions: Array, times: Int[Array, " T"] | None = None
) -> Chain:
    """A time axis is folded into the actions or the symbols. `times` are the steps' places on it.

    A chain has a move after its last step too, which counts for nothing.
    """
    length, size = len(observations), len(world.initial)
    if times is None:
        world, times = until(world, length), jnp.arange(length, dtype=jnp.int32)
    choices, symbols = checks.over_steps("actions", actions, length, 0), observations
    if world.transitions.ndim == 4:
        choices += jnp.minimum(times, len(world.transitions) - 1) * num_actions(world)
    if world.emissions.ndim == 3:
        symbols = jnp.where(symbols < 0, -1, symbols + times * num_symbols(world))
    table = world.transitions.swapaxes(-3, -2).reshape(-1, size, size)
    source = Categorical(jnp.moveaxis(world.emissions, -2, 0).reshape(size, -1))
    return Chain(world.initial, table, source, symbols, choices=choices)


def infer(run: Pass, chain: Chain, observations: Array, *wanted: str) -> Posterior:
    """A pass over one history, which is refused if it is impossible."""
    result = run(chain, frozenset({"terms", *wanted}))
    is_impossible = result.terms == -jnp.inf
    step = is_impossible.argmax()
    raise_unless(~is_impossible.any(), "observations[{}] " + RULED_OUT, step, observations[step])
    return result


def joint_terms(chain: Chain, states: Int[Array, " T"]) -> Float[Array, " T"]:
    """Each step's part of log p(states, observations)."""
    moved = chain.transition[jnp.asarray(chain.choices)[:-1], states[:-1], states[1:]]
    emitted = jnp.where(chain.rows < 0, 1, chain.source.probs[states, chain.rows])
    return safe_log(jnp.concatenate([chain.initial[states[:1]], moved])) + safe_log(emitted)


def safe_log(probs: Array) -> Array:
    return jnp.where(probs > 0, unless_zero(jnp.log, probs), -jnp.inf)


def last_belief(world: World, observations: Array, actions: Array) -> Float[Array, " S"]:
    """The probabilities of the state that was observed last."""
    chain = as_chain(world, observations, actions)
    return infer(run_filter, chain, observations, "probs").probs[-1]


def last_move(world: World, observations: Array, actions: Array) -> Float[Array, "S S"]:
    """The matrix of the action that follows the last observation."""
    length = len(observations)
    if len(actions) != length:
        wanted = f"({length},): the states after the last observation depend on the last action"
        raise checks.shape_error("actions", actions, wanted)
    return transitions_at(world, length - 1)[:, actions[-1]]
