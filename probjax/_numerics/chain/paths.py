"""Whole paths through a chain: the most likely one, and random ones.

Only `random_paths` takes a chain with `choices`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core.batching import all_in_batch, select
from probjax._numerics.chain.batching import run_batchable
from probjax._numerics.chain.inference import run_filter
from probjax._numerics.chain.lanes import (
    AGREEMENT_ROUNDINGS,
    Lanes,
    Steps,
    flat_rows,
    lanes_for,
    sweep,
    walk,
)
from probjax._numerics.chain.parallel_paths import trace_back_in_parallel, viterbi_in_parallel
from probjax._numerics.chain.problem import Chain, Evidence
from probjax._numerics.drawing import pick, thresholds
from probjax._numerics.linalg import fold, larger
from probjax._numerics.methods import run_by_method
from probjax._numerics.scan import scan

_FEW_STATES = 16


def best_path(chain: Chain) -> Int[Array, " T"]:
    """Viterbi's path, or -1 throughout if no path is possible."""

    def alone(chain: Chain) -> Array:
        return _in_lanes_if_they_join(functools.partial(_viterbi, chain), chain)

    def joined(chain: Chain, number: int) -> tuple[Array, Array]:
        path, is_sound = _viterbi(chain, _lanes(chain))
        return path.reshape(number, -1), is_sound & (path[0] >= 0)

    in_order = functools.partial(run_batchable, alone, joined)
    return run_by_method(chain.job, viterbi_in_parallel, in_order, lax.stop_gradient(chain))


def random_path(key: PRNGKeyArray, chain: Chain) -> Int[Array, " T"]:
    """A draw from the posterior, or -1 throughout if no path is possible."""
    chain = lax.stop_gradient(chain)
    logs = run_filter(chain, frozenset({"log_probs"})).log_probs
    # With Gumbel noise, the best predecessor is a draw from the possible ones.
    scores = logs + jax.random.gumbel(key, logs.shape, logs.dtype)

    def in_order(chain: Chain, scores: Array) -> Array:
        def run(lanes: Lanes) -> tuple[Array, Array]:
            return _trace_back(chain, lanes, lanes.inputs(chain), lanes.spread(scores))

        return _in_lanes_if_they_join(run, chain)

    def in_parallel(chain: Chain, scores: Array, lanes: int) -> tuple[Array, Array]:
        return trace_back_in_parallel(chain, scores, lanes), jnp.array(True)

    return run_by_method(chain.job, in_parallel, in_order, chain, scores)


def random_paths(
    chain: Chain, filtered_logs: Float[Array, "T K"], uniforms: Float[Array, "T N"]
) -> Int[Array, "T N"]:
    """N draws from the posterior of one possible sequence, given its filter's `log_probs`.

    With the draws side by side, each needs one random number a step rather than K.
    """
    varying, merge = lax.stop_gradient(chain).matrices()
    size, number = len(chain.initial), uniforms.shape[1]

    def step(later: Array, inputs: Any) -> tuple[Array, Array]:
        transition, cut, logs, uniforms = inputs
        arrivals = merge(transition).T
        # The work is done for each draw or for each later state, whichever are fewer.
        logs = logs + jnp.where(cut, 0, jnp.log(arrivals[later] if number < size else arrivals))
        bounds = thresholds(jax.nn.softmax(logs))
        states = pick(bounds if number < size else bounds[later], uniforms[:, None])
        return states, states

    xs = varying, chain.timeline()[1], lax.stop_gradient(filtered_logs), uniforms
    return scan(step, jnp.zeros(number, jnp.int32), xs, reverse=True)


def _lanes(chain: Chain) -> Lanes:
    """Enough states fill a vector by themselves."""
    return lanes_for(chain, single=len(chain.initial) > 2 * _FEW_STATES)


def _in_lanes_if_they_join(run: Callable[[Lanes], tuple[Array, Array]], chain: Chain) -> Array:
    path, joined = run(_lanes(chain))
    if _lanes(chain).lanes == 1:
        return path
    return lax.cond(
        all_in_batch(joined), lambda: path, lambda: run(lanes_for(chain, single=True))[0]
    )


