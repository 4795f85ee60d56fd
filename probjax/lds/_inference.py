"""Filtering and smoothing, in one call or step by step, and forecasts."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._core.arguments import count
from probjax._core.kernel import kernel
from probjax._numerics.fixed_point import known_value
from probjax._numerics.linalg import diagonal, gram, matmul, symmetrize
from probjax._numerics.roots import psd_root, triangular_root
from probjax.lds import _model
from probjax.lds._gradient import likelihood
from probjax.lds._model import LDS, Belief, Filtered, Forecast, Smoothed, over_steps
from probjax.lds._results import Request
from probjax.lds._series import Series, as_series, drifts, expected_readings, prior
from probjax.lds._smoother import run_smoother
from probjax.lds._step import Mean, propagate, propagate_mean
from probjax.lds._tangents import run_filter
from probjax.lds._vague import filtered_beliefs


@kernel(**_model.SERIES)
def filter(
    model: LDS,
    observations: Float[Array, "T m"],
    controls: Float[Array, "T k"] | None = None,
    *,
    method: str = "auto",
) -> Filtered:
    """The Kalman filter: p(s[t] | y[0], ..., y[t]) for every t, and the log-likelihood.

    NaN marks a missing coordinate. Control t moves state t to t + 1. `method` is "sequential",
    "parallel" in time, or "auto", which lets the platform and the shapes choose.

    >>> track = filter(LDS(0, 1, 1, 0, 1, 1), [2, float("nan"), 4])
    >>> track.means[:, 0].round(3).tolist()
    [1.0, 1.0, 2.0]
    """
    return _filter(as_series(model, observations, controls, method=method))


@kernel(**_model.SERIES)
def smooth(
    model: LDS,
    observations: Float[Array, "T m"],
    controls: Float[Array, "T k"] | None = None,
    *,
    method: str = "auto",
) -> Smoothed:
    """The Kalman smoother: p(s[t] | y[0], ..., y[T-1]) for every t, and the log-likelihood.

    >>> track = smooth(LDS(0, 1, 1, 0, 1, 1), [2, float("nan"), 4])
    >>> track.means[:, 0].round(3).tolist()
    [2.0, 2.0, 2.0]
    """
    series = as_series(model, observations, controls, method=method)
    result, total = run_smoother(series, Request(frozenset({"means", "covs"})))
    total = likelihood(series, lax.stop_gradient(total))
    return Smoothed(result.each["means"], result.each["covs"], total)


@kernel(**_model.SERIES)
def log_likelihood(
    model: LDS,
    observations: Float[Array, "T m"],
    controls: Float[Array, "T k"] | None = None,
    *,
    method: str = "auto",
) -> Float[Array, ""]:
    """log p(y[0], ..., y[T-1]), as in `filter`, without storing the beliefs.

    >>> round(log_likelihood(LDS(0, 0.5, 1, 0, 1, 0.5), [0]).item(), 4)
    -0.9189
    """
    return likelihood(as_series(model, observations, controls, method=method), None)


@kernel(model=_model.MODEL)
def initial_belief(model: LDS) -> Belief:
    """The belief before any observation. The first step is to `update` it.

    >>> initial_belief(LDS(3, 1, 1, 0, 1, 1)).mean.tolist()
    [3.0]
    """
    return prior(model)


@kernel(model=_model.CONSTANT_MODEL, belief=_model.BELIEF, observation=_model.OBSERVATION)
def update(model: LDS, belief: Belief, observation: Float[Array, " m"]) -> Belief:
    """The belief in the same state once `observation` is known.

    `belief` may also be a pair (mean, cov), or the result of `filter`.

    >>> update(LDS(0, 1, 1, 0, 1, 1), (0, 1), 2).mean.tolist()
    [1.0]
    """
    return _filter(as_series(model, observation[None], None, _refreshed(belief))).last


@kernel(model=_model.CONSTANT_MODEL, belief=_model.BELIEF, control=_model.CONTROL)
def predict(model: LDS, belief: Belief, control: Float[Array, " k"] | None = None) -> Belief:
    """The belief in the next state: N(F mean + B control + offset, F cov F' + Q).

    >>> predict(LDS(0, 1, 2, 5, 1, 1), (3, 1)).mean.tolist()
    [6.0]
    """
    belief, fixed = _refreshed(belief), lax.stop_gradient(model)
    mean = propagate_mean(
        Mean(belief.mean, belief.remainder), model.transition, drifts(model, control)
    )
    root = propagate(belief.root, fixed.transition, psd_root(fixed.transition_cov))
    cov = known_value(_next_cov, gram(root), (model.transition, belief.cov, model.transition_cov))
    return Belief(mean.value, cov, root, lax.stop_gradient(mean.remainder))


@kernel(model=_model.MODEL, belief=_model.BELIEF, num_steps=count(1), controls=_model.CONTROLS)
def forecast(
    model: LDS, belief: Belief, num_steps: int, controls: Float[Array, "T k"] | None = None
) -> Forecast:
    """The beliefs in the `num_steps` states after that of `belief`, and in their observations.

    Entry t of the controls and of time-varying fields leads to, or reads, entry t of the result.

    >>> ahead = forecast(LDS(0, 1, 2, 1, 1, 3), (1, 0), 2)
    >>> ahead.means[:, 0].tolist(), ahead.observation_covs[:, 0, 0].round(3).tolist()
    ([2.0, 4.0], [4.0, 8.0])
    """
    model = over_steps(model, num_steps, last_move=True)
    n, dtype = len(belief.mean), belief.mean.dtype
    blind = model.replace(
        emission=jnp.zeros((1, n), dtype),
        emission_cov=jnp.ones((1, 1), dtype),
        emission_offset=None,
    )
    nothing = jnp.full((num_steps + 1, 1), jnp.nan, dtype)
    controls = None if controls is None else jnp.pad(controls, ((0, 1), (0, 0)))
    series = as_series(blind, nothing, controls, _refreshed(belief))
    steps = run_filter(series, ("means", "covs")).steps
    means, covs = steps.means[1:], steps.covs[1:]
    spreads = matmul(matmul(model.emission, covs), model.emission.mT) + model.emission_cov
    return Forecast(means, covs, expected_readings(model, means), symmetrize(spreads))


def _filter(series: Series) -> Filtered:
    steps, _, total, remainder, root = run_filter(series, ("means", "covs"))
    means, covs = steps.means, steps.covs
    if len(means) > 1:
        means, covs = filtered_beliefs(series, lax.stop_gradient((means, covs)))
    last = Belief(means[-1], covs[-1], triangular_root(lax.stop_gradient(root)), remainder)
    return Filtered(means, covs, likelihood(series, lax.stop_gradient(total)), last)


def _refreshed(belief: Belief) -> Belief:
    """`belief`, with its root and remainder made anew if they no longer match."""
    mean, cov, root, remainder = jax.tree.leaves(lax.stop_gradient(belief))
    deviations = jnp.sqrt(diagonal(cov))
    slack = 4 * (len(cov) + 1) * jnp.finfo(cov.dtype).eps * jnp.outer(deviations, deviations)
    return belief.replace(
        root=jnp.where((jnp.abs(gram(root) - cov) <= slack).all(), root, psd_root(cov)),
        remainder=jnp.where(mean + remainder == mean, remainder, 0),
    )


def _next_cov(terms: tuple[Array, Array, Array]) -> Array:
    transition, cov, transition_cov = terms
    return transition @ cov @ transition.T + transition_cov
