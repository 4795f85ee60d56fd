"""Questions put to a known mixture."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core.arguments import count
from probjax._core.kernel import kernel
from probjax._numerics.mixing import mix
from probjax._numerics.scan import map_chunks
from probjax.gmm._model import GMM, MODEL, POINTS, variances
from probjax.gmm._scores import Scorer, columns, is_complete, with_scorer

_SAMPLE_CHUNK = 1024


@kernel(model=MODEL, x=POINTS)
def log_prob(model: GMM, x: Float[Array, "N D"]) -> Float[Array, " N"]:
    """The log density of each point, over the coordinates that are not NaN.

    log p(x) = log sum over k of weights[k] N(x | means[k], covs[k])

    >>> round(log_prob(GMM([1], [0], [1]), [0]).item(), 4)
    -0.9189
    """
    return _per_point(model, x, lambda _, log_probs: log_probs)


@kernel(model=MODEL, x=POINTS)
def posterior(model: GMM, x: Float[Array, "N D"]) -> Float[Array, "N K"]:
    """The probability that each point came from each component.

    p(k | x) = weights[k] N(x | means[k], covs[k]) / p(x)

    >>> posterior(GMM([0.5, 0.5], [-1, 1], [1, 1]), [0]).tolist()
    [[0.5, 0.5]]
    """
    return _per_point(model, x, lambda probs, _: probs.T)


@kernel(model=MODEL, n=count(0))
def sample(key: PRNGKeyArray, model: GMM, n: int) -> tuple[Int[Array, " n"], Float[Array, "n D"]]:
    """Draw `n` components, and a point from each.

    >>> labels, x = sample(jax.random.key(0), GMM([0.5, 0.5], [-1, 1], [1, 1]), 10)
    >>> labels.shape, x.shape
    ((10,), (10, 1))
    """
    label_key, noise_key = jax.random.split(key)
    size, dimension = model.means.shape
    labels = jax.random.choice(label_key, size, (n,), p=model.weights).astype(jnp.int32)
    noise = jax.random.normal(noise_key, (n, dimension), model.means.dtype)
    if model.covs.ndim < 3:
        return labels, model.means[labels] + jnp.sqrt(variances(model))[labels] * noise
    roots = jnp.linalg.cholesky(model.covs)
    deviations = map_chunks(
        lambda chunk: (roots[chunk[0]] * chunk[1][:, None]).sum(-1), (labels, noise), _SAMPLE_CHUNK
    )
    return labels, model.means[labels] + deviations


def _per_point(model: GMM, x: Array, pick: Callable[[Array, Array], Array]) -> Array:
    def run(score: Scorer, size: int) -> Array:
        return map_chunks(
            lambda x: pick(*mix(model.weights, score(columns(x)).log_densities)), x, size
        )

    return with_scorer(model, 1.0, is_complete(x), run)
