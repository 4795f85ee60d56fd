"""What `fit` needs in place of a model: checks on the data alone, and random starting points."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import Arguments, count
from probjax._core.arrays import as_array, count_indices, is_missing, is_traced
from probjax._core.sequences import as_batch
from probjax._core.sharding import layout_of
from probjax.gmm._model import GMM, Points
from probjax.gmm._starts import from_partition, k_means
from probjax.hmm._continuous import Gaussian, Mixture
from probjax.hmm._discrete import Categorical, Poisson, as_counts, as_symbols
from probjax.hmm._model import HMM, OBSERVATIONS

EMISSIONS = ("gaussian", "categorical", "poisson", "mixture")

# The chance of staying, beyond an even share. Every move starts possible, since EM keeps zeros.
_STICKINESS = 0.5
# A cluster's Gaussian starts a little wide, so that it can still trade points with its neighbours.
_START_RIDGE = 1e-2


class Shape(NamedTuple):
    """The kind and sizes of a model."""

    emission: str
    num_states: int
    num_symbols: int
    num_components: int
    covariance: str


def as_points(batch: Array, weights: Float[Array, " B"]) -> Points:
    """The steps of a batch. Those with nothing observed weigh nothing."""
    rows = batch.reshape(-1, *batch.shape[2:])
    is_seen = ~is_missing(rows).reshape(len(rows), -1).all(1)
    return Points(rows, jnp.repeat(weights, batch.shape[1]) * is_seen, None, layout_of(batch))


def random_start(key: PRNGKeyArray, points: Points, shape: Shape) -> HMM:
    size, dtype = shape.num_states, jnp.result_type(points.weights)
    chain_key, key = jax.random.split(key)
    moves = jax.random.dirichlet(chain_key, jnp.full(size, 4, dtype), (size,), dtype)
    transition = _STICKINESS * jnp.eye(size, dtype=dtype) + (1 - _STICKINESS) * moves
    start = {"categorical": _categorical, "poisson": _poisson, "gaussian": _gaussian}
    emission = start.get(shape.emission, _mixture)(key, points, shape)
    return HMM(jnp.full(size, 1 / size, dtype), transition, emission)


def _categorical(key: PRNGKeyArray, points: Points, shape: Shape) -> Categorical:
    counts = jax.ops.segment_sum(jnp.asarray(points.weights), points.x, shape.num_symbols)
    probs = counts * jax.random.exponential(key, (shape.num_states, len(counts)), counts.dtype)
    return Categorical(probs / probs.sum(1, keepdims=True))


def _poisson(key: PRNGKeyArray, points: Points, shape: Shape) -> Poisson:
    # Square roots give all rates the same spread.
    labels = k_means(key, points._replace(x=jnp.sqrt(points.x)), shape.num_states)
    clusters = from_partition(
        points._replace(labels=labels), shape.num_states, "diag", jnp.zeros(())
    )
    rates = (1 - _START_RIDGE) * clusters.means + _START_RIDGE * clusters.weights @ clusters.means
    return Poisson(rates[:, 0] if rates.shape[1] == 1 else rates)


def _gaussian(key: PRNGKeyArray, points: Points, shape: Shape) -> Gaussian:
    points = points._replace(labels=k_means(key, points, shape.num_states))
    clusters = from_partition(points, shape.num_states, shape.covariance, jnp.array(_START_RIDGE))
    return Gaussian(clusters.means, clusters.covs)


def _mixture(key: PRNGKeyArray, points: Points, shape: Shape) -> Mixture:
    """Clusters that tend to follow each other make up a state."""
    sizes = shape.num_states, shape.num_components
    size = sizes[0] * sizes[1]
    labels = k_means(key, points, size)
    ridge = jnp.array(_START_RIDGE)
    clusters = from_partition(points._replace(labels=labels), size, shape.covariance, ridge)

    def count_pairs(moves: tuple[Array, Array, Array]) -> Array:
        return jnp.zeros((size, size), clusters.weights.dtype).at[moves[:2]].add(moves[2])

    arrivals = jnp.where(jnp.arange(len(labels)) > 0, jnp.asarray(points.weights), 0)
    pairs = points.layout.sum(count_pairs, (jnp.roll(labels, 1), labels, arrivals))
    shares = clusters.weights + _START_RIDGE / size
    affinities = (pairs + pairs.T) / jnp.outer(shares, shares)

    def place(state: tuple[Array, Array], slot: Array) -> tuple[tuple[Array, Array], Array]:
        is_free, pull = state
        is_first = slot % sizes[1] == 0
        chosen = jnp.where(is_free, jnp.where(is_first, shares, pull), -1).argmax()
        pull = jnp.where(is_first, 0, pull) + affinities[chosen]
        return (is_free.at[chosen].set(False), pull), chosen

    order = lax.scan(place, (jnp.ones(size, bool), shares), jnp.arange(size))[1].reshape(sizes)
    weights = shares[order] / shares[order].sum(1, keepdims=True)
    return Mixture(GMM(weights, clusters.means[order], clusters.covs[order]))


def _check_training_sequences(name: str, observations: Array, arguments: Arguments) -> Array:
    kind = arguments["emission"].value
    rank = Categorical.step_rank(observations) if kind == "categorical" else 1
    if kind != "categorical":
        observations = observations.astype(jnp.result_type(observations, arguments["ridge"]))
    batch = as_batch(name, observations, arguments["lengths"], rank)
    steps = batch.reshape(-1, *batch.shape[2:])
    if kind == "categorical":
        rows = as_symbols(name, steps, observations, arguments["num_symbols"].value)
    elif kind == "poisson":
        rows = as_counts(name, steps, observations, None)
    else:
        rows = checks.as_rows(name, steps, "T, D", None, observations)
    checks.require_every_column(name, rows)
    return rows.reshape(*batch.shape[:2], *rows.shape[1:])


def _count_symbols(given: Arguments) -> int | None:
    if given.get("emission") != "categorical":
        return None
    symbols, lengths = given["observations"], given.get("lengths")
    if is_traced((symbols, lengths)):
        raise TypeError("num_symbols must be given when the observations are traced")
    return count_indices(as_array("observations", symbols), lengths)


NUM_SYMBOLS = count(1)._replace(infer=_count_symbols)
TRAINING_SEQUENCES = OBSERVATIONS._replace(check=_check_training_sequences)
