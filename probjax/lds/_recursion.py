"""The forward pass of the Kalman filter, in blocks of steps. `_tangents` differentiates it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._core.batching import all_in_batch, select, update_if
from probjax._numerics.compensated import accumulate, corrected
from probjax._numerics.gaussian import log_density
from probjax._numerics.linalg import gram, matmul, matvec, repeated, unless_zero
from probjax._numerics.roots import psd_root
from probjax._numerics.scan import Blocks, block_length, scan_blocks, scan_some, split_varying
from probjax._numerics.sensing import Gain, Sensors, condition, prepare_sensors
from probjax.lds._series import Series
from probjax.lds._step import Mean, condition_mean, propagate, propagate_mean

# The root has settled when it stays within this many roundings for this many steps. A drift
# any slower than that is below one rounding a step, which the recursion itself cannot follow.
SETTLED_ROUNDINGS = 16
_SETTLED_STEPS = 32


class Steps(NamedTuple):
    """Results for each step; those not asked for are None.

    Attributes:
        means, covs: the filtered beliefs.
        gains: the Kalman gains, zero for missing sensors.
        precisions: the inverse covariances of the innovations, likewise.
        scores: the precisions times the innovations.
        terms: the log density of each step's readings, given the earlier ones.
        whiteners: roots of the precisions, which keep more digits but have no derivative.
    """

    means: Any = None
    covs: Any = None
    gains: Any = None
    precisions: Any = None
    scores: Any = None
    terms: Any = None
    whiteners: Any = None


# The fields that the filter's derivative needs and covers, and those that the smoother needs.
DIFFERENTIABLE = Steps._fields[:-1]
FOR_SMOOTHING = tuple(name for name in Steps._fields if name != "precisions")


class Pass(NamedTuple):
    """`reused` marks the steps that took their gain from an earlier one."""

    steps: Steps
    reused: Bool[Array, " T"]
    log_likelihood: Float[Array, ""]
    last_remainder: Float[Array, " n"]
    last_root: Float[Array, "n+m n"]


class Matrices(NamedTuple):
    sensors: Sensors
    transition: Array
    noise_root: Array


class _Spread(NamedTuple):
    """The part of the filter's state that depends only on which readings were seen."""

    root: Array  # predicted for the next step
    filtered_root: Array
    gain: Gain
    pattern: Array  # the sensors seen and, last, whether there is a cut
    settled: Array


def split_matrices(
    series: Series, extra_noise: Array | None = None
) -> tuple[list[Array], Callable[[list[Array]], Matrices]]:
    """The `Matrices` of a series, as by `split_varying`. `extra_noise` joins the noise's root."""
    sensors = prepare_sensors(series.emission, series.emission_cov)
    root = psd_root(series.transition_cov)
    root = root if extra_noise is None else jnp.concatenate([root, extra_noise], axis=-2)
    matrices = Matrices(sensors, series.transition, root)
    return split_varying(matrices, ((2, 2, 1), 2, 2))


def blocks_of(series: Series) -> Blocks:
    (length, m), n = series.readings.shape, len(series.mean)
    step_bytes = n * (n + m) * series.mean.dtype.itemsize
    return Blocks(length, block_length(length, step_bytes, length // 16))


def restart_if[T](cut: Array | None, start: T, otherwise: T) -> T:
    return otherwise if cut is None else select(cut, start, otherwise)


def forward(series: Series, wanted: tuple[str, ...], complete: bool) -> Pass:
    """Run the filter, keeping the `wanted` fields of `Steps`. `complete` promises no gaps.

    Once the root of a constant model has settled, and for as long as the same sensors are seen,
    whole blocks reuse the last gain and only the mean recurs.
    """
    m, n, dtype = series.readings.shape[1], len(series.mean), series.mean.dtype
    varying, merge = split_matrices(series)
    length, size = blocks_of(series)
    can_settle = not varying and length > size
    prior = Mean(series.mean, series.remainder)

    def block(state: tuple[_Spread, Any, Any], inputs: Any, count: Array) -> tuple[Any, Any]:
        spread, (mean, _), total = state
        varying, readings, drifts, cuts = inputs
        seen = jnp.ones((size, m), bool) if complete else ~jnp.isnan(readings)
        patterns = seen if cuts is None else jnp.column_stack([seen, cuts])

        def finish(spread: _Spread, roots: Array, gains: Gain) -> tuple[Any, Steps]:
            known, model = jnp.where(seen, readings, 0), merge(varying)
            ends, (means, parts) = _track_mean(
                mean, prior, model, gains, (known, drifts, cuts), count
            )
            terms = log_densities(model.sensors, gains, parts, known, means, seen)
            new_total = accumulate(total, jnp.where(jnp.arange(size) < count, terms, 0).sum())
            return (spread, ends, new_total), collect_steps(
                wanted, means, roots, gains, parts, terms
            )

        def recur() -> tuple[Any, Steps]:
            return finish(*_track_spread(spread.root, series.root, merge, varying, patterns, count))

        def reuse() -> tuple[Any, Steps]:
            return finish(spread, spread.filtered_root, spread.gain)

        reused = can_settle and all_in_batch(spread.settled & (patterns == spread.pattern).all())
        state, steps = lax.cond(reused, reuse, recur) if can_settle else recur()
        return state, (steps, jnp.full(size, reused))

    gain = Gain(jnp.zeros((m, m), dtype), jnp.zeros(m, dtype), jnp.zeros((n, m), dtype))
    pattern, zero = jnp.zeros(m + (series.cuts is not None), bool), jnp.zeros((), dtype)
    spread = _Spread(series.root, jnp.zeros((n + m, n), dtype), gain, pattern, jnp.array(False))
    inputs = varying, series.readings, series.drifts, series.cuts
    (spread, (_, last), total), (steps, reused) = scan_blocks(
        block, (spread, (prior, prior), (zero, zero)), inputs, size
    )
    return Pass(steps, reused, corrected(*total), last.remainder, spread.filtered_root)


def recent[T](xs: T, start: Array) -> tuple[T, int]:
    """Enough steps of a block, from `start` on, to tell whether it has settled, and how many."""
    window = min(_SETTLED_STEPS, len(jax.tree.leaves(xs)[0]))
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, window), xs), window


