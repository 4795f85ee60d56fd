"""Learning hidden Markov models from sequences."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import (
    NON_NEGATIVE,
    Argument,
    Arguments,
    count,
    instance_of,
    one_of,
    some_of,
)
from probjax._core.kernel import kernel, warn_unless
from probjax._core.sequences import or_ones
from probjax._core.streams import Batches, Stream
from probjax._numerics.batched_em import batch_kernel, run_on_batches
from probjax._numerics.em import ADVICE, MAX_ITERS, TOL, Fit, Setup, best_start, run_em
from probjax._numerics.packing import pack
from probjax.gmm._criterion import criterion
from probjax.gmm._maximization import COVARIANCE_TYPES
from probjax.hmm import _model, _starts
from probjax.hmm._baum_welch import (
    FIELDS,
    Statistics,
    expect,
    maximize,
    plan_for,
    set_up,
)
from probjax.hmm._continuous import Gaussian, Mixture
from probjax.hmm._emission import num_free
from probjax.hmm._model import HMM

_OPTIONS = {
    "learn": some_of(*FIELDS),
    "covariance": one_of(*COVARIANCE_TYPES),
    "ridge": NON_NEGATIVE,
}


@kernel(model=_model.MODEL, **_model.SEQUENCES)
def e_step(
    model: HMM,
    observations: Array,
    *,
    lengths: Int[Array, " B"] | None = None,
    weights: Float[Array, " B"] | None = None,
    method: str = "auto",
) -> Statistics:
    """The expected sufficient statistics of one sequence or a batch, as in `em`.

    >>> from probjax.hmm import Categorical
    >>> model = HMM([0.5, 0.5], [[0.5, 0.5], [0.5, 0.5]], Categorical([[1, 0], [0, 1]]))
    >>> (e_step(model, [0, 0, 1]) + e_step(model, [1, 1])).transition.tolist()
    [[1.0, 1.0], [0.0, 1.0]]
    """
    model = model.replace(transition=_model.over_steps(model, observations.shape[1]))
    weights = or_ones(weights, observations, model.initial.dtype)
    return expect(model, pack(observations, lengths, weights, method))


def _check_statistics(name: str, stats: Statistics, arguments: Arguments) -> Statistics:
    model = arguments["model"]
    checks.with_shape(f"{name}.transition", stats.transition, "K, K", model.transition.shape[-2:])
    checks.require_non_negative(f"{name}.transition", stats.transition)
    wanted = model.emission.tally_shapes(len(model.initial))
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(stats.emission)]
    if wanted not in (None, shapes):
        raise ValueError(f"{name}.emission has shapes {shapes}, but this model's has {wanted}")
    return stats


@kernel(model=_model.MODEL, stats=Argument(instance_of(Statistics), _check_statistics), **_OPTIONS)
def m_step(
    model: HMM,
    stats: Statistics,
    *,
    learn: tuple[str, ...] | None = None,
    covariance: str | None = None,
    ridge: float | Array = 0.0,
) -> HMM:
    """The most likely model given `stats`, which `e_step` computed under `model`.

    >>> from probjax.hmm import Poisson
    >>> model = HMM([1], [[1]], Poisson([1]))
    >>> m_step(model, e_step(model, [2, 4])).emission
    Poisson(rates=[3.])
    """
    return maximize(model, stats, model, plan_for(model, learn, covariance), jnp.asarray(ridge))


@kernel(ADVICE, model=_model.MODEL, **_model.SEQUENCES, **_OPTIONS)
def em(
    model: HMM,
    observations: Array,
    *,
    lengths: Int[Array, " B"] | None = None,
    weights: Float[Array, " B"] | None = None,
    learn: tuple[str, ...] | None = None,
    covariance: str | None = None,
    ridge: float | Array = 0.0,
    max_iters: int = MAX_ITERS,
    tol: float | Array = TOL,
    progress: bool = False,
    method: str = "auto",
) -> Fit[HMM]:
    """Improve `model` by the Baum-Welch algorithm. A probability of 0 stays 0.

    Args:
        model: the starting point.
        observations: one sequence or a batch.
        lengths: the length of each sequence in a padded batch.
        weights: how many times each sequence counts.
        learn: the fields to learn, by default all: "initial", "transition", and "emission" or
            some of its own fields. A time-varying transition cannot be learned.
        covariance, ridge: as in `gmm.em`, for Gaussian and mixture emissions.
        max_iters: the most iterations to make.
        tol: stop when iterations gain at most this many nats per step; 0 never stops early.
        progress: whether to show a progress bar.
        method: as in `filter`.

    >>> from probjax.hmm import Poisson
    >>> start = HMM([0.5, 0.5], [[0.5, 0.5], [0.5, 0.5]], Poisson([2, 20]))
    >>> em(start, [1, 1, 1, 30, 34]).model.emission.rates.round(2).tolist()
    [1.0, 32.0]
    """
    options = {"learn": learn, "covariance": covariance, "ridge": ridge, "method": method}
    setup = _set_up(model, observations, lengths=lengths, weights=weights, **options)
    result = run_em(setup, max_iters, tol, progress)
    warn_unless(result.converged | (tol == 0))
    return result


def em_batches(
    model: HMM,
    batches: Batches,
    *,
    learn: tuple[str, ...] | None = None,
    covariance: str | None = None,
    ridge: float = 0.0,
    max_iters: int = MAX_ITERS,
    tol: float = TOL,
    progress: bool = False,
    method: str = "auto",
) -> Fit[HMM]:
    """`em` on more sequences than fit in memory, with the same result.

    `batches` is a list, or a function that returns an iterator anew for each pass. A batch holds
    whole sequences: an array, or a dict with "observations" and perhaps "lengths" and "weights".

    >>> from probjax.hmm import Poisson
    >>> start = HMM([0.5, 0.5], [[0.5, 0.5], [0.5, 0.5]], Poisson([2, 20]))
    >>> em_batches(start, [[1, 1, 30], [34, 1]]).model.emission.rates.round(2).tolist()
    [1.0, 32.0]
    """
    options = {"learn": learn, "covariance": covariance, "ridge": ridge, "method": method}
    fields = "observations", "lengths", "weights"
    transition = _model.MODEL.convert("model", model).transition
    length = len(transition) if transition.ndim == 3 else 0
    stream = Stream(batches, fields, lambda steps: model.emission.step_rank(steps), length)
    on_batch = functools.partial(_on_batch, model, **options)
    return run_on_batches(on_batch, stream, max_iters, tol, progress)


def _set_up(
    model: HMM,
    observations: Array,
    *,
    lengths: Array | None = None,
    weights: Array | None = None,
    learn: tuple[str, ...] | None = None,
    covariance: str | None = None,
    ridge: float | Array,
    method: str,
) -> Setup:
    plan = plan_for(model, learn, covariance)
    weights = or_ones(weights, observations, model.initial.dtype)
    windows = pack(observations, lengths, weights, method)
    return set_up(model, windows, observations.shape[1], plan, jnp.asarray(ridge))


_on_batch = batch_kernel(_set_up, model=_model.MODEL, **_model.SEQUENCES, **_OPTIONS)


@kernel(
    ADVICE,
    num_states=count(1),
    emission=one_of(*_starts.EMISSIONS),
    num_symbols=_starts.NUM_SYMBOLS,
    num_components=count(1),
    restarts=count(1),
    **_OPTIONS,
    **(_model.SEQUENCES | {"observations": _starts.TRAINING_SEQUENCES}),
)
def fit(
    key: PRNGKeyArray,
    observations: Array,
    num_states: int,
    *,
    emission: str = "gaussian",
    lengths: Int[Array, " B"] | None = None,
    weights: Float[Array, " B"] | None = None,
    num_symbols: int | None = None,
    num_components: int = 2,
    covariance: str = "full",
    ridge: float | Array = 0.0,
    restarts: int = 8,
    max_iters: int = MAX_ITERS,
    tol: float | Array = TOL,
    progress: bool = False,
    method: str = "auto",
) -> Fit[HMM]:
    """Learn a model from nothing: run `em` from the best of `restarts` random starts.

    Args:
        emission: "gaussian", "categorical", "poisson" or "mixture".
        num_symbols: V, for "categorical". By default it is read from the data, which must then
            not be traced.
        num_components: the Gaussians in each state, for "mixture".

    The other options are as in `em`. `history` and `num_iters` describe the final run.

    >>> import jax
    >>> result = fit(jax.random.key(0), [1, 1, 1, 30, 34], 2, emission="poisson")
    >>> sorted(result.model.emission.rates.round(2).tolist())
    [1.0, 32.0]
    """
    ridge = jnp.asarray(ridge)
    weights = or_ones(weights, observations, ridge.dtype)
    windows = pack(observations, lengths, weights, method)
    shape = _starts.Shape(emission, num_states, num_symbols or 0, num_components, covariance)
    points = _starts.as_points(*lax.stop_gradient((observations, weights)))

    def run(model: HMM, data: Any, *options: Any) -> Fit[HMM]:
        plan = plan_for(model, None, covariance)
        return run_em(set_up(model, data[0], observations.shape[1], plan, data[1]), *options)

    start = functools.partial(_starts.random_start, points=points, shape=shape)
    model = best_start(key, restarts, start, run, (windows, ridge), progress)
    result = run(model, (windows, ridge), max_iters, tol, progress)
    warn_unless(result.converged | (tol == 0))
    return result


@kernel(model=_model.MODEL, **_model.SEQUENCES)
def bic(
    model: HMM,
    observations: Array,
    *,
    lengths: Int[Array, " B"] | None = None,
    weights: Float[Array, " B"] | None = None,
) -> Float[Array, ""]:
    """The Bayesian information criterion, -2 log p(y) + parameters log N. Lower is better.

    N counts the steps that have an observation. Zeros count as parameters, since EM reaches them.

    >>> from probjax.hmm import Poisson
    >>> round(bic(HMM([1], [[1]], Poisson([1])), [0, 1]).item(), 3)
    4.693
    """
    if model.transition.ndim == 3:
        wanted = "[K, K]: the parameters behind a time-varying one cannot be counted"
        raise checks.shape_error("model.transition", model.transition, wanted)
    weights = or_ones(weights, observations, model.initial.dtype)
    total = expect(model, pack(observations, lengths, weights)).log_likelihood
    counts = jnp.asarray(_starts.as_points(observations, weights).weights)
    free = num_free(model.initial) + num_free(model.transition) + model.emission.num_parameters()
    emission = model.emission
    gaussians = emission.components() if isinstance(emission, Gaussian | Mixture) else None
    return criterion(total, free, counts, gaussians)
