"""Learning mixtures from data."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core.arguments import NON_NEGATIVE, count, one_of, some_of
from probjax._core.batching import update_if
from probjax._core.kernel import kernel, warn_unless
from probjax._core.sharding import layout_of
from probjax._core.streams import Batches, Stream
from probjax._numerics.batched_em import batch_kernel, run_on_batches
from probjax._numerics.em import ADVICE, MAX_ITERS, TOL, Fit, Setup, best_start, run_em
from probjax.gmm import _model
from probjax.gmm._iteration import require_every_column, set_up, summed_statistics
from probjax.gmm._maximization import (
    COVARIANCE_TYPES,
    FIELDS,
    Constraints,
    covariance_type,
    maximize,
    with_covariance,
)
from probjax.gmm._model import GMM, Points, Statistics
from probjax.gmm._scores import is_complete
from probjax.gmm._starts import from_partition, k_means

_COVARIANCE = one_of(*COVARIANCE_TYPES)
_TRAINING = {
    "x": _model.TRAINING_POINTS,
    "weights": _model.TRAINING_WEIGHTS,
    "covariance": _COVARIANCE,
    "ridge": NON_NEGATIVE,
}


@kernel(model=_model.MODEL, x=_model.POINTS, weights=_model.WEIGHTS, labels=_model.LABELS)
def e_step(
    model: GMM,
    x: Float[Array, "N D"],
    *,
    weights: Float[Array, " N"] | None = None,
    labels: Int[Array, " N"] | None = None,
) -> Statistics:
    """The expected sufficient statistics of `x`. `weights` and `labels` are as in `em`.

    >>> model = GMM([0.5, 0.5], [-9, 9], [1, 1])
    >>> (e_step(model, [-9, -8]) + e_step(model, [9])).counts.tolist()
    [2.0, 1.0]
    """
    return summed_statistics(model, Points(x, weights, labels, layout_of(x)), is_complete(x))


@kernel(
    model=_model.MODEL,
    stats=_model.STATISTICS,
    covariance=_COVARIANCE,
    learn=some_of(*FIELDS),
    ridge=NON_NEGATIVE,
)
def m_step(
    model: GMM,
    stats: Statistics,
    *,
    covariance: str | None = None,
    learn: tuple[str, ...] = FIELDS,
    ridge: float | Array = 0.0,
) -> GMM:
    """The most likely mixture given `stats`, which `e_step` computed under `model`.

    The options are as in `em`.

    >>> model = GMM([1], [0], [1])
    >>> m_step(model, e_step(model, [1, 3]))
    GMM(weights=[1.], means=[[2.]], covs=[1.])
    """
    if covariance in ("full", "tied") and model.covs.ndim < 3:
        raise ValueError(f"covariance={covariance!r} needs a model whose covs is [K, D, D]")
    constraints = Constraints(covariance or covariance_type(model), frozenset(learn))
    return maximize(model, stats, jnp.asarray(ridge), constraints, model)


@kernel(ADVICE, model=_model.MODEL, labels=_model.LABELS, learn=some_of(*FIELDS), **_TRAINING)
def em(
    model: GMM,
    x: Float[Array, "N D"],
    *,
    max_iters: int = MAX_ITERS,
    tol: float | Array = TOL,
    weights: Float[Array, " N"] | None = None,
    labels: Int[Array, " N"] | None = None,
    learn: tuple[str, ...] = FIELDS,
    covariance: str | None = None,
    ridge: float | Array = 0.0,
    progress: bool = False,
) -> Fit[GMM]:
    """Improve `model` by expectation-maximisation (Dempster, Laird and Rubin, 1977).

    Args:
        model: the starting point.
        x: the points, NaN where a coordinate is missing.
        max_iters: the most iterations to make.
        tol: stop when an iteration gains at most this many nats per point; 0 never stops early.
        weights: how many times each point counts.
        labels: each point's component, or -1 where it is unknown.
        learn: the fields to learn; the others stay as given.
        covariance: "full", "tied", "diag" or "spherical"; by default the shape of `model.covs`.
        ridge: the share of each column's overall variance to add to every component's.
        progress: whether to show a progress bar.

    >>> result = em(GMM([0.5, 0.5], [0, 8], [1, 1]), [0, 2, 19, 21])
    >>> result.model.means.round(3).tolist(), bool(result.converged)
    ([[1.0], [20.0]], True)
    """
    options = {"learn": learn, "covariance": covariance, "ridge": ridge}
    setup = _set_up(model, x, weights=weights, labels=labels, **options)
    result = run_em(setup, max_iters, tol, progress)
    warn_unless(result.converged | (tol == 0))
    return result


def em_batches(
    model: GMM,
    batches: Batches,
    *,
    max_iters: int = MAX_ITERS,
    tol: float = TOL,
    learn: tuple[str, ...] = FIELDS,
    covariance: str | None = None,
    ridge: float = 0.0,
    progress: bool = False,
) -> Fit[GMM]:
    """`em` on more points than fit in memory, with the same result.

    `batches` is a list, or a function that returns an iterator anew for each pass. A batch is an
    array of points, or a dict with "x" and perhaps "weights" and "labels".

    >>> def batches():
    ...     yield [0, 2, 19]
    ...     yield {"x": [21], "weights": [1]}
    >>> em_batches(GMM([0.5, 0.5], [0, 8], [1, 1]), batches).model.means.round(3).tolist()
    [[1.0], [20.0]]
    """
    on_batch = functools.partial(_on_batch, model, learn=learn, covariance=covariance, ridge=ridge)
    stream = Stream(batches, ("x", "weights", "labels"))
    return run_on_batches(on_batch, stream, max_iters, tol, progress, require_every_column)


@kernel(ADVICE, num_components=count(1), restarts=count(1), **_TRAINING)
def fit(
    key: PRNGKeyArray,
    x: Float[Array, "N D"],
    num_components: int,
    *,
    covariance: str = "full",
    restarts: int = 5,
    max_iters: int = MAX_ITERS,
    tol: float | Array = TOL,
    weights: Float[Array, " N"] | None = None,
    ridge: float | Array = 0.0,
    progress: bool = False,
) -> Fit[GMM]:
    """Learn a mixture from nothing: run `em` from the best of `restarts` k-means++ starts.

    The other options are as in `em`. `history` and `num_iters` describe the final run.

    >>> import jax
    >>> result = fit(jax.random.key(0), [0, 2, 19, 21], 2)
    >>> sorted(result.model.means.round(3).tolist())
    [[1.0], [20.0]]
    """
    points, constraints = Points(x, weights, None, layout_of(x)), Constraints(covariance)
    fixed_points, fixed_ridge = lax.stop_gradient((points, jnp.asarray(ridge)))

    def start(key: PRNGKeyArray) -> GMM:
        labelled = fixed_points._replace(labels=k_means(key, fixed_points, num_components))
        return from_partition(labelled, num_components, covariance, fixed_ridge)

    def run(model: GMM, data: Any, *options: Any) -> Fit[GMM]:
        return run_em(set_up(model, data[0], data[1], constraints), *options)

    model = best_start(key, restarts, start, run, (points, ridge), progress)
    result = run(model, (points, ridge), max_iters, tol, progress)
    warn_unless(result.converged | (tol == 0))
    return result


@kernel(
    "the gaps in x leave the classes poorly determined; use em(labels=...)",
    labels=_model.LABELS,
    num_components=count(1),
    **_TRAINING,
)
def fit_labeled(
    x: Float[Array, "N D"],
    labels: Int[Array, " N"],
    num_components: int,
    *,
    covariance: str = "full",
    weights: Float[Array, " N"] | None = None,
    ridge: float | Array = 0.0,
) -> GMM:
    """The most likely mixture when every point's component is known.

    That is each class's share, mean and covariance. With NaN in `x` there is no closed form,
    and EM finds the maximum. A class without points gets weight 0.

    >>> fit_labeled([0, 2, 17, 23], [0, 0, 1, 1], 2, covariance="spherical")
    GMM(weights=[0.5, 0.5], means=[[ 1.], [20.]], covs=[1., 9.])
    """
    points = Points(x, weights, labels, layout_of(x))
    model = from_partition(points, num_components, covariance, jnp.asarray(ridge))

    def fill_gaps() -> tuple[GMM, Array]:
        setup = set_up(model, points, ridge, Constraints(covariance))
        result = run_em(setup, MAX_ITERS, float(jnp.finfo(x.dtype).eps) / 2)
        return result.model, result.converged

    model, converged = update_if(~is_complete(x), fill_gaps, (model, jnp.array(True)))
    warn_unless(converged)
    return model


def _set_up(
    model: GMM,
    x: Array,
    *,
    weights: Array | None = None,
    labels: Array | None = None,
    learn: tuple[str, ...],
    covariance: str | None = None,
    ridge: float | Array,
) -> Setup:
    constraints = Constraints(covariance or covariance_type(model), frozenset(learn))
    if "covs" in learn:
        model = with_covariance(model, constraints.covariance)
    return set_up(model, Points(x, weights, labels, layout_of(x)), ridge, constraints)


# A batch by itself may lack a column, or have no weight.
_on_batch = batch_kernel(
    _set_up,
    model=_model.MODEL,
    labels=_model.LABELS,
    learn=some_of(*FIELDS),
    **(_TRAINING | {"x": _model.POINTS, "weights": _model.WEIGHTS}),
)
