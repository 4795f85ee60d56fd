"""Drawing sequences of states, from the prior or given observations."""

import jax
from jax import Array
from jaxtyping import Int, PRNGKeyArray

from probjax._core.arguments import count
from probjax._core.kernel import kernel
from probjax._numerics import chain
from probjax._numerics.drawing import draw_chain
from probjax.hmm._model import HMM, MODEL, SERIES, as_chain, over_steps


@kernel(model=MODEL, num_steps=count(1))
def sample(key: PRNGKeyArray, model: HMM, num_steps: int) -> tuple[Int[Array, " T"], Array]:
    """Draw a sequence of states, and an observation of each.

    >>> from probjax.hmm import Categorical
    >>> flip = HMM([1, 0], [[0, 1], [1, 0]], Categorical([[0, 0, 1], [0, 1, 0]]))
    >>> [x.tolist() for x in sample(jax.random.key(0), flip, 3)]
    [[0, 1, 0], [2, 1, 2]]
    """
    state_key, emission_key = jax.random.split(key)
    states = draw_chain(state_key, model.initial, over_steps(model, num_steps), num_steps)
    return states, model.emission.sample(emission_key, states)


@kernel(**SERIES)
def sample_posterior(
    key: PRNGKeyArray, model: HMM, observations: Array, *, method: str = "auto"
) -> Int[Array, " T"]:
    """Draw a whole sequence of states given the observations; all -1 if those are impossible.

    >>> from probjax.hmm import Categorical
    >>> flip = HMM([0.5, 0.5], [[0, 1], [1, 0]], Categorical([[1, 0], [0, 1]]))
    >>> sample_posterior(jax.random.key(0), flip, [-1, 0, -1]).tolist()
    [1, 0, 1]
    """
    return chain.random_path(key, as_chain(model, observations, method))
