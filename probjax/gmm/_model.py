"""The mixture, its sufficient statistics, and the checks on both and on data."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, instance_of
from probjax._core.arrays import as_data, as_floats, as_indices
from probjax._core.pytree import Additive, Model
from probjax._core.sharding import Layout
from probjax._numerics.gaussian import checked_cov, outer
from probjax._numerics.linalg import diagonal, symmetrize


class GMM(Model):
    """p(x) = sum over k of weights[k] N(x | means[k], covs[k]).

    `covs` is [K, D, D] for full or tied covariances, [K, D] for diagonal ones and [K] for
    spherical ones. In one dimension `means` may be [K].

    >>> GMM([0.5, 0.5], [-1, 1], [1, 2])
    GMM(weights=[0.5, 0.5], means=[-1., 1.], covs=[1., 2.])
    """

    weights: Float[Array, " K"]
    means: Float[Array, "K D"]
    covs: Float[Array, "K D D"] | Float[Array, "K D"] | Float[Array, " K"]


class Statistics(Additive):
    """What `e_step` learns from data. Those of one model on several shards add up with `+`.

    The moments are taken about the model's means, which keeps them accurate at any offset.

    Attributes:
        counts: the weight of the points in each component.
        sums: the weighted sum of x - means[k].
        squares: that of its outer product; only the diagonal if the model's `covs` is not full.
        log_likelihood: the total over the points.
    """

    counts: Float[Array, " K"]
    sums: Float[Array, "K D"]
    squares: Float[Array, "K D D"] | Float[Array, "K D"]
    log_likelihood: Float[Array, ""]


class Points(NamedTuple):
    """Rows of data, each with an optional weight and an optional label (-1 if unknown)."""

    x: Array
    weights: Array | None = None
    labels: Array | None = None
    layout: Layout = Layout()

    def summed[T](self, function: Callable[..., T], *shared: Any) -> T:
        """Add up `function(own points, *shared)` over the devices that hold them."""
        return self.layout.sum(function, self._replace(layout=Layout()), *shared)


def variances(model: GMM) -> Float[Array, "K D"]:
    """The diagonals of the covariances."""
    if model.covs.ndim == 3:
        return diagonal(model.covs)
    return jnp.broadcast_to(model.covs.reshape(len(model.covs), -1), model.means.shape)


def overall_moments(weights: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """The mean and variance of each coordinate under the whole mixture."""
    anchor = means[weights.argmax()]  # Keeps the mean of a constant column exact.
    mean = anchor + weights @ (means - anchor)
    return mean, weights @ (variances + (means - mean) ** 2)


def scales(model: GMM) -> GMM:
    """The natural size of each entry."""
    deviations = jnp.sqrt(variances(model))
    covs = outer(deviations, full=True) if model.covs.ndim == 3 else model.covs
    return GMM(jnp.ones_like(model.weights), deviations, covs)


def num_parameters(model: GMM, covariance: str | None = None) -> Int[Array, ""]:
    """The number of free parameters. By default, K equal matrices count as tied."""
    size, dimension = model.means.shape
    matrix = dimension * (dimension + 1) // 2
    counts = {"full": size * matrix, "tied": matrix, "diag": size * dimension, "spherical": size}
    if covariance is not None:
        spreads = counts[covariance]
    elif model.covs.ndim == 3:
        spreads = jnp.where((model.covs == model.covs[0]).all(), counts["tied"], counts["full"])
    else:
        spreads = model.covs.size
    return jnp.asarray(size - 1 + size * dimension + spreads, jnp.int32)


def pinned(model: GMM) -> Bool[Array, " D"]:
    """The coordinates in which all components have one mean and no variance."""
    certain = model.covs == 0
    if certain.ndim == 1:
        return jnp.zeros(model.means.shape[1], bool)
    if certain.ndim == 3:
        certain = (certain & certain.mT).all(-1)
    return (certain & (model.means == model.means[0])).all(0)


def unpinned(model: GMM) -> GMM:
    """`model` with definite covariances, in which a pinned value has a density of 1."""
    if model.covs.ndim == 1:
        return model
    mask = jnp.diag(pinned(model)) if model.covs.ndim == 3 else pinned(model)
    return model.replace(covs=jnp.where(mask, 1 / (2 * math.pi), model.covs))


def is_possible(x: Array, pins: Bool[Array, " D"], values: Float[Array, " D"]) -> Array:
    """Whether each entry of `x` is missing, is not pinned, or has its pinned value."""
    return ~pins | jnp.isnan(x) | (x == values)


def _check_model(name: str, model: GMM, _: Arguments, *, pins: bool = False) -> GMM:
    weights = jnp.atleast_1d(model.weights)
    if weights.ndim != 1 or len(weights) == 0:
        raise checks.shape_error(f"{name}.weights", weights, "[K], with K at least 1")
    means, covs = checked_components(name, model.means, model.covs, weights.shape, pins=pins)
    return GMM(checks.normalized(f"{name}.weights", weights), means, covs)


def checked_components(
    name: str, means: Array, covs: Array, sizes: tuple[int, ...], *, pins: bool = False
) -> tuple[Array, Array]:
    """The means and covariances of [K] Gaussians, or of [K, M]."""
    means, covs, axes = jnp.atleast_1d(means), jnp.atleast_1d(covs), "K, M"[: 3 * len(sizes) - 2]
    if means.ndim > len(sizes) + 1 or means.shape[: len(sizes)] != sizes or means.size == 0:
        wanted = f"[{axes}, D] = ({', '.join(map(str, sizes))}, D)"
        raise checks.shape_error(f"{name}.means", means, wanted)
    means = means.reshape(*sizes, -1)
    full = (*means.shape, means.shape[-1])
    if covs.shape not in (full, means.shape, sizes):
        wanted = f"[{axes}, D, D] = {full}, [{axes}, D] = {means.shape} or [{axes}] = {sizes}"
        raise checks.shape_error(f"{name}.covs", covs, wanted)
    checks.require_finite(f"{name}.means", means)
    definite = unpinned(GMM(jnp.ones(sizes), means, covs)).covs if pins else covs
    if covs.shape == full:
        checked_cov(f"{name}.covs", definite, singular=False)
        return means, symmetrize(covs)
    checks.require(f"{name}.covs", "be positive definite and finite", _is_positive, definite)
    return means, covs


def _check_points(name: str, x: Array, arguments: Arguments) -> Array:
    model = arguments.get("model")
    return checks.as_rows(name, x, "N, D", None if model is None else model.means.shape[1])


def _check_possible_points(name: str, x: Array, arguments: Arguments) -> Array:
    return _possible(name, _check_points(name, x, arguments), arguments["model"])


def _check_possible_point(name: str, x: Array, arguments: Arguments) -> Array:
    x = checks.with_shape(name, x, "D", arguments["model"].means.shape[1:])
    checks.require_no_infinity(name, x)
    return _possible(name, x, arguments["model"])


def _possible(name: str, x: Array, model: GMM) -> Array:
    demand = "be NaN or the model's value in a coordinate that is pinned"
    checks.require(name, demand, is_possible, x, pinned(model), model.means[0], quick=_has_no_pins)
    return x


def _check_training_points(name: str, x: Array, arguments: Arguments) -> Array:
    rows = _check_points(name, x, arguments)
    needed = arguments["num_components"].value if "key" in arguments else 1
    if len(rows) < needed:
        raise checks.shape_error(name, x, f"[N, D] with N at least {needed}")
    checks.require_every_column(name, rows)
    return rows


def _check_weights(name: str, weights: Array, arguments: Arguments) -> Array:
    weights = checks.with_shape(name, weights, "N", arguments["x"].shape[:1])
    checks.require_non_negative(name, weights)
    return weights


def _check_training_weights(name: str, weights: Array, arguments: Arguments) -> Array:
    weights = _check_weights(name, weights, arguments)
    checks.require(name, "not all be zero", jnp.any, weights)
    return weights


def _check_labels(name: str, labels: Array, arguments: Arguments) -> Array:
    labels = checks.with_shape(name, labels, "N", arguments["x"].shape[:1])
    if "model" in arguments:
        checks.require_indices(name, labels, -1, len(arguments["model"].weights))
    else:
        checks.require_indices(name, labels, 0, arguments["num_components"].value)
    return labels


def _check_statistics(name: str, stats: Statistics, arguments: Arguments) -> Statistics:
    model = arguments["model"]
    checks.with_shape(f"{name}.counts", stats.counts, "K", model.weights.shape)
    checks.with_shape(f"{name}.sums", stats.sums, "K, D", model.means.shape)
    squares = ("K, D, D", model.covs.shape) if model.covs.ndim == 3 else ("K, D", model.means.shape)
    checks.with_shape(f"{name}.squares", stats.squares, *squares)
    checks.require_non_negative(f"{name}.counts", stats.counts)
    return stats


def _is_positive(array: Array) -> Array:
    return (array > 0) & (array < jnp.inf)


def _has_no_pins(x: Array, pins: Array, values: Array) -> Array:
    return ~pins.any()


MODEL = Argument(instance_of(GMM), _check_model)
PINNED_MODEL = Argument(instance_of(GMM), functools.partial(_check_model, pins=True))
POINTS = Argument(as_data, _check_points)
SCORED_POINTS = POINTS._replace(row_axis=lambda rank: 0)
POSSIBLE_POINTS = Argument(as_data, _check_possible_points, row_axis=lambda rank: 0)
POSSIBLE_POINT = Argument(as_floats, _check_possible_point)
TRAINING_POINTS = Argument(as_data, _check_training_points)
WEIGHTS = Argument(as_floats, _check_weights)
TRAINING_WEIGHTS = Argument(as_floats, _check_training_weights)
LABELS = Argument(as_indices, _check_labels)
STATISTICS = Argument(instance_of(Statistics), _check_statistics)
