"""The Bayesian information criterion, and the two cases in which it means nothing."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._core.kernel import caution_unless, raise_unless
from probjax.gmm._maximization import collapsed
from probjax.gmm._model import GMM


def criterion(
    log_likelihood: Array, num_parameters: Array, counts: Float[Array, " N"], gaussians: GMM | None
) -> Float[Array, ""]:
    """`counts` has the weight of each observation, and `gaussians` are the model's, if any."""
    size = counts.sum()
    raise_unless(
        size >= jnp.minimum((counts > 0).sum(), 2),
        "weights count observations, but add up to {:.3g}, which leaves BIC no penalty. Scale "
        "survey weights to their effective number: weights * weights.sum() / (weights**2).sum()",
        size,
    )
    score = -2 * log_likelihood + num_parameters * jnp.log(jnp.where(size > 0, size, jnp.nan))
    if gaussians is None:
        return score
    # The likelihood of such a model is set by the precision of the floats, not by the data.
    is_lost = collapsed(lax.stop_gradient(gaussians)).any(0)
    caution_unless(
        ~is_lost.any(),
        "is inf: a Gaussian has collapsed onto one value of column {}. If that column is "
        "discrete, leave it out",
        is_lost.argmax(),
    )
    return jnp.where(is_lost.any(), jnp.inf, score)
