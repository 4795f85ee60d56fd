"""Drawing sequences of states, from the prior or given observations."""

from typing import Any

import jax
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from probjax._core.arguments import count
from probjax._core.kernel import kernel
from probjax._numerics.linalg import matvec
from probjax._numerics.roots import psd_root
from probjax._numerics.scan import scan, split_varying
from probjax.lds import _model
from probjax.lds._model import LDS, over_steps
from probjax.lds._recursion import split_matrices
from probjax.lds._series import as_series, drifts, expected_readings
from probjax.lds._tangents import run_filter
from probjax.lds._whitened import Prediction, link_step, prior_prediction


@kernel(model=_model.MODEL, num_steps=count(1), controls=_model.CONTROLS)
def sample(
    key: PRNGKeyArray, model: LDS, num_steps: int, controls: Float[Array, "T k"] | None = None
) -> tuple[Float[Array, "T n"], Float[Array, "T m"]]:
    """Draw a sequence of states, and an observation of each.

    >>> states, observations = sample(jax.random.key(0), LDS(0, 1, 1, 0.1, 1, 1), 50)
    >>> states.shape, observations.shape
    ((50, 1), (50, 1))
    """
    model = over_steps(model, num_steps)
    (start, noise, errors), pushes = draw_chance(key, model, num_steps), drifts(model, controls)
    varying, merge = split_varying(model.transition, 2)

    def step(state: Array, inputs: Any) -> tuple[Array, Array]:
        return matvec(merge(inputs[0]), state) + inputs[1], state

    states = scan(step, start, (varying, noise if pushes is None else noise + pushes))
    return states, expected_readings(model, states) + errors


@kernel(**_model.SERIES)
def sample_posterior(
    key: PRNGKeyArray,
    model: LDS,
    observations: Float[Array, "T m"],
    controls: Float[Array, "T k"] | None = None,
) -> Float[Array, "T n"]:
    """Draw a whole sequence of states from p(s[0], ..., s[T-1] | y[0], ..., y[T-1]).

    >>> sample_posterior(jax.random.key(0), LDS(0, 1, 1, 1, 1, 0), [2, 3])[:, 0].tolist()
    [2.0, 3.0]
    """
    series = as_series(model, observations, controls)
    series = series._replace(root=psd_root(series.cov))
    means, prior = run_filter(series, ("means",)).steps.means, prior_prediction(series)
    varying, merge = split_matrices(series)
    (length, m), n = observations.shape, len(series.mean)
    noise = jax.random.normal(key, (length + 1, 2 * n + m), means.dtype)

    def link(state: Prediction, inputs: Any) -> tuple[Prediction, Any]:
        matrices, mean, data, noise = inputs
        state, link = link_step(state, prior, merge(matrices), mean, data)
        return state, (link.root, link.contraction, link.shift + matvec(link.leftover.T, noise))

    def draw(z: Array, inputs: Any) -> tuple[Array, Array]:
        root, contraction, shift = inputs
        return shift + matvec(contraction, z), matvec(root.T, z)

    links = scan(link, prior, (varying, means, (series.readings, series.drifts, None), noise[1:]))
    return means + scan(draw, noise[0, :n], links, reverse=True)


def draw_chance(key: PRNGKeyArray, model: LDS, num_steps: int) -> tuple[Array, Array, Array]:
    """All that is random in a sequence: the first state, and the noise of moves and of sensors."""
    start_key, move_key, sensor_key = jax.random.split(key, 3)
    return (
        model.initial_mean + draw_noise(start_key, model.initial_cov, 1)[0],
        draw_noise(move_key, model.transition_cov, num_steps),
        draw_noise(sensor_key, model.emission_cov, num_steps),
    )


def draw_noise(key: PRNGKeyArray, cov: Array, num_steps: int) -> Array:
    return matvec(psd_root(cov).mT, jax.random.normal(key, (num_steps, cov.shape[-1]), cov.dtype))
