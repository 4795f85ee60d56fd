"""Questions put to a known model."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core import checks
from probjax._core.arguments import count
from probjax._core.kernel import kernel
from probjax._numerics import chain
from probjax._numerics.scan import scan, split_varying
from probjax.hmm._model import (
    BELIEF,
    HMM,
    MODEL,
    OBSERVATION,
    SERIES,
    Beliefs,
    as_chain,
    over_steps,
)

_PROBS = frozenset({"probs"})


@kernel(**SERIES)
def log_likelihood(model: HMM, observations: Array, *, method: str = "auto") -> Float[Array, ""]:
    """log p(y[0], ..., y[T-1]), which is -inf for a sequence that the model cannot give.

    >>> from probjax.hmm import Categorical
    >>> coin = HMM([1, 0], [[1, 0], [0, 1]], Categorical([[1, 0], [0.5, 0.5]]))
    >>> log_likelihood(coin, [0, 0]).item(), log_likelihood(coin, [0, 1]).item()
    (0.0, -inf)
    """
    return chain.likelihood(as_chain(model, observations, method), None)


@kernel(**SERIES)
def filter(model: HMM, observations: Array, *, method: str = "auto") -> Beliefs:
    """p(z[t] | y[0], ..., y[t]) for every t, and the log-likelihood.

    `method` is "sequential", "parallel" in time, or "auto", which lets the platform and the shapes
    choose.

    >>> from probjax.hmm import Categorical
    >>> coin = HMM([0.5, 0.5], [[1, 0], [0, 1]], Categorical([[1, 0], [0.5, 0.5]]))
    >>> filter(coin, [-1, 1]).probs.tolist()
    [[0.5, 0.5], [0.0, 1.0]]
    """
    return _beliefs(chain.run_filter, as_chain(model, observations, method))


@kernel(**SERIES)
def smooth(model: HMM, observations: Array, *, method: str = "auto") -> Beliefs:
    """p(z[t] | y[0], ..., y[T-1]) for every t, and the log-likelihood.

    >>> from probjax.hmm import Categorical
    >>> coin = HMM([0.5, 0.5], [[1, 0], [0, 1]], Categorical([[1, 0], [0.5, 0.5]]))
    >>> smooth(coin, [-1, 1]).probs.tolist()
    [[0.0, 1.0], [0.0, 1.0]]
    """
    return _beliefs(chain.run_smoother, as_chain(model, observations, method))


@kernel(**SERIES)
def viterbi(model: HMM, observations: Array, *, method: str = "auto") -> Int[Array, " T"]:
    """The most likely sequence of states; all -1 if the observations are impossible.

    >>> from probjax.hmm import Poisson
    >>> model = HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Poisson([1, 9]))
    >>> viterbi(model, [0, 1, 8, 3, 11]).tolist()
    [0, 0, 1, 1, 1]
    """
    return chain.best_path(as_chain(model, observations, method))


@kernel(model=MODEL, belief=BELIEF, observation=OBSERVATION)
def update(model: HMM, belief: Float[Array, " K"], observation: Array) -> Float[Array, " K"]:
    """The probabilities of the same state once `observation` is known.

    The first belief is `model.initial`. The result of `filter` stands for its last belief.

    >>> from probjax.hmm import Categorical
    >>> coin = HMM([0.5, 0.5], [[1, 0], [0, 1]], Categorical([[1, 0], [0.5, 0.5]]))
    >>> update(coin, coin.initial, 1).tolist()
    [0.0, 1.0]
    """
    return chain.update(belief, model.emission.source().evidence(observation))


@kernel(model=MODEL, belief=BELIEF)
def predict(model: HMM, belief: Float[Array, " K"]) -> Float[Array, " K"]:
    """The probabilities of the next state: belief @ transition.

    >>> from probjax.hmm import Poisson
    >>> predict(HMM([1, 0], [[0.75, 0.25], [0, 1]], Poisson([1, 9])), [1, 0]).tolist()
    [0.75, 0.25]
    """
    if model.transition.ndim == 3:
        wanted = "[K, K] for one step: pass model.replace(transition=model.transition[t])"
        raise checks.shape_error("model.transition", model.transition, wanted)
    return belief @ model.transition


@kernel(model=MODEL, belief=BELIEF, num_steps=count(1))
def forecast(model: HMM, belief: Float[Array, " K"], num_steps: int) -> Float[Array, "T K"]:
    """The probabilities of the `num_steps` states after that of `belief`.

    >>> from probjax.hmm import Poisson
    >>> forecast(HMM([1, 0], [[0.5, 0.5], [0, 1]], Poisson([1, 9])), [1, 0], 2).tolist()
    [[0.5, 0.5], [0.25, 0.75]]
    """
    varying, merge = split_varying(over_steps(model, num_steps, last_move=True), 2)

    def step(belief: Array, inputs: Any) -> tuple[Array, Array]:
        belief = (belief[:, None] * merge(inputs[0])).sum(0)
        return belief, belief

    probs = scan(step, belief, (varying, jnp.zeros(num_steps, bool)))
    return probs / lax.stop_gradient(probs.sum(1, keepdims=True))


def _beliefs(run: Any, problem: chain.Chain) -> Beliefs:
    result = run(problem, _PROBS)
    return Beliefs(
        result.probs, chain.likelihood(problem, lax.stop_gradient(result.log_likelihood))
    )
