"""The forward-backward pass in numbers that cannot underflow. JAX can differentiate it to any
order, but it takes K² exponentials a step, or K³ in parallel in time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import select
from probjax._numerics.chain.problem import Chain, Evidence, Posterior
from probjax._numerics.parallel import Operators, before_each, parallel_scan
from probjax._numerics.scan import scan, sum_chunks

# Caps the derivative in a zero, which grows exponentially, so that its square is finite too.
_MAX_LOG_RATIO = 30
_CHUNK_ENTRIES = 2**16
_SLACK_NATS = 0.01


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


def filter_wide(chain: Chain, wanted: frozenset[str], lanes: int = 0) -> tuple[Posterior, Array]:
    """The results, in parallel in time if there are `lanes`, and whether they are sound."""
    (_, filtered, terms), joined = _messages(chain, _evidence(chain), lanes)
    probs = jnp.where(terms[:, None] == -jnp.inf, jnp.nan, _narrow(filtered))
    log_probs = jnp.log(lax.stop_gradient(filtered.mantissa)) + filtered.exponent
    terms = chain.weighted(terms)
    return Posterior(terms.sum(), probs, log_probs, terms=terms).only(wanted), joined


def smooth_wide(chain: Chain, wanted: frozenset[str], lanes: int = 0) -> tuple[Posterior, Array]:
    evidence, (weights, cuts) = _evidence(chain), chain.timeline()
    (predicted, filtered, terms), joined = _messages(chain, evidence, lanes)
    (futures, laters, _), joined_back = _messages(chain, evidence, lanes, back=True)
    terms = chain.weighted(terms)
    total = terms.sum()
    weights = jnp.where(total == -jnp.inf, jnp.nan, weights)

    def slopes(rest: _Wide, own: Array) -> Array:
        return jax.vmap(_slope)(rest, _widen(own)) * weights[:, None]

    probs = _narrow(jax.vmap(_normalized)(_times(filtered, futures))[0]) * weights[:, None]
    fields = {
        "probs": lambda: probs,
        "tally": lambda: chain.tallied(probs),
        "initial_slope": lambda: (
            jnp.roll(cuts, 1).astype(probs.dtype)
            @ slopes(laters, jnp.broadcast_to(chain.initial, probs.shape))
        ),
        "transition_slope": lambda: _transition_slope(chain, filtered, laters, weights * ~cuts),
        "factor_slopes": lambda: slopes(_times(predicted, futures), jnp.asarray(evidence.factors)),
        "terms": lambda: terms,
    }
    found = {name: fields[name]() for name in sorted(wanted)}
    return Posterior(total, **found), joined & joined_back


def _evidence(chain: Chain) -> Evidence:
    """[T, K]"""
    return jax.tree.map(jnp.transpose, chain.evidence())


def _messages(
    chain: Chain, evidence: Evidence, lanes: int, *, back: bool = False
) -> tuple[tuple[_Wide, _Wide, Array], Array]:
    """Each step's message before and after its evidence, and its log density; and whether the
    lanes, if any, joined up.

    Forward, the messages are the predicted and the filtered belief. Going `back` they are, up to
    scale, each state's likelihood of the later steps, and of its own as well.
    """
    (varying, merge), restarts = chain.matrices(), chain.timeline()[1]
    start = _widen(jnp.ones_like(chain.initial) if back else chain.initial)
    if not back:
        varying = [jnp.roll(x, 1, 0) for x in varying]
        restarts = before_each(jnp.array(True), restarts)

    def incoming(transition: list[Array]) -> _Wide:
        return _widen(merge(transition).T if back else merge(transition))

    @jax.checkpoint
    def step(message: _Wide, inputs: Any) -> tuple[_Wide, Any]:
        transition, evidence, restart = inputs
        before = select(restart, start, _predict(message, incoming(transition)))
        after, term = _update(before, evidence)
        return after, (before, after, term)

    def of(inputs: Any) -> _Wide:
        transition, evidence, restart = inputs
        likelihoods, _ = _update(_widen(jnp.ones_like(chain.initial)), evidence)
        return _times(select(restart, start, incoming(transition)), likelihoods)

    xs = varying, evidence, restarts
    if not lanes:
        return scan(step, start, xs, reverse=back), jnp.array(True)
    operators = Operators(of, _then, lambda *pair: _normalized(_predict(*pair))[0], _agree)
    return parallel_scan(step, start, xs, operators, lanes, reverse=back)


def _then(first: _Wide, second: _Wide) -> _Wide:
    """The product of two matrices, up to scale."""
    product = jax.vmap(_predict, (0, None))(first, second)
    top = _largest(product.exponent.ravel(), product.mantissa.ravel() > 0)
    return product._replace(exponent=product.exponent - top)


def _agree(a: _Wide, b: _Wide) -> Array:
    return logs_agree(*(jnp.log(x.mantissa) + x.exponent for x in (a, b)))


def logs_agree(a: Array, b: Array) -> Array:
    """Whether two messages are the same but for scale, or both impossible.

    A composed one goes wrong only if a whole part outgrows the type, and then by whole nats.
    """
    a, b = a - a.max(), b - b.max()
    return jnp.isclose(a, b, jnp.finfo(a.dtype).eps ** 0.5, _SLACK_NATS, equal_nan=True).all()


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
    return sum_chunks(
        total, steps, max(_CHUNK_ENTRIES // chain.transition.size, 16), _CHUNK_ENTRIES
    )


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
    leads = zeros == lax.optimization_barrier(zeros.min(0))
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
    # The barrier spares the GPU compiler a long search for a way to fuse this as a softmax.
    largest = lax.optimization_barrier(jnp.where(allowed, values, -jnp.inf).max(0))
    return jnp.where(largest == -jnp.inf, 0, largest)
