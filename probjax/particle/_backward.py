"""Whole trajectories, traced back through the particles of independent filters.

Trajectories that change their ancestors are no longer grouped by kinship. So the particles are
split into islands that never meet, and the spread among those gives the standard errors.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core.batching import select
from probjax._core.kernel import raise_unless
from probjax.particle._estimates import effective_size, warn_if_few
from probjax.particle._forward import (
    Cloud,
    Problem,
    only_derivative,
    refuse_unless_finite,
    run_forward,
    take,
)
from probjax.particle._scoring import refuse_partial_gaps
from probjax.particle._world import State, scalar

NUM_ISLANDS = 10
_PROPOSALS = 4


class Trajectories(NamedTuple):
    """`states` is [T, N, ...], with the islands end to end."""

    states: State
    weights: Float[Array, " N"]
    effective_sample_size: Float[Array, " T"]


class _Layer(NamedTuple):
    """One step of a filter."""

    particles: State
    log_weights: Float[Array, " N"]
    parents: Int[Array, " N"]


def draw_trajectories(key: PRNGKeyArray, problem: Problem, num_particles: int) -> Trajectories:
    """Run the smoother in a kernel's body, which then reports what went wrong."""
    size = -(-num_particles // NUM_ISLANDS)
    island = jax.vmap(lambda key: _island(key, problem, size))
    states, indices, weights, terms, defined = island(jax.random.split(key, NUM_ISLANDS))
    # An island whose particles were all ruled out is left out.
    is_lost = jnp.cumsum(terms == -jnp.inf, 1) > 0
    state = jax.tree.map(lambda x: x[0, 0, 0], states)
    refuse_partial_gaps(problem.world, problem.observations, state)
    refuse_unless_finite(jnp.where(is_lost, -jnp.inf, terms).max(0))
    raise_unless(defined.all(), "world.transition_log_prob must be finite or -inf, but is not")
    weights = jnp.where(is_lost[:, -1:], 0, weights) / (~is_lost[:, -1]).sum()
    weights = weights.reshape(-1)

    def joined(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])

    def distinct(places: Array) -> Array:
        return effective_size(jnp.zeros_like(weights).at[places].add(lax.stop_gradient(weights)))

    firsts = size * jnp.arange(NUM_ISLANDS, dtype=jnp.int32)
    sizes = lax.map(distinct, joined(indices + firsts[:, None, None]))
    advice = "Use more particles"
    if problem.world.transition_log_prob is None:
        advice += ", or give the world a transition_log_prob"
    warn_if_few(sizes, num_particles, advice)
    return Trajectories(jax.tree.map(joined, states), weights, sizes)


def _island(key: PRNGKeyArray, problem: Problem, size: int) -> tuple[Any, ...]:
    def record(cloud: Cloud, parents: Array, _: Array) -> _Layer:
        return _Layer(cloud.particles, cloud.log_weights, parents)

    forward_key, backward_key = jax.random.split(key)
    cloud, terms, layers = run_forward(forward_key, problem, size, record)
    last = len(terms) - 1

    def step(carry: Any, inputs: Any) -> tuple[Any, Any]:
        (later, indices, log_chance), (layer, time, key) = carry, inputs
        if problem.world.transition_log_prob is not None and last > 0:
            indices, log_chance = lax.cond(
                time < last,
                lambda: _redraw(key, problem, layer, time, later, indices, log_chance),
                lambda: (indices, log_chance),
            )
        states = take(layer.particles, indices)
        return (states, take(layer.parents, indices), log_chance), (states, indices)

    start = cloud.particles, jnp.arange(size, dtype=jnp.int32), jnp.zeros_like(cloud.log_weights)
    inputs = layers, jnp.arange(last + 1, dtype=jnp.int32), jax.random.split(backward_key, last + 1)
    (*_, log_chance), (states, indices) = lax.scan(step, start, inputs, reverse=True)
    counts = cloud.log_weights > -jnp.inf
    weights = jnp.exp(cloud.log_weights + jnp.where(counts, log_chance, 0))
    return states, indices, weights / weights.sum(), terms, ~(counts & jnp.isnan(log_chance)).any()


def _redraw(
    key: PRNGKeyArray,
    problem: Problem,
    layer: _Layer,
    time: Array,
    later: State,
    indices: Int[Array, " N"],
    log_chance: Float[Array, " N"],
) -> tuple[Int[Array, " N"], Float[Array, " N"]]:
    """Move each trajectory's particle at `time` by Markov steps, which start from its ancestor
    and keep the law of backward sampling at a cost linear in N (Bunch and Godsill 2013).

    `log_chance` stays 0, and gathers the derivative of the log-probability of each choice. Barker's
    acceptance rule keeps that smooth.
    """
    size, action, density = len(indices), problem.action(time), problem.world.transition_log_prob

    def link(later: State, state: State) -> Array:
        return scalar("world.transition_log_prob", density, time, later, state, action)

    def fitness(indices: Array) -> Array:
        log_weights = take(layer.log_weights, indices)
        links = jax.vmap(link)(later, take(layer.particles, indices)).astype(log_weights.dtype)
        return jnp.where(log_weights > -jnp.inf, log_weights + links, -jnp.inf)

    def propose(carry: Any, draws: Any) -> tuple[Any, None]:
        (indices, held, log_chance), (shift, uniforms) = carry, draws
        others = jnp.roll(jnp.arange(size, dtype=jnp.int32), shift)
        offered = fitness(others)
        is_open = (offered != -jnp.inf) & (held != -jnp.inf)
        log_odds = jnp.where(is_open, offered - held, 0)
        accept = is_open & (uniforms < jax.nn.sigmoid(log_odds))
        log_chance += only_derivative(jax.nn.log_sigmoid(jnp.where(accept, log_odds, -log_odds)))
        return (*select(accept, (others, offered), (indices, held)), log_chance), None

    shift_key, accept_key = jax.random.split(key)
    shifts = jax.random.randint(shift_key, (_PROPOSALS,), 0, size, jnp.int32)
    uniforms = jax.random.uniform(accept_key, (_PROPOSALS, size), log_chance.dtype)
    start = indices, fitness(indices), log_chance
    (indices, _, log_chance), _ = lax.scan(propose, start, (shifts, uniforms))
    return indices, log_chance
