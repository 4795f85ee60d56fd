"""The quick forward-backward pass, in probabilities that are rescaled at each step.

A state that falls far behind underflows here. Each pass therefore also says whether it is sound:
whether nothing that was lost could have come to matter. For forward use only.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import update_if
from probjax._numerics.chain.lanes import Lanes, Steps, block_evidence, flat_rows, lanes_for, sweep
from probjax._numerics.chain.problem import Chain, Posterior
from probjax._numerics.linalg import dot, inner
from probjax._numerics.mixing import exp_of_non_positive

_AGREEMENT_ROUNDINGS = 16
_INLINE_STATES = 8


class _Forward(NamedTuple):
    """Per step: the prediction and the likelihoods, [steps, K, lanes], and their inner product.
    Per block: the log-likelihood, and the least mass that any state was passed."""

    predicted: Any
    likelihoods: Any
    normalizers: Any
    log_likelihood: Any
    least: Any


def filter_scaled(chain: Chain, wanted: frozenset[str]) -> tuple[Posterior, Array]:
    lanes = lanes_for(chain)
    forward, is_sound = _checked_forward(chain, lanes, lanes.inputs(chain), keep=bool(wanted))
    total = forward.log_likelihood.sum()
    if not wanted:
        return Posterior(total), is_sound
    probs = lanes.join(forward.predicted * forward.likelihoods / forward.normalizers[:, :, None])
    return Posterior(total, probs, jnp.log(probs)), is_sound


def smooth_scaled(chain: Chain, wanted: frozenset[str]) -> tuple[Posterior, Array]:
    lanes = lanes_for(chain)
    inputs = lanes.inputs(chain)
    forward, is_sound = _checked_forward(chain, lanes, inputs, keep=True)

    def step(later: Array, inputs: Any) -> tuple[Array, Any]:
        """The message is the likelihood's slope in a step's prediction."""
        transition, ratios, cut = inputs
        future = jnp.where(cut, 1, _apply(_or(transition, chain), later))
        return ratios * future, (future, later)

    def block(later: Array, inputs: tuple[Steps, _Forward, Array]) -> tuple[Array, Any]:
        steps, (predicted, likelihoods, normalizers, *_), starts = inputs
        ratios = likelihoods * (1 / normalizers)[:, None]
        xs = steps.transition, ratios, steps.cuts
        later, (futures, slopes) = lax.scan(step, later, xs, reverse=True)
        filtered = predicted * ratios
        # Dividing by the total, which would be 1, removes the drift of rounding.
        shares = (steps.weights / _sum_states(filtered * futures))[:, None]
        probs, leaving = filtered * futures * shares, filtered * shares * ~steps.cuts[:, None]
        fields = {
            "probs": lambda: probs,
            "tally": lambda: chain.source.tally(flat_rows(steps), _by_state(probs)),
            "initial_slope": lambda: (ratios * futures * shares * starts[:, None]).sum((0, 2)),
            "transition_slope": lambda: (
                inner(_by_state(leaving), _by_state(slopes))
                if steps.transition is None
                else leaving[:, :, None] * slopes[:, None]
            ),
            "factor_slopes": lambda: predicted * futures * shares / normalizers[:, None],
        }
        return later, {name: fields[name]() for name in wanted}

    starts = lanes.split(jnp.roll(chain.timeline()[1], 1), False)
    # Any guess will do, at the scale that makes its inner product with the prediction 1.
    guess = jnp.ones_like(forward.predicted[0, 0])
    parts, joined = sweep(block, guess, (inputs, forward, starts), _agree, reverse=True)
    per_step = {"probs", "factor_slopes"} | (
        {"transition_slope"} if chain.transition.ndim == 3 else set()
    )
    fields = {
        name: lanes.join(part) if name in per_step else jax.tree.map(lambda x: x.sum(0), part)
        for name, part in parts.items()
    }
    return Posterior(forward.log_likelihood.sum(), **fields), is_sound & joined


def _checked_forward(
    chain: Chain, lanes: Lanes, inputs: Steps, *, keep: bool
) -> tuple[_Forward, Array]:
    info = jnp.finfo(chain.initial.dtype)
    forward, joined = _forward(chain, lanes, inputs, 0.0, keep)
    is_finite = jnp.isfinite(forward.log_likelihood.sum())

    def survives_a_push() -> Array:
        """Give every state, at every step, far more than underflow can have taken from it."""
        pushed, joined = _forward(chain, lanes, inputs, float(info.tiny / info.eps), False)
        change = jnp.abs(pushed.log_likelihood - forward.log_likelihood)
        return joined & (change <= info.eps**0.5 * inputs.weights.mean(1)).all()

    has_underflow = forward.least.min() < float(info.tiny) ** 0.5
    is_sound = joined & is_finite
    return forward, update_if(is_sound & has_underflow, survives_a_push, is_sound)


def _forward(
    chain: Chain, lanes: Lanes, inputs: Steps, push: float, keep: bool
) -> tuple[_Forward, Array]:
    initial = chain.initial[:, None]

    def step(predicted: Array, inputs: Any) -> tuple[Array, Any]:
        transition, likelihoods, cut = inputs
        joint = predicted * likelihoods + push if push else predicted * likelihoods
        normalizer = _sum_states(joint)
        moved = _apply(_or(transition, chain).T, joint)
        moved = (moved + push if push else moved) * (1 / normalizer)
        return jnp.where(cut, initial, moved), (predicted, normalizer)

    def block(predicted: Array, steps: Steps) -> tuple[Array, _Forward]:
        logs, factors = block_evidence(chain, steps)
        shifts, likelihoods = 0, factors
        if logs is not None:
            shifts = logs.max(0)
            likelihoods = exp_of_non_positive(logs - shifts) * (1 if factors is None else factors)
        likelihoods = jnp.swapaxes(likelihoods, 0, 1)  # pyright: ignore
        last, (predicted, normalizers) = lax.scan(
            step, predicted, (steps.transition, likelihoods, steps.cuts)
        )
        terms = jnp.log(normalizers) + (shifts if chain.level is None else shifts - chain.level)
        passed = jnp.concatenate([predicted[1:], last[None]])
        least = (jnp.where(steps.cuts[:, None], 1, passed) * normalizers[:, None]).min()
        kept = (predicted, likelihoods, normalizers) if keep else (None, None, None)
        return last, _Forward(*kept, (steps.weights * terms).sum(0), least)

    start = jnp.where(jnp.arange(lanes.lanes) == 0, initial, 1 / len(initial))
    return sweep(block, start, inputs, _agree)


def _or(transition: Array | None, chain: Chain) -> Array:
    return chain.transition if transition is None else transition


def _apply(matrix: Array, messages: Array) -> Array:
    if len(matrix) > _INLINE_STATES:
        return dot(matrix, messages)
    return sum(matrix[:, k, None] * messages[k] for k in range(len(matrix)))  # pyright: ignore


def _sum_states(x: Array) -> Array:
    if x.shape[-2] > 2 * _INLINE_STATES:
        return x.sum(-2)
    return sum(x[..., k, :] for k in range(x.shape[-2]))  # pyright: ignore


def _by_state(x: Array) -> Array:
    """[steps, K, lanes] -> [K, N], in the order of `flat_rows`."""
    return jnp.swapaxes(x, 0, 1).reshape(x.shape[1], -1)


def _agree(a: Array, b: Array) -> Array:
    """Entry by entry, up to scale. Such a difference never grows along a chain."""
    a, b = a / a.sum(0), b / b.sum(0)
    return ~(jnp.abs(a - b) > _AGREEMENT_ROUNDINGS * jnp.finfo(a.dtype).eps * a) & (
        jnp.isnan(a) == jnp.isnan(b)
    )
