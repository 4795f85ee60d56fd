"""The belief before any step is seen."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from probjax._core import checks
from probjax._core.arguments import FLAG, NON_NEGATIVE, Argument, Arguments, count
from probjax._core.arrays import as_array, as_floats, as_indices
from probjax._core.kernel import kernel
from probjax.bayes._arguments import (
    require_concentration,
    require_noise,
    require_positive,
    require_rewards,
    require_size,
    require_sparse_concentration,
    require_unit,
)
from probjax.bayes._belief import Belief
from probjax.bayes._rewards import Moments, NormalGamma
from probjax.bayes._transitions import Dirichlet, SparseDirichlet

_NOISE_SHARE, _NOISE_COUNT, _SPARSITY = 1 / 3, 4.0, 2.0
_PerAction = float | Float[Array, " S"] | Float[Array, "S A"]


def _shape(arguments: Arguments) -> tuple[int, int]:
    return arguments["num_states"], arguments["num_actions"]


def _check_concentration(name: str, value: Array, arguments: Arguments) -> Array:
    states, actions = _shape(arguments)
    if arguments["max_successors"] is not None:
        require_sparse_concentration(name, value)
    require_concentration(name, value, (1 if arguments["memoryless"] else states, actions, states))
    return value


def _table(name: str, value: Array, arguments: Arguments, others: str = "") -> Array:
    shape = _shape(arguments)
    if value.shape not in ((), shape[:1], shape):
        wanted = f"(), [S] = {shape[:1]} or [S, A] = {shape}{others}"
        raise checks.shape_error(name, value, wanted)
    return jnp.broadcast_to(value.T, shape[::-1]).T


def _check_mean(name: str, value: Array, arguments: Arguments) -> Array:
    if arguments["rewards"] is not None:
        raise ValueError(f"{name} is for unknown rewards, but rewards are given")
    value = _table(name, value, arguments)
    require_rewards(name, value)
    return value


def _check_positive(name: str, value: Array, arguments: Arguments) -> Array:
    require_positive(name, value)
    return _check_mean(name, value, arguments)


def _check_unit(name: str, value: Array, arguments: Arguments) -> Array:
    require_unit(name, value)
    return _check_mean(name, value, arguments)


def _check_noise(name: str, value: Array, arguments: Arguments) -> Array:
    value, scale = _check_unit(name, value, arguments), arguments["reward_scale"]
    require_noise(name, value, jnp.ones_like(value) if scale is None else scale)
    return value


def _check_known(name: str, value: Array, arguments: Arguments) -> Array:
    whole = *_shape(arguments), arguments["num_states"]
    if value.shape != whole:
        value = _table(name, value, arguments, f", or [S, A, S] = {whole}")
    require_rewards(name, value)
    value = value.reshape(*whole[:2], -1)
    return jnp.where((value == -jnp.inf).any(-1, keepdims=True), -jnp.inf, value)


def _convert_terminal(name: str, value: object) -> Array:
    array = as_array(name, value)
    return array if array.dtype == bool else as_indices(name, array)


def _check_terminal(name: str, value: Array, arguments: Arguments) -> Array:
    num_states = arguments["num_states"]
    if value.dtype == bool:
        return checks.with_shape(name, value, "S", (num_states,))
    checks.require_indices(name, value, 0, num_states)
    mask = jnp.zeros(num_states, bool).at[value].set(True)
    demand, fault = "be distinct states, or a mask of booleans", lambda: "it repeats a state"
    checks.require(name, demand, jnp.equal, mask.sum(), value.size, explain=fault)
    return mask


@kernel(
    num_states=count(1),
    num_actions=count(1),
    max_successors=count(1),
    memoryless=FLAG,
    concentration=Argument(as_floats, _check_concentration),
    sparsity=NON_NEGATIVE,
    rewards=Argument(as_floats, _check_known),
    reward_mean=Argument(as_floats, _check_mean),
    reward_scale=Argument(as_floats, _check_unit),
    reward_noise=Argument(as_floats, _check_noise),
    noise_count=Argument(as_floats, _check_positive),
    terminal=Argument(_convert_terminal, _check_terminal),
)
def prior(
    num_states: int,
    num_actions: int,
    *,
    max_successors: int | None = None,
    memoryless: bool = False,
    concentration: float | Float[Array, "#S #A #S"] | None = None,
    sparsity: float | Array | None = None,
    rewards: _PerAction | Float[Array, "S A S"] | None = None,
    reward_mean: _PerAction | None = None,
    reward_scale: _PerAction | None = None,
    reward_noise: _PerAction | None = None,
    noise_count: _PerAction | None = None,
    terminal: Int[Array, " N"] | None = None,
) -> Belief:
    """A conjugate belief over MDPs: Dirichlet transitions, and normal-gamma or known rewards.

    Args:
        max_successors: choose the sparse prior, in which an action can lead to at most so many
            states. Its memory and its samples have this size in place of S.
        memoryless: the next state depends on the action alone, as in a bandit.
        concentration: the prior count of each next state, 1 / S by default; 0 rules one out
            until it is seen. In the sparse prior it is one number, for each possible successor,
            and 1 by default.
        sparsity: k successors have a prior probability proportional to k^-sparsity; 2 by default.
        rewards: the rewards, if they are known, as in `MDP`.
        reward_mean, reward_scale: the guess at a mean reward, 0, and its typical error, 1. A
            `reward_mean` of -inf forbids the action.
        reward_noise, noise_count: the guess at the standard deviation of single rewards,
            `reward_scale` / 3, and the number of observations that this guess is worth, 4.
        terminal: the states that are known to end an episode, as numbers or as a mask.

    >>> from probjax import bayes
    >>> bayes.mean(prior(2, 1, concentration=[1, 3], reward_mean=5), 0.9)
    MDP(transitions=[[[0.25, 0.75]], [[0.25, 0.75]]], rewards=[[5.], [5.]], discount=0.9)
    """
    numbers = concentration, sparsity, rewards, reward_mean, reward_scale, reward_noise, noise_count
    dtype = jnp.result_type(float, *(x for x in numbers if x is not None))
    shape = num_states, num_actions

    def filled(value: object, default: object, shape: tuple[int, ...] = ()) -> Array:
        return jnp.full(shape, default, dtype) if value is None else value  # pyright: ignore

    if max_successors is None:
        if sparsity is not None:
            raise ValueError("sparsity is for the sparse prior: give max_successors too")
        sizes = 1 if memoryless else num_states, num_actions, num_states
        require_size("a dense belief", sizes, "choose the sparse prior, with max_successors")
        transitions = Dirichlet(jnp.zeros(sizes, dtype), filled(concentration, 1 / num_states))
    else:
        if memoryless:
            raise ValueError("a memoryless belief is dense: leave out max_successors")
        sizes = *shape, min(max_successors, num_states)
        require_size("a sparse belief", sizes, "lower max_successors")
        slots = jnp.zeros(sizes, dtype), jnp.zeros(sizes, jnp.int32)
        transitions = SparseDirichlet(*slots, filled(concentration, 1), filled(sparsity, _SPARSITY))
    scale = filled(reward_scale, 1, shape)
    unknown = NormalGamma(
        filled(reward_mean, 0, shape),
        scale,
        filled(reward_noise, scale * _NOISE_SHARE, shape),
        filled(noise_count, _NOISE_COUNT, shape),
    )
    endings = filled(terminal, 0, shape[:1]).astype(dtype)
    observed = Moments.empty(*shape, dtype)
    return Belief(
        transitions, unknown if rewards is None else jnp.asarray(rewards), observed, endings
    )
