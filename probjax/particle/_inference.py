"""Filtering, prediction and smoothing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray, Shaped

from probjax._core.kernel import kernel
from probjax.particle._arguments import ACTIONS_AFTER, HISTORY
from probjax.particle._backward import NUM_ISLANDS, draw_trajectories
from probjax.particle._closures import opening_closures
from probjax.particle._estimates import Estimate, estimate
from probjax.particle._forward import Problem, believe, measure, move
from probjax.particle._results import Filtered, Posterior, Smoothed
from probjax.particle._world import World


@opening_closures
@kernel(**HISTORY)
def filter(
    key: PRNGKeyArray,
    world: World,
    observations: Shaped[Array, "T ..."],
    actions: Shaped[Array, "T-1 ..."] | None = None,
    *,
    num_particles: int = 10_000,
    resample_below: float = 0.5,
    statistic: Callable[..., Any] | None = None,
) -> Filtered:
    """Estimate p(s[t] | y[0], ..., y[t]) at every t, and the log-likelihood.

    Args:
        observations: NaN marks a missing value, as does -1 if the world emits integers.
        actions: action t moves state t to t + 1. A last one, which moves nothing, may be given.
        resample_below: resample when the effective sample size falls below this share.
        statistic: a function of the state, whose means are then reported instead.

    >>> score = lambda y, state: jax.scipy.stats.norm.logpdf(y, state)
    >>> world = World(jax.random.normal, lambda key, state: state, score)
    >>> track = filter(jax.random.key(0), world, [2.0, 4.0])
    >>> [round(mean) for mean in track.means.tolist()]
    [1, 2]
    """
    problem = Problem(world, observations, actions, resample_below)
    cloud, estimates, sizes, *evidence = believe(
        jax.random.split(key)[0], problem, num_particles, statistic
    )
    return Filtered(*estimates[:3], sizes, cloud.particles, cloud.weights, *evidence)


@opening_closures
@kernel(**HISTORY)
def log_likelihood(
    key: PRNGKeyArray,
    world: World,
    observations: Shaped[Array, "T ..."],
    actions: Shaped[Array, "T-1 ..."] | None = None,
    *,
    num_particles: int = 10_000,
    resample_below: float = 0.5,
) -> Float[Array, ""]:
    """The estimate of log p(y[0], ..., y[T-1]) that `filter` makes. Its exponential is unbiased.

    >>> coin = lambda key, *state: jax.random.bernoulli(key)
    >>> world = World(coin, coin, lambda y, state: jnp.log(y == state))
    >>> round(jnp.exp(log_likelihood(jax.random.key(0), world, [1, 1, 0])).item() * 8)
    1
    """
    problem = Problem(world, observations, actions, resample_below)
    return believe(jax.random.split(key)[0], problem, num_particles, None).log_likelihood


@opening_closures
@kernel(**HISTORY | {"actions": ACTIONS_AFTER})
def next_state_posterior(
    key: PRNGKeyArray,
    world: World,
    observations: Shaped[Array, "T ..."],
    actions: Shaped[Array, "T ..."] | None = None,
    *,
    num_particles: int = 10_000,
    resample_below: float = 0.5,
    statistic: Callable[..., Any] | None = None,
) -> Posterior:
    """The state that follows T observations and T actions. The options are those of `filter`.

    >>> score = lambda y, state: jax.scipy.stats.norm.logpdf(y, state)
    >>> world = World(jax.random.normal, lambda key, state, push: state + push, score)
    >>> round(next_state_posterior(jax.random.key(0), world, [2.0], [10.0]).mean.item())
    11
    """
    problem = Problem(world, observations, actions, resample_below)
    (past_key, move_key), now = jax.random.split(key), jnp.int32(len(observations) - 1)
    cloud, _, sizes, *evidence = believe(past_key, problem, num_particles, None)
    particles, weights = (
        move(move_key, world, cloud.particles, problem.action(now), now),
        cloud.weights,
    )
    moments = estimate(measure(statistic, particles, now + 1), weights)[:3]
    return Posterior(*moments, sizes[-1], particles, weights, *evidence)


@opening_closures
@kernel(**HISTORY)
def smooth(
    key: PRNGKeyArray,
    world: World,
    observations: Shaped[Array, "T ..."],
    actions: Shaped[Array, "T-1 ..."] | None = None,
    *,
    num_particles: int = 10_000,
    resample_below: float = 0.5,
    statistic: Callable[..., Any] | None = None,
) -> Smoothed:
    """Weighted trajectories from p(s[0], ..., s[T-1] | all observations), and their means.

    The arguments are those of `filter`; `num_particles` is rounded up to a multiple of 10. On a
    long series the trajectories share a few ancestors, unless the world has a
    `transition_log_prob`: see `effective_sample_size`.

    >>> score = lambda y, state: jax.scipy.stats.norm.logpdf(y, state)
    >>> world = World(jax.random.normal, lambda key, state: state, score)
    >>> [round(mean) for mean in smooth(jax.random.key(0), world, [1.0, 2.0]).means.tolist()]
    [1, 1]
    """
    problem = Problem(world, observations, actions, resample_below)
    filter_key, island_key = jax.random.split(key)
    # One large population estimates the likelihood far better than the islands do.
    belief = believe(filter_key, problem, num_particles, None)
    states, weights, sizes = draw_trajectories(island_key, problem, num_particles)

    def estimate_at(inputs: Any) -> Estimate:
        return estimate(measure(statistic, *inputs), weights, NUM_ISLANDS)

    times = jnp.arange(len(sizes), dtype=jnp.int32)
    means, variances, errors, _ = lax.map(estimate_at, (states, times))
    paths = jax.tree.map(lambda x: x.swapaxes(0, 1), states)
    evidence = belief.log_likelihood, belief.log_likelihood_error
    return Smoothed(means, variances, errors, sizes, paths, weights, *evidence)
