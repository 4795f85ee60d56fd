"""Questions put to a known mixture."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core.arguments import count, one_of
from probjax._core.batching import update_if
from probjax._core.kernel import kernel
from probjax._core.sharding import layout_of
from probjax._numerics.gaussian import cholesky
from probjax._numerics.linalg import columns, symmetrize
from probjax._numerics.mixing import mix
from probjax._numerics.scan import map_chunks
from probjax.gmm import _model
from probjax.gmm._criterion import criterion
from probjax.gmm._maximization import COVARIANCE_TYPES
from probjax.gmm._model import GMM, is_possible, num_parameters, pinned, unpinned, variances
from probjax.gmm._scores import Scorer, is_complete, scorer_with_gaps, with_scorer

_SAMPLE_CHUNK = 1024


@kernel(model=_model.PINNED_MODEL, x=_model.SCORED_POINTS)
def log_prob(model: GMM, x: Float[Array, "N D"]) -> Float[Array, " N"]:
    """The log density of each point, over the coordinates that are not NaN.

    log p(x) = log sum over k of weights[k] N(x | means[k], covs[k])

    >>> round(log_prob(GMM([1], [0], [1]), [0]).item(), 4)
    -0.9189
    """
    pins, values = pinned(model), lax.stop_gradient(model.means[0])
    possible = update_if(
        pins.any(), lambda: is_possible(x, pins, values).all(1), jnp.ones(len(x), bool)
    )
    return jnp.where(possible, _log_probs(model, x), -jnp.inf)


@kernel(model=_model.PINNED_MODEL, x=_model.POSSIBLE_POINTS)
def posterior(model: GMM, x: Float[Array, "N D"]) -> Float[Array, "N K"]:
    """The probability that each point came from each component.

    p(k | x) = weights[k] N(x | means[k], covs[k]) / p(x)

    >>> posterior(GMM([0.5, 0.5], [-1, 1], [1, 1]), [0]).tolist()
    [[0.5, 0.5]]
    """
    return _per_point(model, x, lambda _, probs, *__: probs.T)


@kernel(model=_model.PINNED_MODEL, n=count(0))
def sample(key: PRNGKeyArray, model: GMM, n: int) -> tuple[Int[Array, " n"], Float[Array, "n D"]]:
    """Draw `n` components, and a point from each.

    >>> labels, x = sample(jax.random.key(0), GMM([0.5, 0.5], [-1, 1], [1, 1]), 10)
    >>> labels.shape, x.shape
    ((10,), (10, 1))
    """
    label_key, noise_key = jax.random.split(key)
    labels = jax.random.choice(label_key, len(model.means), (n,), p=model.weights).astype(jnp.int32)
    return labels, draw_points(noise_key, model, labels)


def draw_points(key: PRNGKeyArray, model: GMM, labels: Int[Array, " N"]) -> Float[Array, "N D"]:
    noise = jax.random.normal(key, (len(labels), model.means.shape[1]), model.means.dtype)
    noise, model = jnp.where(pinned(model), 0, noise), unpinned(model)
    if model.covs.ndim < 3:
        return model.means[labels] + jnp.sqrt(variances(model))[labels] * noise
    roots = cholesky(model.covs)
    deviations = map_chunks(
        lambda chunk: (roots[chunk[0]] * chunk[1][:, None]).sum(-1), (labels, noise), _SAMPLE_CHUNK
    )
    return model.means[labels] + deviations


@kernel(model=_model.PINNED_MODEL, x=_model.POSSIBLE_POINT)
def condition(model: GMM, x: Float[Array, " D"]) -> GMM:
    """The mixture given the coordinates of `x` that are not NaN.

    It keeps all D coordinates. The given ones are pinned: they have their value as the mean of
    every component, and no variance. Spherical covariances become diagonal.

    >>> given = condition(GMM([1], [[0, 0]], [[[4, 2], [2, 4]]]), [2, float("nan")])
    >>> given.means.tolist(), given.covs.tolist()
    ([[2.0, 1.0]], [[[0.0, 0.0], [0.0, 3.0]]])
    """
    log_densities, deviations, covs = scorer_with_gaps(unpinned(model))(x[:, None])
    assert covs is not None
    weights = mix(model.weights, log_densities)[0][:, 0]
    means = jnp.where(jnp.isnan(x), model.means + deviations[..., 0], x)
    pins, covs = pinned(model), covs[..., 0]
    if covs.ndim == 3:
        pins, covs = pins[:, None] | pins, symmetrize(covs)
    return GMM(weights, means, jnp.where(pins, 0, covs))


@kernel(model=_model.PINNED_MODEL, x=_model.POSSIBLE_POINTS)
def impute(model: GMM, x: Float[Array, "N D"]) -> Float[Array, "N D"]:
    """`x` with each NaN replaced by its mean given the rest of its row.

    >>> impute(GMM([1], [[0, 0]], [[[4, 2], [2, 4]]]), [[2, float("nan")]]).tolist()
    [[2.0, 1.0]]
    """

    def expected(model: GMM, probs: Array, _: Array, deviations: Array) -> Array:
        return (probs[:, None] * (model.means[..., None] + deviations)).sum(0).T

    # The probabilities sum to 1 only to rounding, and a pinned value must stay exact.
    filled = jnp.where(pinned(model), model.means[0], _per_point(model, x, expected))
    return jnp.where(jnp.isnan(x), filled, x)


@kernel(
    model=_model.MODEL,
    x=_model.POINTS,
    weights=_model.TRAINING_WEIGHTS,
    covariance=one_of(*COVARIANCE_TYPES),
)
def bic(
    model: GMM,
    x: Float[Array, "N D"],
    *,
    weights: Float[Array, " N"] | None = None,
    covariance: str | None = None,
) -> Float[Array, ""]:
    """The Bayesian information criterion, -2 log p(x) + parameters log N. Lower is better.

    It is inf if a component has collapsed onto one value, where the likelihood has no bound.

    Args:
        model: the fitted mixture.
        x: the points. A row that is all NaN does not count towards N.
        weights: how many times each point counts.
        covariance: the type whose parameters to count. By default it is read from `model.covs`,
            where K equal matrices are tied.

    >>> round(bic(GMM([1], [0], [1]), [-1, 1]).item(), 3)
    7.062
    """
    counts = (~jnp.isnan(x)).any(1).astype(x.dtype) * (1 if weights is None else weights)
    total = (counts * _log_probs(model, x)).sum()
    return criterion(total, num_parameters(model, covariance), counts, model)


def _log_probs(model: GMM, x: Array) -> Array:
    return _per_point(model, x, lambda model, probs, log_probs, _: log_probs)


def _per_point(model: GMM, x: Array, pick: Callable[[GMM, Array, Array, Array], Array]) -> Array:
    """`pick(model, posterior probabilities, log densities, deviations)`, chunk by chunk."""

    def answers(x: Array, model: GMM) -> Array:
        def run(score: Scorer, size: int) -> Array:
            def answer(x: Array) -> Array:
                scores = score(columns(x))
                return pick(model, *mix(model.weights, scores.log_densities), scores.deviations)

            return map_chunks(answer, x, size)

        return with_scorer(unpinned(model), 1.0, is_complete(x), run)

    return layout_of(x).map(answers, x, model)
