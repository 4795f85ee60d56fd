"""Filtering, in one call or step by step, and sampling."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from probjax._core.arguments import count
from probjax._core.kernel import kernel
from probjax._numerics.fixed_point import known_value
from probjax._numerics.linalg import diagonal, gram, matvec
from probjax._numerics.roots import psd_root, triangular_root
from probjax._numerics.scan import scan, split_varying
from probjax.lds import _model
from probjax.lds._model import LDS, Belief, Filtered, over_steps
from probjax.lds._recursion import Series
from probjax.lds._step import Mean, propagate, propagate_mean
from probjax.lds._tangents import run_filter

_SERIES = {"model": _model.MODEL, "observations": _model.OBSERVATIONS, "controls": _model.CONTROLS}


@kernel(**_SERIES)
def filter(
    model: LDS, observations: Float[Array, "T m"], controls: Float[Array, "T k"] | None = None
) -> Filtered:
    """The Kalman filter: p(s[t] | y[0], ..., y[t]) for every t, and the log-likelihood.

    NaN marks a missing coordinate. Control t moves state t to t + 1.

    >>> track = filter(LDS(0, 1, 1, 0, 1, 1), [2, float("nan"), 4])
    >>> track.means[:, 0].round(3).tolist()
    [1.0, 1.0, 2.0]
    """
    return _filter(model, _prior(model), observations, controls)


@kernel(**_SERIES)
def log_likelihood(
    model: LDS, observations: Float[Array, "T m"], controls: Float[Array, "T k"] | None = None
) -> Float[Array, ""]:
    """log p(y[0], ..., y[T-1]), as in `filter`, without storing the beliefs.

    >>> round(log_likelihood(LDS(0, 0.5, 1, 0, 1, 0.5), [0]).item(), 4)
    -0.9189
    """
    return run_filter(_series(model, _prior(model), observations, controls), ()).log_likelihood


@kernel(model=_model.MODEL)
def initial_belief(model: LDS) -> Belief:
    """The belief before any observation. The first step is to `update` it.

    >>> initial_belief(LDS(3, 1, 1, 0, 1, 1)).mean.tolist()
    [3.0]
    """
    return _prior(model)


@kernel(model=_model.CONSTANT_MODEL, belief=_model.BELIEF, observation=_model.OBSERVATION)
def update(model: LDS, belief: Belief, observation: Float[Array, " m"]) -> Belief:
    """The belief in the same state once `observation` is known.

    `belief` may also be a pair (mean, cov), or the result of `filter`.

    >>> update(LDS(0, 1, 1, 0, 1, 1), (0, 1), 2).mean.tolist()
    [1.0]
    """
    return _filter(model, _refreshed(belief), observation[None], None).last


@kernel(model=_model.CONSTANT_MODEL, belief=_model.BELIEF, control=_model.CONTROL)
def predict(model: LDS, belief: Belief, control: Float[Array, " k"] | None = None) -> Belief:
    """The belief in the next state: N(F mean + B control + offset, F cov F' + Q).

    >>> predict(LDS(0, 1, 2, 5, 1, 1), (3, 1)).mean.tolist()
    [6.0]
    """
    belief, fixed = _refreshed(belief), lax.stop_gradient(model)
    mean = propagate_mean(
        Mean(belief.mean, belief.remainder), model.transition, _drifts(model, control)
    )
    root = propagate(belief.root, fixed.transition, psd_root(fixed.transition_cov))
    cov = known_value(_next_cov, gram(root), (model.transition, belief.cov, model.transition_cov))
    return Belief(mean.value, cov, root, lax.stop_gradient(mean.remainder))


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
    start_key, move_key, sensor_key = jax.random.split(key, 3)
    start = model.initial_mean + _noise(start_key, model.initial_cov, 1)[0]
    pushes, drifts = _noise(move_key, model.transition_cov, num_steps), _drifts(model, controls)
    varying, merge = split_varying(model.transition, 2)

    def step(state: Array, inputs: Any) -> tuple[Array, Array]:
        return matvec(merge(inputs[0]), state) + inputs[1], state

    states = scan(step, start, (varying, pushes if drifts is None else pushes + drifts))
    readings = matvec(model.emission, states) + _noise(sensor_key, model.emission_cov, num_steps)
    return states, readings if model.emission_offset is None else readings + model.emission_offset


def _filter(model: LDS, start: Belief, observations: Array, controls: Array | None) -> Filtered:
    steps, total, remainder, root = run_filter(
        _series(model, start, observations, controls), ("means", "covs")
    )
    last = Belief(
        steps.means[-1], steps.covs[-1], triangular_root(lax.stop_gradient(root)), remainder
    )
    return Filtered(steps.means, steps.covs, total, last)


def _series(model: LDS, start: Belief, observations: Array, controls: Array | None) -> Series:
    model = over_steps(model, len(observations))
    drifts = _drifts(model, controls)
    return Series(
        start.mean,
        start.remainder,
        start.cov,
        start.root,
        model.transition,
        model.transition_cov,
        model.emission,
        model.emission_cov,
        observations if model.emission_offset is None else observations - model.emission_offset,
        None if drifts is None else jnp.broadcast_to(drifts, (len(observations), len(start.mean))),
    )


def _drifts(model: LDS, controls: Array | None) -> Array | None:
    if controls is None or model.control is None:
        return model.transition_offset
    pushes = matvec(model.control, controls)
    return pushes if model.transition_offset is None else pushes + model.transition_offset


def _prior(model: LDS) -> Belief:
    root = psd_root(lax.stop_gradient(model.initial_cov))
    return Belief(model.initial_mean, model.initial_cov, root)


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


def _noise(key: PRNGKeyArray, cov: Array, num_steps: int) -> Array:
    return matvec(psd_root(cov).mT, jax.random.normal(key, (num_steps, cov.shape[-1]), cov.dtype))
