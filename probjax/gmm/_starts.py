"""Starting points for EM: k-means++ partitions, and the mixture that a partition implies."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core.sharding import Layout
from probjax._numerics.gaussian import column_moments, weighted_moments
from probjax._numerics.linalg import columns, dot, inner
from probjax._numerics.scan import map_chunks, sum_chunks
from probjax.gmm._maximization import Constraints, maximize
from probjax.gmm._model import GMM, Points, Statistics
from probjax.gmm._scores import chunk_size

_MAX_LLOYD_STEPS = 20
# Lloyd's method stops once no centre moves by more than this many standard deviations.
_LLOYD_TOLERANCE = 0.01


def from_partition(points: Points, size: int, covariance: str, ridge: Array) -> GMM:
    """The most likely mixture for labelled points, with gaps filled by their class means.

    A class without points gets weight 0, and the mean and variances of all the data.
    """
    mean, variance = _column_moments(points)
    weights = jnp.full(size, 1 / size, mean.dtype)
    pooled = GMM(weights, jnp.tile(mean, (size, 1)), jnp.tile(variance, (size, 1)))
    # Two passes: second moments are accurate only about means that are nearly right.
    model = pooled.replace(means=lax.stop_gradient(_class_means(points, pooled.means)))
    full = covariance in ("full", "tied")

    def moments(means: Array, chunk: Points, is_new: Array) -> tuple[Array, Array, Array]:
        deviations = _zero_gaps(columns(chunk.x) - means[..., None])
        return weighted_moments(_memberships(chunk, is_new, size), deviations, full=full)

    counts, sums, squares = _sum_about(moments, points, model.means)
    stats = Statistics(counts, sums, squares, jnp.zeros_like(counts[0]))
    return maximize(model, stats, ridge, Constraints(covariance), pooled)


def _sum_about[T](terms: Callable[[Array, Points, Array], T], points: Points, centres: Array) -> T:
    """Add up `terms(centres, chunk, is_new)` over all chunks of points."""

    def total(points: Points, centres: Array) -> T:
        return sum_chunks(functools.partial(terms, centres), points, chunk_size(centres.size))

    return points.summed(total, centres)


def _column_moments(points: Points) -> tuple[Float[Array, " D"], Float[Array, " D"]]:
    weights = jnp.ones_like(points.x[:, 0]) if points.weights is None else points.weights
    return column_moments(points.x, weights)


def k_means(key: PRNGKeyArray, points: Points, size: int) -> Int[Array, " N"]:
    """Labels from greedy k-means++ seeds and Lloyd's method, on standardised columns."""
    mean, variance = _column_moments(points)
    scales = lax.rsqrt(variance)

    def lloyd_step(state: tuple) -> tuple:
        centres, _, _, step = state
        labels = _each_point(lambda d: d.argmin(0).astype(jnp.int32), points, centres, scales)
        moved = _class_means(points._replace(labels=labels), centres)
        return moved, labels, (jnp.abs(moved - centres) * scales).max() > _LLOYD_TOLERANCE, step + 1

    start = _seeds(key, points, size, mean, scales), jnp.zeros(len(points.x), jnp.int32), True, 0
    return lax.while_loop(lambda s: s[2] & (s[3] < _MAX_LLOYD_STEPS), lloyd_step, start)[1]


def _seeds(
    key: PRNGKeyArray, points: Points, size: int, mean: Array, scales: Array
) -> Float[Array, "K D"]:
    """Each seed is the best of a few points drawn in proportion to their squared distance."""
    weights = jnp.ones_like(points.x[:, 0]) if points.weights is None else points.weights
    num_trials = 2 + size.bit_length()

    def costs(rows: tuple[Array, Array, Array], trials: Array, scales: Array) -> Array:
        def cost(chunk: tuple[Array, Array, Array], is_new: Array) -> Array:
            x, weights, nearest = chunk
            return dot(jnp.minimum(nearest, _distances(x, trials, scales)), weights * is_new)

        return sum_chunks(cost, rows, chunk_size(trials.size))

    def add_seed(nearest: Array, draw: tuple[Array, Array]) -> tuple[Array, Array]:
        uniforms, is_first = draw
        masses = jnp.where(is_first, weights, weights * nearest)
        chosen = _quantiles(masses, 1 - uniforms, points.layout)
        trials = points.x[jnp.where(is_first, chosen[0], chosen)]
        trials = jnp.where(jnp.isnan(trials), mean, trials)
        best = trials[
            points.layout.sum(costs, (points.x, weights, nearest), trials, scales).argmin()
        ]
        return jnp.minimum(nearest, _each_point(lambda d: d[0], points, best[None], scales)), best

    draws = jax.random.uniform(key, (size, num_trials), mean.dtype), jnp.arange(size) == 0
    return lax.scan(add_seed, jnp.full_like(weights, jnp.inf), draws)[1]


def _each_point(
    pick: Callable[[Array], Array], points: Points, centres: Array, scales: Array
) -> Array:
    """`pick(distances [K, N])`, a chunk at a time."""

    def run(x: Array, centres: Array, scales: Array) -> Array:
        return map_chunks(
            lambda x: pick(_distances(x, centres, scales)), x, chunk_size(centres.size)
        )

    return points.layout.map(run, points.x, centres, scales)


def _quantiles(masses: Float[Array, " N"], shares: Array, layout: Layout) -> Array:
    """The first indices at which the running sum of `masses` reaches `shares` of the total."""
    if not layout.axes:
        cumulative = jnp.cumsum(masses)
        return jnp.searchsorted(cumulative, cumulative[-1] * shares)
    # A search would gather the sums, so each device counts those of its own that fall short.
    within = layout.map(jnp.cumsum, masses).reshape(layout.num_shards, -1)
    before = jnp.cumsum(jnp.pad(within[:-1, -1], (1, 0)))
    cumulative = before[:, None] + within
    return (cumulative < cumulative.max() * shares[:, None, None]).sum((1, 2))


def _distances(
    x: Float[Array, "N D"], centres: Float[Array, "K D"], scales: Float[Array, " D"]
) -> Float[Array, "K N"]:
    return jnp.square(_zero_gaps(columns(x) - centres[..., None]) * scales[:, None]).sum(1)


def _class_means(points: Points, guesses: Float[Array, "K D"]) -> Float[Array, "K D"]:
    """The mean of what is seen of each class, or the guess where nothing is."""

    def sums(guesses: Array, chunk: Points, is_new: Array) -> tuple[Array, Array]:
        members, x = _memberships(chunk, is_new, len(guesses)), columns(chunk.x)
        deviations = _zero_gaps(x - guesses[..., None])
        return (members[:, None] * deviations).sum(-1), inner(
            members, (~jnp.isnan(x)).astype(x.dtype)
        )

    totals, counts = _sum_about(sums, points, guesses)
    return guesses + totals / jnp.where(counts > 0, counts, 1)


def _memberships(chunk: Points, is_new: Array, size: int) -> Float[Array, "K N"]:
    members = (
        is_new[None]
        if chunk.labels is None
        else is_new & (chunk.labels == jnp.arange(size)[:, None])
    )
    return members.astype(chunk.x.dtype) * (1 if chunk.weights is None else chunk.weights)


def _zero_gaps(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), 0, x)
