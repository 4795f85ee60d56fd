"""The quick forward-backward pass, in probabilities that are rescaled at each step.

A state that falls far behind underflows here. Each pass therefore also says whether it is sound:
whether nothing that was lost could have come to matter. For forward use only.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import update_if
from probjax._numerics.chain.lanes import (
    AGREEMENT_ROUNDINGS,
    Lanes,
    Steps,
    flat_rows,
    lanes_for,
    sweep,
    walk,
)
from probjax._numerics.chain.problem import Chain, Posterior
from probjax._numerics.linalg import dot, fold, inner, larger, transposed
from probjax._numerics.mixing import exp_of_non_positive
from probjax._numerics.scan import entry

_INLINE_STATES = 8
# So few matrices are quicker to apply to every lane than to gather for each.
_FEW_INLINE_CHOICES, _FEW_CHOICES = 8, 16


class _Forward(NamedTuple):
    """Per step: the prediction and the likelihoods, [K, steps, lanes], their inner product, and the
    weighted log density. Per block: the least mass that each state was passed."""

    predicted: Any
    likelihoods: Any
    normalizers: Any
    terms: Any
    least: Any


def filter_scaled(chain: Chain, wanted: frozenset[str]) -> tuple[Posterior, Array]:
    lanes = lanes_for(chain)
    keep = bool(wanted - {"terms"})
    forward, is_sound = _checked_forward(chain, lanes, lanes.inputs(chain), keep=keep)
    result = Posterior(forward.terms.sum(), terms=lanes.join(forward.terms))
    if keep:
        probs = lanes.join(forward.predicted * forward.likelihoods / forward.normalizers[:, None])
        result = result._replace(probs=probs, log_probs=jnp.log(probs))
    return result, is_sound


def smooth_scaled(chain: Chain, wanted: frozenset[str]) -> tuple[Posterior, Array]:
    lanes = lanes_for(chain)
    inputs = lanes.inputs(chain)
    forward, is_sound = _checked_forward(chain, lanes, inputs, keep=True)
    if jax.eval_shape(lambda source: source.evidence(chain.rows[:1]), chain.source).logs is None:
        # Factors are looked up, and doing that again is quicker than storing them.
        forward = forward._replace(likelihoods=None)

    def step(later: Array, inputs: Any) -> tuple[Array, Any]:
        """The message is the likelihood's slope in a step's prediction."""
        transition, likelihoods, inverse, cut = inputs
        future = jnp.where(cut, 1, _move(chain, transition, later, back=True))
        return likelihoods * inverse * future, (future, later)

    def block(later: Array, inputs: tuple[Steps, _Forward, Array]) -> tuple[Array, Any]:
        steps, (predicted, likelihoods, normalizers, *_), starts = inputs
        if likelihoods is None:
            likelihoods, _ = _likelihoods(chain, steps)
        inverses = lax.optimization_barrier(1 / normalizers)
        xs = steps.transition, likelihoods, inverses, steps.cuts
        later, (futures, slopes) = walk(step, later, xs, reverse=True)
        # Dividing by the total, which would be 1, removes the drift of rounding.
        shares = steps.weights / fold(jnp.add, predicted * likelihoods * futures)
        filtered = predicted * likelihoods * lax.optimization_barrier(shares)
        leaving = filtered * ~steps.cuts
        fields = {
            "probs": lambda: filtered * futures,
            "tally": lambda: chain.source.tally(flat_rows(steps), _flat(filtered * futures)),
            "initial_slope": lambda: _flat(likelihoods * futures * shares * starts).sum(1),
            "transition_slope": lambda: _pair_up(chain, steps, leaving, slopes),
            "factor_slopes": lambda: predicted * futures * shares,
        }
        return later, {name: fields[name]() for name in fields if name in wanted}

    starts = lanes.split(jnp.roll(chain.timeline()[1], 1), False)
    # Any guess will do, at the scale that makes its inner product with the prediction 1.
    guess = jnp.ones_like(forward.least[0])
    parts, joined = sweep(block, guess, (inputs, forward, starts), _agree, reverse=True)
    per_step = {"probs", "factor_slopes"}
    if chain.has_matrix_per_step or _has_many_choices(chain):
        per_step.add("transition_slope")
    fields = {
        name: jax.tree.map(lanes.join if name in per_step else lambda x: x.sum(0), part)
        for name, part in parts.items()
    }
    if _has_many_choices(chain) and "transition_slope" in fields:
        fields["transition_slope"] = chain.sum_by_choice(jnp.outer, fields["transition_slope"])
    terms = lanes.join(forward.terms)
    return Posterior(forward.terms.sum(), terms=terms, **fields), is_sound & joined


def _checked_forward(
    chain: Chain, lanes: Lanes, inputs: Steps, *, keep: bool
) -> tuple[_Forward, Array]:
    info = jnp.finfo(chain.initial.dtype)
    forward, joined = _forward(chain, lanes, inputs, 0.0, keep)
    is_finite = jnp.isfinite(forward.terms.sum())

    def survives_a_push() -> Array:
        """Give every state, at every step, far more than underflow can have taken from it."""
        pushed, joined = _forward(chain, lanes, inputs, float(info.tiny / info.eps), False)
        change = jnp.abs(pushed.terms - forward.terms)
        return joined & (change <= 8 * AGREEMENT_ROUNDINGS * info.eps * inputs.weights).all()

    has_underflow = forward.least.min() < float(info.tiny) ** 0.5
    is_sound = joined & is_finite
    return forward, update_if(is_sound & has_underflow, survives_a_push, is_sound)


def _forward(
    chain: Chain, lanes: Lanes, inputs: Steps, push: float, keep: bool
) -> tuple[_Forward, Array]:
    initial = chain.initial[:, None]

    def step(state: tuple[Array, Array], inputs: Any) -> tuple[tuple[Array, Array], Any]:
        (predicted, least), (transition, likelihoods, cut) = state, inputs
        joint = predicted * likelihoods + push if push else predicted * likelihoods
        normalizer = fold(jnp.add, joint)
        moved = _move(chain, transition, joint, back=False)
        moved = moved + push if push else moved
        following = jnp.where(cut, initial, moved * lax.optimization_barrier(1 / normalizer))
        return (following, -larger(-least, -jnp.where(cut, 1, moved))), (predicted, normalizer)

    def block(predicted: Array, steps: Steps) -> tuple[Array, _Forward]:
        likelihoods, shifts = _likelihoods(chain, steps)
        xs = steps.transition, likelihoods, steps.cuts
        (last, least), (predicted, normalizers) = walk(
            step, (predicted, jnp.ones_like(predicted)), xs
        )
        terms = jnp.log(normalizers) + (shifts if chain.level is None else shifts - chain.level)
        kept = (predicted, likelihoods, normalizers) if keep else (None, None, None)
        return last, _Forward(*kept, steps.weights * terms, least)

    start = jnp.where(jnp.arange(lanes.lanes) == 0, initial, 1 / len(initial))
    return sweep(block, start, inputs, _agree)


def _likelihoods(chain: Chain, steps: Steps) -> tuple[Array, Array | int]:
    """A block's likelihoods, each step's at most 1, and the logarithm of what was divided out."""
    logs, factors = chain.source.evidence(flat_rows(steps)).only_where(steps.weights > 0)
    if logs is None:
        return lax.optimization_barrier(jnp.asarray(factors)), 0
    shifts = lax.optimization_barrier(fold(larger, logs))
    return exp_of_non_positive(logs - shifts), shifts


def _has_many_choices(chain: Chain) -> bool:
    few = _FEW_CHOICES if len(chain.initial) > _INLINE_STATES else _FEW_INLINE_CHOICES
    return chain.choices is not None and len(chain.transition) > few


def _move(chain: Chain, own: Array | None, messages: Array, *, back: bool) -> Array:
    """Messages [K, lanes] one step on or back, given that step's `own` matrix or choices."""

    def facing(matrices: Array) -> Array:
        return matrices if back else matrices.mT

    if own is None:
        return _apply(facing(chain.transition), messages)
    if chain.choices is None:
        return _apply(facing(own[..., 0]), messages)
    if len(own) == 1:
        return _apply(facing(entry(chain.transition, own[0])), messages)
    if _has_many_choices(chain):
        matrices = chain.transition.at[own].get(mode="promise_in_bounds")
        if len(messages) <= _INLINE_STATES:
            return (facing(matrices) * messages.T[:, None]).sum(2).T
        rows = transposed(messages)
        moved = dot(matrices, rows[..., None]) if back else dot(rows[:, None], matrices)
        return lax.optimization_barrier(moved.reshape(rows.shape)).T
    if len(messages) > _INLINE_STATES:
        stacked = facing(chain.transition).reshape(-1, len(messages))
        options = list(dot(stacked, messages).reshape(-1, *messages.shape))
    else:
        options = [_apply(facing(matrix), messages) for matrix in chain.transition]
    return lax.select_n(jnp.broadcast_to(own, messages.shape), *options)


