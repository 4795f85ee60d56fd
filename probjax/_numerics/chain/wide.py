"""The forward-backward pass in numbers that cannot underflow. JAX can differentiate it to any
order, but it takes K² exponentials a step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import select
from probjax._numerics.chain.problem import Chain, Evidence, Posterior
from probjax._numerics.scan import scan, sum_chunks

# Caps the derivative in a zero, which grows exponentially, so that its square is finite too.
_MAX_LOG_RATIO = 30
_CHUNK_ENTRIES = 2**16


class _Wide(NamedTuple):
    """mantissa * exp(exponent), with states on the first axis.

    Exponents are whole, so they add exactly. `size` is the mantissa or, where that is 0, the scale
    of its derivative, which must be kept in range too. Only the mantissa is differentiated.
    """

    mantissa: Array
    size: Array
    exponent: Array


def update(belief: Array, evidence: Evidence) -> Array:
    """Bayes' rule for one step's evidence, [K, 1]."""
    filtered, term = _update(_widen(belief), jax.tree.map(lambda x: x[:, 0], evidence))
    return jnp.where(term == -jnp.inf, jnp.nan, _narrow(filtered))


def filter_wide(chain: Chain) -> Posterior:
    _, filtered, terms = _forward(chain, _evidence(chain))
    probs = jnp.where(terms[:, None] == -jnp.inf, jnp.nan, _narrow(filtered))
    log_probs = jnp.log(lax.stop_gradient(filtered.mantissa)) + filtered.exponent
    terms = _weighted(chain, terms)
    return Posterior(terms.sum(), probs, log_probs, terms=terms)


def smooth_wide(chain: Chain, wanted: frozenset[str]) -> Posterior:
    evidence, (weights, cuts) = _evidence(chain), chain.timeline()
    predicted, filtered, terms = _forward(chain, evidence)
    futures, laters = _backward(chain, evidence)
    terms = _weighted(chain, terms)
    total = terms.sum()
    weights = jnp.where(total == -jnp.inf, jnp.nan, weights)

    def slopes(rest: _Wide, own: Array) -> Array:
        return jax.vmap(_slope)(rest, _widen(own)) * weights[:, None]

    probs = _narrow(jax.vmap(_normalized)(_times(filtered, futures))[0]) * weights[:, None]
    fields = {
        "probs": lambda: probs,
        "tally": lambda: chain.source.tally(chain.rows, probs.T),
        "initial_slope": lambda: (
            jnp.roll(cuts, 1).astype(probs.dtype)
            @ slopes(laters, jnp.broadcast_to(chain.initial, probs.shape))
        ),
        "transition_slope": lambda: _transition_slope(chain, filtered, laters, weights * ~cuts),
        "factor_slopes": lambda: slopes(_times(predicted, futures), jnp.asarray(evidence.factors)),
        "terms": lambda: terms,
    }
    return Posterior(total, **{name: fields[name]() for name in wanted})


def _evidence(chain: Chain) -> Evidence:
    """[T, K]"""
    evidence = chain.source.evidence(chain.rows).only_where(chain.timeline()[0] > 0)
    return jax.tree.map(jnp.transpose, evidence)


def _weighted(chain: Chain, terms: Array) -> Array:
    return chain.timeline()[0] * (terms if chain.level is None else terms - chain.level)


def _forward(chain: Chain, evidence: Evidence) -> tuple[_Wide, _Wide, Array]:
    """Each step's prediction, filtered belief and log density."""
    initial = _widen(chain.initial)
    varying, merge = chain.matrices()

    @jax.checkpoint
    def step(predicted: _Wide, inputs: Any) -> tuple[_Wide, Any]:
        transition, evidence, cut = inputs
        filtered, term = _update(predicted, evidence)
        following = _predict(filtered, _widen(merge(transition)))
        return select(cut, initial, following), (predicted, filtered, term)

    return scan(step, initial, (varying, evidence, chain.timeline()[1]))


def _backward(chain: Chain, evidence: Evidence) -> tuple[_Wide, _Wide]:
    """Up to scale, each state's likelihood of the later steps, and of its own as well."""
    ones = _widen(jnp.ones_like(chain.initial))
    varying, merge = chain.matrices()

    @jax.checkpoint
    def step(later: _Wide, inputs: Any) -> tuple[_Wide, Any]:
        transition, evidence, cut = inputs
        future = select(cut, ones, _predict(later, _widen(merge(transition).T)))
        later, _ = _update(future, evidence)
        return later, (future, later)

    return scan(step, ones, (varying, evidence, chain.timeline()[1]), reverse=True)


