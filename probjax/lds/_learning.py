"""Learning linear dynamical systems from sequences."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, count, instance_of, some_of
from probjax._core.kernel import kernel, warn_unless
from probjax._core.sequences import or_ones
from probjax._numerics.em import ADVICE, Algorithm, Fit, run_em
from probjax._numerics.extrapolation import keeps_spread
from probjax._numerics.linalg import diagonal, unless_zero
from probjax._numerics.packing import Window, pack, typical_log_density, unpacked
from probjax.lds import _model
from probjax.lds._expectation import Statistics, expect
from probjax.lds._maximization import FIELDS, learnable, maximize
from probjax.lds._model import LDS, over_steps
from probjax.lds._starts import subspace_start

_MAX_ITERS = 1000
_TOL = 1e-6
_LEARN = some_of(*FIELDS)


@kernel(model=_model.MODEL, **_model.SEQUENCES)
def e_step(
    model: LDS,
    observations: Float[Array, "*B T m"],
    controls: Float[Array, "*B T k"] | None = None,
    *,
    lengths: Int[Array, " B"] | None = None,
    weights: Float[Array, " B"] | None = None,
) -> Statistics:
    """The expected sufficient statistics of one sequence or a batch, as in `em`.

    >>> model = LDS(0, 0.5, 1, 1, 1, 0.5)
    >>> round((e_step(model, [0]) + e_step(model, [0])).log_likelihood.item(), 3)
    -1.838
    """
    model = over_steps(model, observations.shape[1])
    windows = _windows(
        model, observations, controls, lengths, or_ones(weights, observations, observations.dtype)
    )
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
    max_iters: int = _MAX_ITERS,
    tol: float | Array = _TOL,
    progress: bool = False,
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

    >>> result = em(LDS(0, 1, 0, 1, 1, 0), [1, 2, -2], learn="transition_cov")
    >>> result.model.transition_cov.round(3).tolist()
    [[4.0]]
    """
    model, chosen = learnable(model, learn)
    timed, weights = (
        over_steps(model, observations.shape[1]),
        or_ones(weights, observations, observations.dtype),
    )
    windows = _windows(model, observations, controls, lengths, weights)
    level = typical_log_density(windows._replace(rows=windows.rows[0]))
    squares = jnp.zeros(()) if controls is None else (controls**2).max((0, 1))
    problem = _Problem(timed, windows, level, squares)
    start = {name: getattr(model, name) for name in chosen}, model.initial_mean
    algorithm = Algorithm(_step, _scales, _repair)
    num_steps = windows.weights.sum()
    result = run_em(algorithm, start, problem, num_steps, max_iters, tol, progress)
    warn_unless(result.converged | (tol == 0))
    return result.with_model(model.replace(**result.model[0])).shifted(level * num_steps)


@kernel(ADVICE, state_dim=count(1), **_model.SEQUENCES)
def fit(
    key: PRNGKeyArray,
    observations: Float[Array, "*B T m"],
    state_dim: int,
    *,
    controls: Float[Array, "*B T k"] | None = None,
    lengths: Int[Array, " B"] | None = None,
    weights: Float[Array, " B"] | None = None,
    max_iters: int = _MAX_ITERS,
    tol: float | Array = _TOL,
    progress: bool = False,
) -> Fit[LDS]:
    """Learn a model from nothing: run `em` from a subspace estimate.

    The model has both offsets, and a `control` if there are controls. One sequence says
    nothing about `initial_cov`, so that is learned only from a batch. The options are as in `em`.

    >>> import jax
    >>> wave = jnp.sin(jnp.arange(200)) + 0.1 * jax.random.normal(jax.random.key(0), (200,))
    >>> transition = fit(jax.random.key(0), wave, 2).model.transition
    >>> print(f"{jnp.arccos(transition.trace() / 2):.2f} radians a step")
    1.00 radians a step
    """
    data = lax.stop_gradient((observations, or_ones(weights, observations, observations.dtype)))
    model = subspace_start(key, *data, state_dim)
    if controls is not None:
        model = model.replace(control=jnp.zeros((state_dim, controls.shape[2]), controls.dtype))
    learn = learnable(model, None)[1] - ({"initial_cov"} if len(observations) == 1 else set())
    options = {"max_iters": max_iters, "tol": tol, "progress": progress}
    return em.__wrapped__(  # pyright: ignore
        model, observations, controls, lengths=lengths, weights=weights, learn=learn, **options
    )


# The fields being learned, and the mean state, from which the next sums are measured.
_Iterate = tuple[dict[str, Array], Array]


class _Problem(NamedTuple):
    given: LDS
    windows: Window
    level: Array
    control_squares: Array


def _step(iterate: _Iterate, problem: _Problem) -> tuple[_Iterate, Array]:
    model, centre = problem.given.replace(**iterate[0]), lax.stop_gradient(iterate[1])
    stats = expect(model, problem.windows, centre, problem.level)
    fields = maximize(model, stats, centre, frozenset(iterate[0]), problem.given)
    if regression := stats.sensors or stats.moves:
        sums = lax.stop_gradient(regression.inputs[0])
        centre += sums[1 : 1 + len(centre)] * unless_zero(jnp.reciprocal, sums[0])
    return (fields, centre), stats.log_likelihood


def _scales(iterate: _Iterate, problem: _Problem) -> _Iterate:
    """Each variable's unit is the spread that noise gives it within a few steps."""
    model = problem.given.replace(**iterate[0])
    F, Q, H, R = (
        jnp.abs(x).reshape(-1, *x.shape[-2:]).max(0)
        for x in (model.transition, model.transition_cov, model.emission, model.emission_cov)
    )

    def first_positive(*variances: Array) -> Array:
        return jnp.sqrt(jnp.select([x > 0 for x in variances], list(variances), 1))

    state = first_positive(diagonal(Q), F**2 @ diagonal(Q), diagonal(model.initial_cov))
    start = first_positive(diagonal(model.initial_cov) + state**2)
    sensor = first_positive(diagonal(R) + H**2 @ state**2)
    noise = first_positive(diagonal(R), sensor**2)
    scales = {
        "initial_mean": start,
        "initial_cov": jnp.outer(start, start),
        "transition": state[:, None] / state,
        "transition_cov": jnp.outer(state, state),
        "transition_offset": state,
        "emission": sensor[:, None] / state,
        "emission_cov": jnp.outer(noise, noise),
        "emission_offset": sensor,
    }
    if "control" in iterate[0]:
        scales["control"] = state[:, None] / first_positive(problem.control_squares)
    return {name: scales[name] for name in iterate[0]}, jnp.abs(iterate[1]) + state


def _repair(iterate: _Iterate, latest: _Iterate) -> tuple[_Iterate, Array]:
    names = sorted(iterate[0].keys() & {"initial_cov", "transition_cov", "emission_cov"})
    kept = [keeps_spread(iterate[0][name], latest[0][name]) for name in names]
    return iterate, jnp.array(kept, bool).all()


def _windows(
    model: LDS, observations: Array, controls: Array | None, lengths: Array | None, weights: Array
) -> Window:
    if controls is None and model.control is not None:
        controls = jnp.zeros((*observations.shape[:2], model.control.shape[-1]), weights.dtype)
    if lengths is None:
        return unpacked((observations, controls), weights)
    return pack((observations, controls), lengths, weights)
