"""Whole paths through one sequence, parallel in time."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from probjax._numerics.chain.problem import Chain
from probjax._numerics.chain.wide import logs_agree
from probjax._numerics.parallel import Operators, parallel_scan


class _Scores(NamedTuple):
    """The best log probability from each state to each. Whole parts add exactly, so a state that
    has fallen far behind still tells its own paths apart."""

    whole: Float[Array, "I K"]
    rest: Float[Array, "I K"]


def viterbi_in_parallel(chain: Chain, lanes: int) -> tuple[Int[Array, " T"], Array]:
    """The best path, and whether the lanes joined up."""
    varying, merge = chain.matrices()

    def step(predicted: Array, inputs: Any) -> tuple[Array, Array]:
        scores = predicted + inputs[1]
        scores -= scores.max()
        return (scores[:, None] + jnp.log(merge(inputs[0]))).max(0), scores

    def apply(start: Array, stretch: _Scores) -> Array:
        return jnp.add(*_then(_split(start[None]), stretch))[0]

    def of(inputs: Any) -> _Scores:
        moves, own = _split(jnp.log(merge(inputs[0]))), _split(inputs[1][:, None])
        return _Scores(moves.whole + own.whole, moves.rest + own.rest)

    xs = varying, chain.source.relative_logs(chain.rows).T
    operators = Operators(of, _then, apply, logs_agree)
    scores, joined = parallel_scan(step, jnp.log(chain.initial), xs, operators, lanes)
    return trace_back_in_parallel(chain, scores, lanes), joined


def trace_back_in_parallel(
    chain: Chain, scores: Float[Array, "T K"], lanes: int
) -> Int[Array, " T"]:
    """Choose each state by its score and the move to the state after it; -1 if none is possible."""
    moves = jnp.where(chain.timeline()[1][:, None, None], 0, jnp.log(chain.transition))
    choices = (scores[:, :, None] + moves).argmax(1).astype(jnp.int32)

    def follow(later: Array, choices: Array) -> Array:
        return choices.at[later].get(mode="clip")

    def step(later: Array, choices: Array) -> tuple[Array, Array]:
        state = follow(later, choices)
        return state, state

    operators = Operators(lambda choices: choices, follow, follow)
    path, _ = parallel_scan(step, jnp.int32(0), choices, operators, lanes, reverse=True)
    return jnp.where((scores[-1] > -jnp.inf).any(), path, -1)


def _split(logs: Array) -> _Scores:
    whole = jnp.round(logs)
    return _Scores(whole, jnp.where(logs == -jnp.inf, 0, logs - whole))


def _then(first: _Scores, second: _Scores) -> _Scores:
    """The max-plus product, measured from its best entry."""
    lowest = jnp.finfo(first.whole.dtype).min
    wholes = first.whole[:, :, None] + second.whole
    top = jnp.maximum(wholes.max(1), lowest)
    best = _split((wholes - top[:, None] + (first.rest[:, :, None] + second.rest)).max(1))
    return best._replace(whole=best.whole + (top - top.max()))