def _track_spread(
    root: Array, prior: Array, merge: Any, varying: list[Array], patterns: Array, count: Array
) -> tuple[_Spread, Array, Gain]:
    """One block's filtered roots and gains."""

    def step(root: Array, inputs: Any) -> tuple[Array, Any]:
        model, pattern = merge(inputs[0]), inputs[1]
        m = len(model.sensors.matrix)
        filtered, gain = condition(root, model.sensors, pattern[:m])
        root = propagate(filtered, model.transition, model.noise_root)
        return restart_if(pattern[m] if len(pattern) > m else None, prior, root), (filtered, gain)

    root, (roots, gains) = scan_some(step, root, (varying, patterns), count)
    last, window = recent(
        (patterns, roots, gains.variances), jnp.maximum(count - _SETTLED_STEPS, 0)
    )
    filtered, gain, pattern = jax.tree.map(lambda x: x[count - 1], (roots, gains, patterns))
    settled = (count >= window) & _has_settled(*last)
    return _Spread(root, filtered, gain, pattern, settled), roots, gains


def _has_settled(patterns: Array, roots: Array, variances: Array) -> Array:
    """Each entry is judged on the scale of its own variable, so units play no part."""
    slack = SETTLED_ROUNDINGS * jnp.finfo(roots.dtype).eps
    deviations = jnp.sqrt((roots[-1] ** 2).sum(0))
    same_roots = (jnp.abs(roots - roots[-1]) <= slack * deviations).all()
    same_variances = (jnp.abs(variances - variances[-1]) <= 2 * slack * variances[-1]).all()
    return (patterns == patterns[-1]).all() & same_roots & same_variances


def _track_mean(
    mean: Mean, prior: Mean, model: Matrices, gains: Gain, data: Any, count: Array
) -> tuple[tuple[Mean, Mean], tuple[Array, Array]]:
    """The next predicted and last filtered mean, and the block's means and unmixed innovations."""
    step, xs = mean_step(prior, model, gains, data)
    return scan_some(step, (mean, mean), xs, count)


def mean_step(prior: Mean, model: Matrices, gains: Gain, data: Any) -> tuple[Callable, Any]:
    """The step that `_track_mean` scans, and its inputs."""
    matrices = model.sensors.matrix, gains.unmix, gains.responses, model.transition
    varying, merge = split_varying(matrices, (2, 2, 2, 2))

    def step(means: tuple[Mean, Mean], inputs: Any) -> tuple[tuple[Mean, Mean], Any]:
        varying, (reading, drift, cut) = inputs
        emission, unmix, responses, transition = merge(varying)
        parts = matvec(unmix, reading - matvec(emission, means[0].value))
        filtered = condition_mean(means[0], responses, parts)
        predicted = restart_if(cut, prior, propagate_mean(filtered, transition, drift))
        return (predicted, filtered), (filtered.value, parts)

    return step, (varying, data)


def log_densities(
    sensors: Sensors, gains: Gain, parts: Array, readings: Array, means: Array, seen: Array
) -> Float[Array, " T"]:
    informative = gains.variances != 0  # True of NaN, so that an overflow shows.
    variances = jnp.where(informative, gains.variances, 1)
    terms = log_density(jnp.square(parts * lax.rsqrt(variances)), jnp.log(variances), 1)
    terms = jnp.where(informative, terms, 0).sum(-1)

    def rule_out_contradictions() -> Array:
        """A reading that was certain has probability 1 or 0."""
        sizes = jnp.abs(readings) + matvec(jnp.abs(sensors.matrix), jnp.abs(means))
        slack = jnp.finfo(terms.dtype).eps ** 0.5 * matvec(jnp.abs(gains.unmix), sizes.max(0))
        return jnp.where((seen & ~informative & (jnp.abs(parts) > slack)).any(-1), -jnp.inf, terms)

    return update_if(sensors.exact.any(), rule_out_contradictions, terms)


def collect_steps(
    wanted: tuple[str, ...], means: Array, roots: Array, gains: Gain, parts: Array, terms: Array
) -> Steps:
    scales = unless_zero(lax.rsqrt, gains.variances)
    whitener = gains.whitener()
    scores = matvec(whitener.mT, parts * scales)
    matrices = {
        "covs": gram(roots),
        "gains": matmul(gains.responses, gains.unmix),
        "precisions": gram(whitener),
        "whiteners": whitener,
    }
    fields = {k: repeated(v, len(means)) for k, v in matrices.items()}
    fields |= {"means": means, "scores": scores, "terms": terms}
    return Steps(**{name: fields[name] for name in wanted})
