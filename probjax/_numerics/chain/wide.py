"""The chain's recursion in numbers that cannot underflow. It is always right, and JAX can
differentiate it to any order, but it takes K² exponentials a step.

A number is a mantissa times exp(exponent). Exponents are whole, so they add exactly, and carry no
derivative. A zero keeps the exponent that its derivative needs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import select
from probjax._numerics.chain.problem import Chain, Evidence, Posterior
from probjax._numerics.mixing import MAX_LOG_RATIO
from probjax._numerics.scan import scan, split_varying


class _Wide(NamedTuple):
    mantissa: Array
    exponent: Array


def update(belief: Array, evidence: Evidence) -> Array:
    """Bayes' rule for one step's evidence, [K, 1]."""
    filtered, term = _update(_widen(belief), jax.tree.map(lambda x: x[:, 0], evidence))
    return jnp.where(term == -jnp.inf, jnp.nan, _narrow(*filtered))


def filter_wide(chain: Chain) -> Posterior:
    return _forward(chain, chain.source.evidence(chain.rows))


def smooth_wide(chain: Chain, wanted: frozenset[str]) -> Posterior:
    """The backward pass is the gradient of the forward one."""
    logs, factors = chain.source.evidence(chain.rows)

    def total(initial: Array, transition: Array, *evidence: Any) -> Array:
        changed = chain._replace(initial=initial, transition=transition)
        return _forward(changed, Evidence(*evidence)).log_likelihood

    logs = jnp.zeros_like(factors) if logs is None else logs
    log_likelihood, (*slopes, probs, factor_slopes) = jax.value_and_grad(total, (0, 1, 2, 3))(
        chain.initial, chain.transition, logs, factors
    )
    # Rounding drifts over a long sequence, by the same factor in every state.
    sums = lax.stop_gradient(probs.sum(0))
    probs *= chain.timeline()[0] / jnp.where(sums > 0, sums, 1)
    probs = jnp.where(log_likelihood == -jnp.inf, jnp.nan, probs)
    tally = chain.source.tally(chain.rows, probs) if "tally" in wanted else None
    factor_slopes = None if factors is None else factor_slopes.T
    return Posterior(log_likelihood, probs.T, None, tally, slopes[0], slopes[1], factor_slopes)


def _forward(chain: Chain, evidence: Evidence) -> Posterior:
    initial, (weights, cuts) = _widen(chain.initial), chain.timeline()
    varying, merge = split_varying(_widen(chain.transition), (2, 2))

    @jax.checkpoint
    def step(predicted: _Wide, inputs: Any) -> tuple[_Wide, Any]:
        transition, evidence, weight, cut = inputs
        evidence = select(weight > 0, evidence, Evidence(*_blank(evidence)))
        filtered, term = _update(predicted, evidence)
        predicted = select(cut, initial, _predict(filtered, merge(transition)))
        return predicted, (filtered, term)

    inputs = varying, jax.tree.map(jnp.transpose, evidence), weights, cuts
    filtered, terms = scan(step, initial, inputs)
    total = (weights * (terms if chain.level is None else terms - chain.level)).sum()
    probs = jnp.where(terms[:, None] == -jnp.inf, jnp.nan, _narrow(*filtered))
    log_probs = jnp.log(lax.stop_gradient(filtered.mantissa)) + filtered.exponent
    return Posterior(total, probs, log_probs)


def _blank(evidence: Evidence) -> tuple[Any, Any]:
    return None if evidence.logs is None else 0.0, None if evidence.factors is None else 1.0


def _update(belief: _Wide, evidence: Evidence) -> tuple[_Wide, Array]:
    """Bayes' rule, and the log density of the evidence."""
    shift = 0
    if evidence.factors is not None:
        belief = _times(belief, _widen(evidence.factors))
    if evidence.logs is not None:
        possible = evidence.logs != -jnp.inf
        shift = _largest(lax.stop_gradient(evidence.logs), possible & (belief.mantissa > 0))
        logs = jnp.where(possible, evidence.logs - shift, 0)
        whole = jnp.round(lax.stop_gradient(logs))
        belief = _times(belief, _Wide(possible * jnp.exp(logs - whole), whole))
    top = _largest(belief.exponent, belief.mantissa > 0)
    total = _narrow(belief.mantissa, belief.exponent - top).sum()
    divisor = jnp.where(total == 0, 1, total)
    term = jnp.where(total == 0, -jnp.inf, shift + (top + jnp.log(divisor)))
    return _Wide(belief.mantissa / divisor, belief.exponent - top), term


def _predict(belief: _Wide, transition: _Wide) -> _Wide:
    paths = _times(_Wide(belief.mantissa[:, None], belief.exponent[:, None]), transition)
    # Paths with the fewest zeros set the scale: they make the value, or else its first derivative.
    zeros = (belief.mantissa[:, None] == 0).astype(jnp.int32) + (transition.mantissa == 0)
    top = _largest(paths.exponent, zeros == zeros.min(0))
    mantissa, exponent = _widen(_narrow(paths.mantissa, paths.exponent - top).sum(0))
    return _Wide(mantissa, exponent + top)


def _widen(x: Array) -> _Wide:
    exponent = jnp.round(jnp.log(lax.stop_gradient(jnp.where(x > 0, x, 1))))
    return _Wide(x * jnp.exp(-exponent), exponent)


def _narrow(mantissa: Array, exponent: Array) -> Array:
    return mantissa * jnp.exp(jnp.minimum(exponent, MAX_LOG_RATIO))


def _times(a: _Wide, b: _Wide) -> _Wide:
    return _Wide(a.mantissa * b.mantissa, a.exponent + b.exponent)


def _largest(values: Array, allowed: Array) -> Array:
    """Along the first axis; 0 if nothing is allowed."""
    largest = jnp.where(allowed, values, -jnp.inf).max(0)
    return jnp.where(largest == -jnp.inf, 0, largest)
