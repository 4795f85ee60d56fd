"""The model, beliefs about its state, and the checks on both and on sequences."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, Static, instance_of
from probjax._core.arrays import as_array, as_data, as_floats, is_small
from probjax._core.pytree import Model, Pytree
from probjax._core.sequences import BATCH, as_batch, paddable
from probjax._numerics.chain import Chain
from probjax._numerics.methods import METHOD
from probjax.hmm._emission import Emission


class HMM(Model):
    """A hidden state, one of K, that moves as a Markov chain.

    z[0]   ~ initial
    y[t]   ~ emission given z[t]
    z[t+1] ~ transition[z[t]], or transition[t, z[t]] if it has a time axis

    >>> from probjax.hmm import Poisson
    >>> HMM([1, 0], [[0.9, 0.1], [0, 1]], Poisson([2, 7])).emission
    Poisson(rates=[2., 7.])
    """

    initial: Float[Array, " K"]
    transition: Float[Array, "*T K K"]
    emission: Emission


class Beliefs(Pytree):
    """The probability of each state at each step, and the log-likelihood of all observations."""

    probs: Float[Array, "T K"]
    log_likelihood: Float[Array, ""]


def over_steps(model: HMM, num_steps: int, *, last_move: bool = False) -> Array:
    """The transition, with `num_steps` entries if it has a time axis. The entry for the last move
    may be left out, unless that move is made."""
    if model.transition.ndim == 2:
        return model.transition
    spare = None if last_move else jnp.eye(len(model.initial), dtype=model.initial.dtype)
    return checks.over_steps("model.transition", model.transition, num_steps, spare)


def as_chain(model: HMM, rows: Array, method: str) -> Chain:
    transition, source = over_steps(model, len(rows)), model.emission.source()
    return Chain(model.initial, transition, source, rows, method=Static(method))


def _check_model(name: str, model: HMM, _: Arguments) -> HMM:
    initial, transition = jnp.atleast_1d(model.initial), jnp.atleast_2d(model.transition)
    size = len(initial)
    if initial.ndim != 1 or size == 0:
        raise checks.shape_error(f"{name}.initial", initial, "[K], with K at least 1")
    if transition.ndim > 3 or transition.shape[-2:] != (size, size):
        wanted = f"[K, K] = {(size, size)}, or [T, K, K]"
        raise checks.shape_error(f"{name}.transition", model.transition, wanted)
    if not isinstance(model.emission, Emission):
        raise TypeError(
            f"{name}.emission must be a Categorical, Gaussian, Poisson, Mixture or your own "
            f"subclass of hmm.Emission, not {type(model.emission).__name__}"
        )
    return HMM(
        checks.normalized(f"{name}.initial", initial),
        checks.normalized(f"{name}.transition", transition),
        model.emission.checked(f"{name}.emission", size),
    )


def _convert_observations(name: str, value: Any) -> Any:
    """Small integers stay integers, since they may be symbols."""
    array = as_array(name, value)
    if isinstance(array, jax.Array) and array.dtype.kind == "i" and array.dtype.itemsize >= 4:
        return array
    if array.dtype.kind in "biu" and (array.dtype.itemsize < 4 or is_small(array)):
        return array.astype(np.int32)
    return as_data(name, array, ordered=True)


def _rows(name: str, steps: Array, given: Array, arguments: Arguments) -> Array:
    model = arguments["model"]
    return model.emission.as_rows(name, steps, given, len(model.initial))


def _check_observations(name: str, observations: Array, arguments: Arguments) -> Array:
    if observations.ndim == 0 or len(observations) == 0:
        raise checks.shape_error(name, observations, "[T, ...] with T at least 1")
    return _rows(name, observations, observations, arguments)


def _check_sequences(name: str, observations: Array, arguments: Arguments) -> Array:
    model = arguments["model"]
    # Only a float can mark the padding as missing.
    padded = (
        observations if model.emission.takes_symbols else observations.astype(model.initial.dtype)
    )
    batch = as_batch(name, padded, arguments["lengths"], model.emission.step_rank(observations))
    rows = _rows(name, batch.reshape(-1, *batch.shape[2:]), observations, arguments)
    return rows.reshape(*batch.shape[:2], *rows.shape[1:])


def _check_belief(name: str, belief: Array, arguments: Arguments) -> Array:
    shape = arguments["model"].initial.shape
    return checks.normalized(name, checks.with_shape(name, belief, "K", shape))


MODEL = Argument(instance_of(HMM), _check_model)
OBSERVATIONS = Argument(_convert_observations, _check_observations)
OBSERVATION = Argument(_convert_observations, lambda name, x, rest: _rows(name, x[None], x, rest))
BELIEF = Argument(
    lambda name, x: x.probs[-1] if isinstance(x, Beliefs) else as_floats(name, x), _check_belief
)
SERIES = {"model": MODEL, "observations": OBSERVATIONS, "method": METHOD}
SEQUENCES = BATCH | {
    "observations": paddable(OBSERVATIONS._replace(check=_check_sequences)),
    "method": METHOD,
}
