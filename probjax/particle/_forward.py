"""The bootstrap filter: resample if need be, move, and weigh."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core.arrays import default_float
from probjax._core.batching import update_if
from probjax._core.kernel import raise_unless
from probjax._numerics.scan import entry
from probjax.particle._estimates import Estimate, effective_size, estimate, warn_if_few
from probjax.particle._families import Families
from probjax.particle._resampling import offspring_ends, parents
from probjax.particle._scoring import filled, refuse_partial_gaps, score
from probjax.particle._world import (
    State,
    World,
    call,
    draw_first,
    draw_next,
    first_like,
    particle_keys,
    state_like,
)


class Problem(NamedTuple):
    """A world and its history. Action t moves state t, and any number of them may follow."""

    world: World
    observations: Array
    actions: Array | None
    resample_below: float

    def action(self, time: Array) -> Array | None:
        return None if self.actions is None else entry(self.actions, time)


class Cloud(NamedTuple):
    """Weighted particles. The largest log-weight is 0, and `total` is the sum of the weights."""

    particles: State
    log_weights: Float[Array, " N"]
    total: Float[Array, ""]
    families: Families

    @property
    def weights(self) -> Float[Array, " N"]:
        return lax.optimization_barrier(jnp.exp(self.log_weights) / self.total)


class Belief(NamedTuple):
    """The filter's last particles, and what it found at each step."""

    cloud: Cloud
    estimates: Estimate
    effective_sample_size: Float[Array, " T"]
    log_likelihood: Float[Array, ""]
    log_likelihood_error: Float[Array, ""]


def believe(key: PRNGKeyArray, problem: Problem, num_particles: int, statistic: Any) -> Belief:
    """Run the filter in a kernel's body, which then reports what went wrong."""

    def record(cloud: Cloud, _: Array, time: Array) -> tuple[Estimate, Array]:
        weights = cloud.weights
        values = measure(statistic, cloud.particles, time)
        return estimate(values, weights), effective_size(weights)

    cloud, terms, (estimates, sizes) = run_forward(key, problem, num_particles, record)
    refuse_partial_gaps(problem.world, problem.observations, entry(cloud.particles, 0))
    refuse_unless_finite(terms)
    warn_if_few(jnp.minimum(sizes, estimates.support), num_particles)
    _, variance = cloud.families.resampled(offspring_ends(cloud.weights, jnp.uint32(2**31)))
    return Belief(cloud, estimates, sizes, terms.sum(), jnp.sqrt(variance))


def run_forward(
    key: PRNGKeyArray,
    problem: Problem,
    num_particles: int,
    record: Callable[[Cloud, Int[Array, " N"], Array], Any],
) -> tuple[Cloud, Float[Array, " T"], Any]:
    """The last cloud, each log p(y[t] | earlier ones), and each `record(cloud, parents, t)`."""
    num_steps, unmoved = len(problem.observations), jnp.arange(num_particles, dtype=jnp.int32)
    start_key, offset_key, move_key = jax.random.split(key, 3)

    def advance(cloud: Cloud, time: Array, offset: Array, key: Array) -> tuple[Cloud, Array]:
        is_uneven = effective_size(cloud.weights) < problem.resample_below * num_particles
        cloud, chosen = update_if(is_uneven, lambda: _resample(cloud, offset), (cloud, unmoved))
        moved = move(key, problem.world, cloud.particles, problem.action(time), time)
        return cloud._replace(particles=moved), chosen

    def step(cloud: Cloud, inputs: Any) -> tuple[Cloud, Any]:
        time, observation, seen, *draws = inputs
        chosen = unmoved
        if num_steps > 1:
            cloud, chosen = lax.cond(
                time > 0, lambda: advance(cloud, time - 1, *draws), lambda: (cloud, unmoved)
            )
        scores = score(problem.world, cloud.particles, observation, seen, time)
        cloud, term = _weigh(cloud, scores.astype(cloud.total.dtype))
        return cloud, (term, record(cloud, chosen, time))

    inputs = (
        jnp.arange(num_steps, dtype=jnp.int32),
        *filled(problem.observations),
        jax.random.bits(offset_key, (num_steps,), jnp.uint32),
        jax.random.split(move_key, num_steps),
    )
    start = _first_cloud(start_key, problem, num_particles)
    cloud, (terms, records) = lax.scan(jax.checkpoint(step, prevent_cse=False), start, inputs)
    return cloud, terms, records