def _transition_slope(chain: Chain, filtered: _Wide, laters: _Wide, weights: Array) -> Array:
    varying, merge = chain.matrices()

    def slope(transition: list[Array], filtered: _Wide, later: _Wide, weight: Array) -> Array:
        pairs = _times(jax.tree.map(lambda x: x[:, None], filtered), later)
        flat = jax.tree.map(jnp.ravel, (pairs, _widen(merge(transition))))
        return weight * _slope(*flat).reshape(pairs.size.shape)

    def total(chunk: Any, is_new: Array) -> Array:
        return jax.vmap(slope)([], chunk[1], chunk[2], chunk[3] * is_new).sum(0)

    steps = varying, filtered, jax.tree.map(lambda x: jnp.roll(x, -1, 0), laters), weights
    if chain.choices is not None:
        return chain.sum_by_choice(slope, steps)
    if varying:
        return jax.vmap(slope)(*steps)
    return sum_chunks(total, steps, max(_CHUNK_ENTRIES // chain.transition.size, 16))


def _update(belief: _Wide, evidence: Evidence) -> tuple[_Wide, Array]:
    """Bayes' rule, and the log density of the evidence."""
    if evidence.logs is None:
        return _normalized(_times(belief, _widen(jnp.asarray(evidence.factors))))
    possible = evidence.logs != -jnp.inf
    shift = _largest(lax.stop_gradient(evidence.logs), possible & (belief.mantissa > 0))
    logs = jnp.where(possible, evidence.logs - shift, 0)
    whole = jnp.round(lax.stop_gradient(logs))
    rest = jnp.exp(logs - whole)
    belief, term = _normalized(
        _times(belief, _Wide(possible * rest, lax.stop_gradient(rest), whole))
    )
    return belief, shift + term


def _predict(belief: _Wide, transition: _Wide) -> _Wide:
    paths = _times(jax.tree.map(lambda x: x[:, None], belief), transition)
    # Paths with the fewest zeros set the scale: they make the value, or else its first derivative.
    zeros = (belief.mantissa[:, None] == 0).astype(jnp.int32) + (transition.mantissa == 0)
    leads = zeros == zeros.min(0)
    top = _largest(paths.exponent, leads)
    scales = jnp.exp(jnp.minimum(paths.exponent - top, _MAX_LOG_RATIO))
    size = jnp.where(leads, paths.size * scales, 0).sum(0)
    whole = jnp.round(jnp.log(size))
    unit = jnp.exp(-whole)
    return _Wide((paths.mantissa * scales).sum(0) * unit, size * unit, top + whole)


def _normalized(x: _Wide) -> tuple[_Wide, Array]:
    """`x` divided by its sum, and the logarithm of that."""
    top = _largest(x.exponent, x.mantissa > 0)
    total = _narrow(x._replace(exponent=x.exponent - top)).sum()
    divisor = jnp.where(total == 0, 1, total)
    shares = _Wide(x.mantissa / divisor, x.size / lax.stop_gradient(divisor), x.exponent - top)
    return shares, jnp.where(total == 0, -jnp.inf, top + jnp.log(divisor))


def _slope(rest: _Wide, own: _Wide) -> Array:
    """The gradient of log(sum(rest * own)) in `own`."""
    terms = _times(rest, own)
    exponents = terms.exponent - _largest(terms.exponent, terms.mantissa > 0)
    total = _narrow(terms._replace(exponent=exponents)).sum()
    shares = _narrow(rest._replace(exponent=exponents)) / jnp.where(total == 0, 1, total)
    return shares * jnp.exp(-own.exponent)


def _widen(x: Array) -> _Wide:
    size = lax.stop_gradient(jnp.where(x > 0, x, 1))
    exponent = jnp.round(jnp.log(size))
    return _Wide(x * jnp.exp(-exponent), size * jnp.exp(-exponent), exponent)


def _narrow(x: _Wide) -> Array:
    return x.mantissa * jnp.exp(jnp.minimum(x.exponent, _MAX_LOG_RATIO))


def _times(a: _Wide, b: _Wide) -> _Wide:
    return _Wide(a.mantissa * b.mantissa, a.size * b.size, a.exponent + b.exponent)


def _largest(values: Array, allowed: Array) -> Array:
    """Along the first axis; 0 if nothing is allowed."""
    largest = jnp.where(allowed, values, -jnp.inf).max(0)
    return jnp.where(largest == -jnp.inf, 0, largest)
