"""Whole paths through a chain: the most likely one, and random ones."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, PRNGKeyArray

from probjax._core.batching import all_in_batch
from probjax._numerics.chain.inference import run_filter
from probjax._numerics.chain.lanes import Lanes, Steps, block_evidence, lanes_for, sweep
from probjax._numerics.chain.problem import Chain

_AGREEMENT_ROUNDINGS = 16
_INLINE_STATES = 16


def best_path(chain: Chain) -> Int[Array, " T"]:
    """Viterbi's path, or -1 throughout if no path is possible."""
    chain = lax.stop_gradient(chain)
    log_initial, log_transition = jnp.log(chain.initial)[:, None], jnp.log(chain.transition)

    def step(predicted: Array, inputs: Any) -> tuple[Array, Array]:
        transition, logs = inputs
        scores = predicted + logs
        moves = log_transition if transition is None else jnp.log(transition)
        # Measured from the best, the scores stay small enough to tell apart.
        return _max_plus(moves, scores) - _max_states(scores), scores

    def block(predicted: Array, steps: Steps) -> tuple[Array, Array]:
        logs = block_evidence(chain, steps).as_logs()
        logs = jnp.swapaxes(logs - logs.max(0), 0, 1)
        return lax.scan(step, predicted, (steps.transition, logs))

    def run(lanes: Lanes) -> tuple[Array, Array]:
        inputs = lanes.inputs(chain)
        start = jnp.where(jnp.arange(lanes.lanes) == 0, log_initial, 0)
        scores, joined = sweep(block, start, inputs, _agree)
        path, traced = _trace_back(chain, lanes, inputs, scores)
        return path, joined & traced

    return _in_lanes_if_they_join(run, chain)


def random_path(key: PRNGKeyArray, chain: Chain) -> Int[Array, " T"]:
    """A draw from the posterior, or -1 throughout if no path is possible."""
    chain = lax.stop_gradient(chain)
    logs = run_filter(chain, frozenset({"log_probs"})).log_probs
    # With Gumbel noise, the best predecessor is a draw from the possible ones.
    scores = logs + jax.random.gumbel(key, logs.shape, logs.dtype)

    def run(lanes: Lanes) -> tuple[Array, Array]:
        return _trace_back(chain, lanes, lanes.inputs(chain), lanes.split(scores).swapaxes(2, 3))

    return _in_lanes_if_they_join(run, chain)


def _in_lanes_if_they_join(run: Callable[[Lanes], tuple[Array, Array]], chain: Chain) -> Array:
    lanes = lanes_for(chain)
    path, joined = run(lanes)
    if lanes.lanes == 1:
        return path
    return lax.cond(
        all_in_batch(joined), lambda: path, lambda: run(lanes_for(chain, single=True))[0]
    )


def _trace_back(chain: Chain, lanes: Lanes, inputs: Steps, scores: Array) -> tuple[Array, Array]:
    """From the end, choose each state by its score and the move to the state after it."""
    log_transition = jnp.log(chain.transition)

    def step(later: Array, inputs: Any) -> tuple[Array, Array]:
        transition, cut, scores = inputs
        moves = log_transition[:, later] if transition is None else jnp.log(transition[:, later])
        states = _first_best(scores + jnp.where(cut, 0, moves))
        return states, states

    def block(later: Array, inputs: Any) -> tuple[Array, Array]:
        return lax.scan(step, later, inputs, reverse=True)

    guess = jnp.zeros(lanes.lanes, jnp.int32)
    xs = inputs.transition, inputs.cuts, scores
    path, joined = sweep(block, guess, xs, jnp.equal, reverse=True)
    lane, place = divmod(lanes.length - 1, lanes.blocks * lanes.steps)
    is_possible = (scores[*divmod(place, lanes.steps), :, lane] > -jnp.inf).any()
    return jnp.where(is_possible, lanes.join(path), -1), joined


def _max_plus(moves: Array, scores: Array) -> Array:
    if len(moves) > _INLINE_STATES:
        return (moves[:, :, None] + scores[:, None]).max(0)
    return _max_states([move[:, None] + score for move, score in zip(moves, scores, strict=True)])


def _max_states(scores: Any) -> Array:
    if len(scores) > _INLINE_STATES:
        return scores.max(0)
    best = scores[0]
    for score in scores[1:]:
        best = jnp.maximum(best, score)
    return best


def _first_best(scores: Array) -> Array:
    return scores.argmax(0).astype(jnp.int32)


def _agree(a: Array, b: Array) -> Array:
    slack = (
        _AGREEMENT_ROUNDINGS * jnp.finfo(a.dtype).eps * (1 + jnp.minimum(jnp.abs(a), jnp.abs(b)))
    )
    return (a == b) | (jnp.abs(a - b) <= slack)
