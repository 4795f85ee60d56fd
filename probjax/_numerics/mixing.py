"""Bayes' rule over a few hypotheses, for many points at once."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

# Caps the derivative in a zero prior, which grows exponentially with the evidence for it.
_MAX_LOG_RATIO = 40


@jax.custom_jvp
def mix(
    priors: Float[Array, " K"], log_likelihoods: Float[Array, "K N"]
) -> tuple[Float[Array, "K N"], Float[Array, " N"]]:
    """The posterior probabilities, and the log probability of each point."""
    joint = log_likelihoods + jnp.log(priors)[:, None]
    top = jnp.maximum(joint.max(0), jnp.finfo(joint.dtype).min)
    shares = exp_of_non_positive(joint - top)
    total = shares.sum(0)
    return shares * (1 / total), top + jnp.log(total)


@mix.defjvp
def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
    # Written without the logarithm of the priors, so that a zero has a derivative too.
    (priors, log_likelihoods), (d_priors, d_log_likelihoods) = primals, tangents
    probs, log_probs = mix(priors, log_likelihoods)
    log_ratios = log_likelihoods - log_probs
    capped = (priors[:, None] == 0) & (log_ratios > _MAX_LOG_RATIO)
    ratios = jnp.exp(jnp.where(capped, _MAX_LOG_RATIO, log_ratios))
    pushes = ratios * d_priors[:, None] + probs * d_log_likelihoods
    return (probs, log_probs), (pushes - probs * pushes.sum(0), pushes.sum(0))


def exp_of_non_positive(x: Array) -> Array:
    """exp(x) as 2^n exp(f). With no overflow to handle, it is faster than XLA's in float32."""
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    n = lax.round(x * math.log2(math.e), lax.RoundingMethod.TO_NEAREST_EVEN)
    f, series = x - n * math.log(2), 0.0
    for power in range(6, -1, -1):
        series = series * f + 1 / math.factorial(power)
    # Adding 2^23 puts the biased exponent in the lowest bits, from where it is shifted up.
    two_to_n = ((n + (127 + 2**23)).view(jnp.int32) << 23).view(jnp.float32)
    # The barrier stops XLA from computing it again for each use.
    return lax.optimization_barrier(jnp.where(n < -126, 0, series * two_to_n))
