"""Learning linear dynamical systems from sequences."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, count, instance_of, some_of
from probjax._core.kernel import kernel, warn_unless
from probjax._core.sequences import or_ones
from probjax._core.streams import Batches, Stream
from probjax._numerics.batched_em import batch_kernel, run_on_batches
from probjax._numerics.em import ADVICE, MAX_ITERS, TOL, Fit, Setup, run_em
from probjax._numerics.packing import Window, pack, unpacked
from probjax.lds import _model
from probjax.lds._expectation import Statistics, expect
from probjax.lds._iteration import set_up, with_vague_start
from probjax.lds._maximization import FIELDS, learnable, maximize
from probjax.lds._model import LDS, over_steps, varying_fields
from probjax.lds._starts import subspace_start

_LEARN = some_of(*FIELDS)


@kernel(model=_model.MODEL, **_model.SEQUENCES)
def e_step(
    model: LDS,
    observations: Float[Array, "*B T m"],
    controls: Float[Array, "*B T k"] | None = None,
    *,
    lengths: Int[Array, " B"] | None = None,
    weights: Float[Array, " B"] | None = None,
    method: str = "auto",
) -> Statistics:
    """The expected sufficient statistics of one sequence or a batch, as in `em`.

    >>> model = LDS(0, 0.5, 1, 1, 1, 0.5)
    >>> round((e_step(model, [0]) + e_step(model, [0])).log_likelihood.item(), 3)
    -1.838
    """
    model = over_steps(model, observations.shape[1])
    windows = _windows(model, observations, controls, lengths, weights, method)
    return expect(model, windows, model.initial_mean)


def _check_statistics(name: str, stats: Statistics, arguments: Arguments) -> Statistics:
    model = arguments["model"]
    m, n = model.emission.shape[-2:]
    k = 0 if model.control is None else model.control.shape[-1]
    for part, shape in {"start": (n, 1), "moves": (n, 1 + n + k), "sensors": (m, 1 + n)}.items():
        if (regression := getattr(stats, part)) is not None:
            checks.with_shape(f"{name}.{part}.cross", regression.cross, "q, p", shape)
    return stats


@kernel(
    model=_model.MODEL, stats=Argument(instance_of(Statistics), _check_statistics), learn=_LEARN
)
def m_step(model: LDS, stats: Statistics, *, learn: tuple[str, ...] | None = None) -> LDS:
    """The most likely model given `stats`, which `e_step` computed under `model`.

    >>> model = LDS(0, 1, 1, 1, 1, 0)
    >>> m_step(model, e_step(model, [1, 2, 4]), learn="transition").transition.round(3).tolist()
    [[2.0]]
    """
    model, chosen = learnable(model, learn)
    return model.replace(**maximize(model, stats, model.initial_mean, chosen, model))


@kernel(ADVICE, model=_model.MODEL, learn=_LEARN, **_model.SEQUENCES)
def em(
    model: LDS,
    observations: Float[Array, "*B T m"],
    controls: Float[Array, "*B T k"] | None = None,
    *,
    lengths: Int[Array, " B"] | None = None,
    weights: Float[Array, " B"] | None = None,
    learn: tuple[str, ...] | None = None,
    max_iters: int = MAX_ITERS,
    tol: float | Array = TOL,
    progress: bool = False,
    method: str = "auto",
) -> Fit[LDS]:
    """Improve `model` by expectation-maximisation (Shumway and Stoffer, 1982).

    Args:
        model: the starting point.
        observations: one sequence or a batch, NaN where a coordinate is missing.
        controls: those of each sequence.
        lengths: the length of each sequence in a padded batch.
        weights: how many times each sequence counts.
        learn: the fields to learn, by default all that are not None. The others stay as given.
            A time-varying field cannot be learned: see `probjax.maximize`.
        max_iters: the most iterations to make.
        tol: stop when iterations gain at most this many nats per step; 0 never stops early.
        progress: whether to show a progress bar.
        method: as in `filter`.

    >>> result = em(LDS(0, 1, 0, 1, 1, 0), [1, 2, -2], learn="transition_cov")
    >>> result.model.transition_cov.round(3).tolist()
    [[4.0]]
    """
    options = {"lengths": lengths, "weights": weights, "learn": learn, "method": method}
    return _run(_set_up(model, observations, controls, **options), max_iters, tol, progress)


def em_batches(
    model: LDS,
    batches: Batches,
    *,
    learn: tuple[str, ...] | None = None,
    max_iters: int = MAX_ITERS,
    tol: float = TOL,
    progress: bool = False,
    method: str = "auto",
) -> Fit[LDS]:
    """`em` on more sequences than fit in memory, with the same result.

    `batches` is a list, or a function that returns an iterator anew for each pass. A batch holds
    whole sequences: an array, or a dict with "observations" and perhaps "controls", "lengths" and
    "weights".

    >>> result = em_batches(LDS(0, 1, 0, 1, 1, 0), [[1, 2], [1, -2]], learn="transition_cov")
    >>> result.model.transition_cov.round(3).tolist()
    [[4.0]]
    """
    model = _model.MODEL.convert("model", model)
    on_batch = functools.partial(_on_batch, model, learn=learn, method=method)
    length = max(map(len, varying_fields(model).values()), default=0)
    stream = Stream(
        batches, ("observations", "controls", "lengths", "weights"), lambda _: 1, length
    )
    return run_on_batches(on_batch, stream, max_iters, tol, progress)


@kernel(ADVICE, state_dim=count(1), **_model.SEQUENCES)
def fit(
    key: PRNGKeyArray,
    observations: Float[Array, "*B T m"],
    state_dim: int,
    *,
    controls: Float[Array, "*B T k"] | None = None,
    lengths: Int[Array, " B"] | None = None,
    weights: Float[Array, " B"] | None = None,
    max_iters: int = MAX_ITERS,
    tol: float | Array = TOL,
    progress: bool = False,
    method: str = "auto",
) -> Fit[LDS]:
    """Learn a model from nothing: run `em` from a subspace estimate.

    The model has both offsets, and a `control` if there are controls. It takes more than
    `state_dim` sequences to learn `initial_cov`: with fewer, that is the covariance of the states
    over time. The options are as in `em`.

    >>> import jax
    >>> wave = jnp.sin(jnp.arange(200)) + 0.1 * jax.random.normal(jax.random.key(0), (200,))
    >>> transition = fit(jax.random.key(0), wave, 2).model.transition
    >>> print(f"{jnp.arccos(transition.trace() / 2):.2f} radians a step")
    1.00 radians a step
    """
    weights = or_ones(weights, observations, observations.dtype)
    model = subspace_start(key, *lax.stop_gradient((observations, weights)), state_dim)
    if controls is not None:
        model = model.replace(control=jnp.zeros((state_dim, controls.shape[2]), controls.dtype))
    setup = _set_up(model, observations, controls, lengths=lengths, weights=weights, method=method)
    starts = ((weights > 0) & ~jnp.isnan(observations).all((1, 2))).sum()
    return _run(with_vague_start(setup, starts <= state_dim), max_iters, tol, progress)


def _run(setup: Setup, max_iters: int, tol: float | Array, progress: bool) -> Fit[LDS]:
    result = run_em(setup, max_iters, tol, progress)
    warn_unless(result.converged | (tol == 0))
    return result


def _set_up(
    model: LDS,
    observations: Array,
    controls: Array | None = None,
    *,
    lengths: Array | None = None,
    weights: Array | None = None,
    learn: tuple[str, ...] | None = None,
    method: str,
) -> Setup:
    model, chosen = learnable(model, learn)
    windows = _windows(model, observations, controls, lengths, weights, method)
    return set_up(model, chosen, windows, observations.shape[1], controls)


_on_batch = batch_kernel(_set_up, model=_model.MODEL, learn=_LEARN, **_model.SEQUENCES)


def _windows(
    model: LDS,
    observations: Array,
    controls: Array | None,
    lengths: Array | None,
    weights: Array | None,
    method: str,
) -> Window:
    weights = or_ones(weights, observations, observations.dtype)
    if controls is None and model.control is not None:
        controls = jnp.zeros((*observations.shape[:2], model.control.shape[-1]), weights.dtype)
    if lengths is None:
        return unpacked((observations, controls), weights, method)
    return pack((observations, controls), lengths, weights, method)