def _pair_up(chain: Chain, steps: Steps, leaving: Array, slopes: Array) -> Any:
    """A block's part of the slope in the transition. A large table's is left as two factors."""
    if steps.transition is None:
        return inner(_flat(leaving), _flat(slopes))
    if chain.choices is None:
        return leaving[:, None] * slopes
    if _has_many_choices(chain):
        return leaving, slopes
    chosen = [jnp.where(steps.transition == i, leaving, 0) for i in range(len(chain.transition))]
    return jnp.stack([inner(_flat(part), _flat(slopes)) for part in chosen])


def _apply(matrix: Array, messages: Array) -> Array:
    if len(matrix) > _INLINE_STATES:
        return dot(matrix, messages)
    return fold(jnp.add, [matrix[:, k, None] * messages[k] for k in range(len(matrix))])


def _flat(x: Array) -> Array:
    """[K, steps, lanes] -> [K, N], in the order of `flat_rows`."""
    return x.reshape(len(x), -1)


def _agree(a: Array, b: Array) -> Array:
    """Entry by entry, up to scale. Such a difference never grows along a chain."""
    a, b = a / fold(jnp.add, a), b / fold(jnp.add, b)
    return ~(jnp.abs(a - b) > AGREEMENT_ROUNDINGS * jnp.finfo(a.dtype).eps * a) & (
        jnp.isnan(a) == jnp.isnan(b)
    )
