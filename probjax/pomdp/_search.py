"""The rounds of the point-based solver, and when they stop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PRNGKeyArray

from probjax._core.batching import select
from probjax._core.progress import ProgressBar
from probjax._numerics.linalg import dot
from probjax.pomdp._blocks import whole_blocks
from probjax.pomdp._controller import ROUNDINGS, Controller
from probjax.pomdp._evaluation import evaluate, sum_from_below
from probjax.pomdp._exploring import MAX_DEPTH, NUM_PATHS, STRETCH, Explorer, explore
from probjax.pomdp._growing import Nodes, grow
from probjax.pomdp._informed import QValues, informed_values, upper_bound
from probjax.pomdp._merging import merge, merging_work
from probjax.pomdp._problem import Problem

# The precision of each evaluation, as a share of the gap between the bounds.
_PRECISION = 2e-5
# The search gives up after so many idle rounds or, if they are dear, so many multiplications.
_IDLE_ROUNDS = 30
_IDLE_WORK = 2e10
# Paths get longer while rounds are idle. What lies beyond them is discounted by at least the first
# of these before the search gives up, and by the second before they start again from the shortest.
_SLIGHT, _NEGLIGIBLE = 0.1, 1e-3


class Settings(NamedTuple):
    max_alphas: int
    max_iters: int
    looks_first: bool
    progress: bool


class Found(NamedTuple):
    nodes: Nodes
    informed: QValues
    num_iters: Array
    converged: Array


class _Descent(NamedTuple):
    """One set of paths. Each round backs up a stretch of them, from `depth` down to the start."""

    number: Array
    depth: Array
    stop: Array
    sightings: Array

    def next(self, seen: Array, deeper: Array) -> _Descent:
        depth = jnp.where(deeper & (self.depth < MAX_DEPTH), 2 * self.depth, STRETCH)
        anew = _Descent(self.number + 1, depth, depth, self.sightings + seen)
        return select(self.stop == STRETCH, anew, self._replace(stop=self.stop - STRETCH))


class _Idling(NamedTuple):
    """The rounds, the work and the longest paths since the lower bound rose clearly, to `value`."""

    value: Array
    rounds: Array
    work: Array
    depth: Array

    @classmethod
    def since(cls, value: Array) -> _Idling:
        return cls(value, jnp.int32(0), jnp.zeros_like(value), jnp.int32(0))

    def after(self, work: Array, descent: _Descent) -> _Idling:
        depth = jnp.maximum(self.depth, jnp.where(descent.stop == STRETCH, descent.depth, 0))
        return _Idling(self.value, self.rounds + 1, self.work + work, depth)

    def is_over(self, discount: Array) -> Array:
        is_deep = (discount**self.depth <= _SLIGHT) | (self.depth == MAX_DEPTH)
        return is_deep & ((self.work >= _IDLE_WORK) | (self.rounds >= _IDLE_ROUNDS))


class _State(NamedTuple):
    nodes: Nodes
    best: Nodes
    lower: Array
    descent: _Descent
    idling: _Idling
    num_iters: Array
    converged: Array


def search(key: PRNGKeyArray, problem: Problem, tol: Array | int, settings: Settings) -> Found:
    problem = problem.with_shortcut()
    informed = informed_values(problem)
    upper, explorer = upper_bound(problem, informed), Explorer.of(problem, informed)
    eps, discount = jnp.finfo(upper.dtype).eps, problem.discount
    size = whole_blocks(settings.max_alphas)
    bar = ProgressBar("solve", settings.max_iters) if settings.progress else None

    blind = _blind(problem, settings.max_alphas, eps * jnp.abs(upper))
    blind_value = blind.best_at(problem.initial)[0]

    def rounding(lower: Array) -> Array:
        return eps * jnp.maximum(jnp.abs(upper), jnp.abs(lower))

    def run_round(state: _State) -> _State:
        number, depth, stop, sightings = state.descent
        precision = _PRECISION * (upper - state.lower) + rounding(state.lower)
        trail, seen = explore(
            jax.random.fold_in(key, number),
            explorer,
            state.nodes,
            sightings,
            depth,
            stop,
            looks_first=settings.looks_first,
        )
        roomy = state.nodes.resized(size + NUM_PATHS * STRETCH)
        grown, work = grow(problem, roomy, trail, precision * (1 - discount))
        work += merging_work(problem, grown.controller.used)
        nodes, value = merge(problem, grown, settings.max_alphas, precision)
        best, lower = select(value > state.lower, (nodes, value), (state.best, state.lower))

        gap, noise = upper - lower, 4 * ROUNDINGS * rounding(lower) / (1 - discount)
        has_risen = lower - state.idling.value > tol * jnp.minimum(gap, lower - blind_value) + noise
        idling = select(has_risen, _Idling.since(lower), state.idling.after(work, state.descent))
        descent = state.descent.next(seen, ~has_risen & (discount**depth > _NEGLIGIBLE))
        converged = (idling.is_over(discount) | ~(gap > noise)) & (tol != 0)
        if bar:
            bar.tick()
        return _State(nodes, best, lower, descent, idling, state.num_iters + 1, converged)

    zero = jnp.int32(0)
    unseen = jnp.zeros(problem.emissions.shape[1], upper.dtype)
    descent = _Descent(zero, zero + STRETCH, zero + STRETCH, unseen)
    idling = _Idling.since(blind_value)
    end = lax.while_loop(
        lambda state: ~state.converged & (state.num_iters < settings.max_iters),
        run_round,
        _State(blind, blind, blind_value, descent, idling, zero, jnp.array(False)),
    )
    if bar:
        bar.close(end.num_iters)
    alphas = evaluate(problem, *end.best[:2], rounding(end.lower), safe=True)
    return Found(end.best._replace(alphas=alphas), informed, end.num_iters, end.converged)


def _blind(problem: Problem, max_nodes: int, precision: Array) -> Nodes:
    """A node for each action, which repeats it for ever. If there is no room, the best paid."""
    actions = jnp.argsort(-dot(problem.rewards, problem.initial))[:max_nodes].astype(jnp.int32)
    alphas = sum_from_below(
        lambda values: problem.discount * problem.own_action(problem.expect, values, actions),
        problem.rewards[actions],
        jnp.array(True),
        problem.discount,
        precision,
    )
    loops = jnp.arange(len(actions), dtype=jnp.int32)[:, None]
    edges = jnp.broadcast_to(loops, (len(actions), problem.emissions.shape[1]))
    witnesses = jnp.broadcast_to(problem.initial, alphas.shape)
    controller = Controller(actions, edges, jnp.int32(len(actions)))
    return Nodes(controller, alphas, witnesses).resized(whole_blocks(max_nodes))