def _viterbi(chain: Chain, lanes: Lanes) -> tuple[Array, Array]:
    log_initial, log_transition = jnp.log(chain.initial)[:, None], jnp.log(chain.transition)

    def step(predicted: Array, inputs: Any) -> tuple[Array, Array]:
        transition, logs, cut = inputs
        scores = lax.optimization_barrier(predicted + logs)
        moves = log_transition if transition is None else jnp.log(transition[..., 0])
        # Measured from the best, the scores stay small enough to tell apart. Once none is
        # possible they turn NaN, and stay so across cuts.
        best = lax.optimization_barrier(fold(larger, scores))
        return jnp.where(cut, log_initial + 0 * best, _max_plus(moves, scores) - best), scores

    def block(predicted: Array, steps: Steps) -> tuple[Array, Array]:
        evidence = Evidence(chain.source.relative_logs(flat_rows(steps)))
        logs = evidence.only_where(steps.weights > 0).logs
        return walk(step, predicted, (steps.transition, logs, steps.cuts))

    inputs = lanes.inputs(chain)
    start = jnp.where(jnp.arange(lanes.lanes) == 0, log_initial, 0)
    scores, joined = sweep(block, start, inputs, _agree)
    path, traced = _trace_back(chain, lanes, inputs, scores)
    return path, joined & traced


def _trace_back(chain: Chain, lanes: Lanes, inputs: Steps, scores: Array) -> tuple[Array, Array]:
    """From the end, choose each state by its score and the move to the state after it."""
    log_transition = jnp.log(chain.transition)

    def step(later: Array, inputs: Any) -> tuple[Array, Array]:
        transition, cut, scores = inputs
        moves = _column(log_transition if transition is None else transition[..., 0], later)
        moves = moves if transition is None else jnp.log(moves)
        states = _first_best(scores + jnp.where(cut, 0, moves))
        return states, states

    def block(later: Array, inputs: Any) -> tuple[Array, Array]:
        return walk(step, later, inputs, reverse=True)

    guess = jnp.zeros(lanes.lanes, jnp.int32)
    xs = inputs.transition, inputs.cuts, scores
    path, joined = sweep(block, guess, xs, jnp.equal, reverse=True)
    lane, place = divmod(lanes.length - 1, lanes.blocks * lanes.steps)
    is_possible = (scores[place // lanes.steps, :, place % lanes.steps, lane] > -jnp.inf).any()
    return jnp.where(is_possible, lanes.join(path), -1), joined


def _max_plus(moves: Array, scores: Array) -> Array:
    """The best score with which each state is reached."""
    return fold(larger, moves[:, :, None] + scores[:, None])


def _column(matrix: Array, indices: Array) -> Array:
    """matrix[:, indices]. Among a few columns, selecting bit by bit beats a gather."""
    if len(matrix) > _FEW_STATES or len(indices) == 1:
        return matrix.at[:, indices].get(mode="promise_in_bounds")
    columns, bit = [matrix[:, k, None] for k in range(len(matrix))], 1
    while len(columns) > 1:
        pairs = [columns[i : i + 2] for i in range(0, len(columns), 2)]
        columns, bit = [jnp.where(indices & bit, pair[-1], pair[0]) for pair in pairs], 2 * bit
    return columns[0]


def _first_best(scores: Array) -> Array:
    if len(scores) > 2 * _FEW_STATES:
        return scores.argmax(0).astype(jnp.int32)
    scores = lax.optimization_barrier(scores)
    pairs = [(score, jnp.full(score.shape, k, jnp.int32)) for k, score in enumerate(scores)]
    return fold(lambda a, b: select(b[0] > a[0], b, a), pairs)[1]


def _agree(a: Array, b: Array) -> Array:
    slack = AGREEMENT_ROUNDINGS * jnp.finfo(a.dtype).eps * (1 + jnp.minimum(jnp.abs(a), jnp.abs(b)))
    return (a == b) | (jnp.abs(a - b) <= slack)