def move(
    key: PRNGKeyArray, world: World, particles: State, action: Array | None, time: Array
) -> State:
    keys = particle_keys(key, len(jax.tree.leaves(particles)[0]))
    return jax.vmap(lambda key, state: draw_next(world, key, state, action, time))(keys, particles)


def measure(statistic: Any, particles: State, time: Array) -> Any:
    if statistic is None:
        return particles
    return jax.vmap(lambda state: call("statistic", statistic, time, state))(particles)


def take(particles: State, indices: Int[Array, " N"]) -> State:
    return jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), particles)


def only_derivative(x: Array) -> Array:
    return x - lax.stop_gradient(x)


def refuse_unless_finite(terms: Float[Array, " T"]) -> None:
    step = jnp.isfinite(terms).argmin()
    raise_unless(
        terms[step] != -jnp.inf,
        "every particle rules out observations[{}]: the world does not allow it after the "
        "earlier ones, or it is too rare for this number of particles",
        step,
    )
    raise_unless(
        jnp.isfinite(terms[step]),
        "world.log_likelihood must be finite or -inf, but is NaN or inf at observations[{}]",
        step,
    )


def _first_cloud(key: PRNGKeyArray, problem: Problem, number: int) -> Cloud:
    world, dtype = problem.world, default_float()
    if problem.actions is not None and len(problem.actions) == 0:
        like = first_like(world, key)
    else:
        like = state_like(world, key, problem.action(jnp.int32(0)))
    particles = jax.vmap(lambda key: draw_first(world, key, like))(particle_keys(key, number))
    families = Families.even(number, dtype)
    return Cloud(particles, jnp.zeros(number, dtype), jnp.array(number, dtype), families)


def _resample(cloud: Cloud, offset: Array) -> tuple[Cloud, Int[Array, " N"]]:
    ends = offspring_ends(cloud.weights, offset)
    chosen = parents(ends)
    # Each offspring has weight 1, and the derivative of its parent's log-weight (Scibior and Wood
    # 2021). Without it, gradients would not converge as the particles grow in number.
    inherited = only_derivative(take(cloud.log_weights - jnp.log(cloud.total), chosen))
    total = jnp.full_like(cloud.total, len(chosen))
    families, _ = cloud.families.resampled(ends)
    return Cloud(take(cloud.particles, chosen), inherited, total, families), chosen


def _weigh(cloud: Cloud, scores: Float[Array, " N"]) -> tuple[Cloud, Float[Array, ""]]:
    """The cloud after an observation, and its log-likelihood. An impossible one is passed over."""
    # NaN goes on, to be reported. What a particle of no weight scores does not matter.
    is_alive = cloud.log_weights > -jnp.inf
    is_possible = (is_alive & (scores != -jnp.inf)).any()
    scores = jnp.where(is_possible, scores, 0)
    counts = is_alive & (scores != -jnp.inf)
    # An outlier's scores are huge, and would round the earlier weights away.
    best = lax.stop_gradient(jnp.where(counts, scores, -jnp.inf).max())
    log_weights = jnp.where(counts, cloud.log_weights + (scores - best), -jnp.inf)
    largest = lax.stop_gradient(log_weights.max())
    log_weights -= largest
    total = jnp.exp(log_weights).sum()
    term = jnp.where(is_possible, best + (largest + jnp.log(total / cloud.total)), -jnp.inf)
    return cloud._replace(log_weights=log_weights, total=total), term
