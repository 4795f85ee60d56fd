"""Gamma and Dirichlet draws as smooth functions of their parameters, with no rejection loop."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, UInt32

from probjax._numerics.linalg import fold, larger
from probjax._numerics.words import normal, stream, uniform

# A shape is raised by this much, which takes as many uniform draws, and one normal draw follows.
_RAISE = 3
NUM_SEEDS = _RAISE + 1
_VECTOR = 16

# The Cornish-Fisher series of log(G / a), for a gamma variable G of shape a, at the normal quantile
# z. Row k multiplies a^(-k/2), and has the coefficients of z^k, z^(k - 2) and so on.
_SERIES = (
    (1,),
    (-1 / 6, -1 / 3),
    (1 / 36, 5 / 36),
    (-1 / 270, -59 / 1620, -29 / 810),
    (1 / 4320, 29 / 4860, 599 / 38880),
    (1 / 17010, -1 / 9072, -817 / 408240, 37 / 25515),
    (-139 / 5443200, -14951 / 48988800, -149683 / 146966400, -418583 / 146966400),
    (1 / 204120, 1033 / 9185400, 8587 / 12247200, 226939 / 110224800, 3877 / 1968300),
    (-571 / 2351462400, -5791 / 293932800, -81691 / 391910400, -30397 / 37791360, -1.1359181e-3),
)
# Weights this small make one entry take all, but for a chance that the words cannot resolve. So
# they are scaled up to it, and then one below its square has no chance at all.
_LEAST_WEIGHT = 1e-9


def log_gamma(seeds: UInt32[Array, "4 2"], shapes: Float[Array, "..."]) -> Float[Array, "..."]:
    """Logarithms of standard gamma draws. Their distribution function is right to 3e-6.

    A draw of shape a is one of shape a + 1 times U^(1/a), and from shape 3 on the series is good.
    """
    # As whole vectors in one row, small tables take a third of the time.
    flat = jnp.pad(shapes.ravel(), (0, -shapes.size % _VECTOR), constant_values=1)
    logs = _log_gamma([stream(seed, len(flat)) for seed in seeds], lax.optimization_barrier(flat))
    return lax.optimization_barrier(logs)[: shapes.size].reshape(shapes.shape)


def _log_gamma(words: list[Array], shapes: Array) -> Array:
    z, raised = normal(words[0], shapes.dtype), shapes + _RAISE
    step, series = lax.rsqrt(raised), 0
    for power, coefficients in reversed(list(enumerate(_SERIES, 1))):
        term = coefficients[0]
        for coefficient in coefficients[1:]:
            term = term * (z * z) + coefficient
        series = (series + (term * z if power % 2 else term)) * step
    lowered = sum(jnp.log(uniform(words[1 + i], z.dtype)) / (shapes + i) for i in range(_RAISE))
    return jnp.log(raised) + series + lowered


def dirichlet(seeds: UInt32[Array, "4 2"], weights: Float[Array, "K ..."]) -> Array:
    """Distributions over the first axis. A weight of 0 gives a probability of 0."""
    largest = lax.optimization_barrier(fold(larger, lax.stop_gradient(weights)))
    weights = weights * jnp.maximum(_LEAST_WEIGHT / largest, 1)
    possible = weights > _LEAST_WEIGHT**2
    logs = jnp.where(possible, log_gamma(seeds, jnp.where(possible, weights, 1)), -jnp.inf)
    return softmax_first(logs)


def softmax_first(logs: Float[Array, "K ..."]) -> Float[Array, "K ..."]:
    """Over the first axis, with each part computed once."""
    logs = lax.optimization_barrier(logs)
    top = lax.optimization_barrier(fold(larger, lax.stop_gradient(logs)))
    parts = lax.optimization_barrier(jnp.exp(logs - top))
    return parts / lax.optimization_barrier(fold(jnp.add, parts))
