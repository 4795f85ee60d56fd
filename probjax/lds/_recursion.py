"""The forward pass of the Kalman filter, in blocks of steps. `_tangents` differentiates it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._core.batching import all_in_batch, update_if
from probjax._numerics.compensated import corrected, two_sum
from probjax._numerics.gaussian import log_density
from probjax._numerics.linalg import gram, matmul, matvec
from probjax._numerics.roots import psd_root
from probjax._numerics.scan import block_length, scan_blocks, scan_some, split_varying
from probjax.lds._step import (
    Gain,
    Mean,
    Sensors,
    condition,
    condition_mean,
    prepare_sensors,
    propagate,
    propagate_mean,
)

# The root has settled when it stays within this many roundings for this many steps. A drift
# any slower than that is below one rounding a step, which the recursion itself cannot follow.
_SETTLED_ROUNDINGS = 16
_SETTLED_STEPS = 32


class Series(NamedTuple):
    """A filtering problem with its offsets folded in. The four matrices may have a time axis.

    Attributes:
        remainder, root: as in `Belief`. Derivatives go through `mean` and `cov` alone.
        readings: the observations less the emission offset, NaN where missing.
        drifts: what controls and offsets add to the next state, if anything.
    """

    mean: Float[Array, " n"]
    remainder: Float[Array, " n"]
    cov: Float[Array, "n n"]
    root: Float[Array, "n n"]
    transition: Float[Array, "*T n n"]
    transition_cov: Float[Array, "*T n n"]
    emission: Float[Array, "*T m n"]
    emission_cov: Float[Array, "*T m m"]
    readings: Float[Array, "T m"]
    drifts: Float[Array, "T n"] | None


class Steps(NamedTuple):
    """Results for each step; those not asked for are None.

    Attributes:
        means, covs: the filtered beliefs.
        gains: the Kalman gains, zero for missing sensors.
        precisions: the inverse covariances of the innovations, likewise.
        scores: the precisions times the innovations.
    """

    means: Any = None
    covs: Any = None
    gains: Any = None
    precisions: Any = None
    scores: Any = None


class Pass(NamedTuple):
    steps: Steps
    log_likelihood: Float[Array, ""]
    last_remainder: Float[Array, " n"]
    last_root: Float[Array, "n+m n"]


class _Matrices(NamedTuple):
    sensors: Sensors
    transition: Array
    noise_root: Array


class _Spread(NamedTuple):
    """The part of the filter's state that depends only on which readings were seen."""

    root: Array  # predicted for the next step
    filtered_root: Array
    gain: Gain
    seen: Array
    settled: Array


def forward(series: Series, wanted: tuple[str, ...], complete: bool) -> Pass:
    """Run the filter, keeping the `wanted` fields of `Steps`. `complete` promises no gaps.

    Once the root of a constant model has settled, and for as long as the same sensors are seen,
    whole blocks reuse the last gain and only the mean recurs.
    """
    (length, m), n, dtype = series.readings.shape, len(series.mean), series.mean.dtype
    sensors = prepare_sensors(series.emission, series.emission_cov)
    matrices = _Matrices(sensors, series.transition, psd_root(series.transition_cov))
    varying, merge = split_varying(matrices, ((2, 2, 1), 2, 2))
    size = block_length(length, n * (n + m) * dtype.itemsize, length // 16)
    can_settle = not varying and length > size

    def block(state: tuple[_Spread, Any, Any], inputs: Any, count: Array) -> tuple[Any, Steps]:
        spread, (mean, _), (total, error) = state
        varying, readings, drifts = inputs
        seen = jnp.ones((size, m), bool) if complete else ~jnp.isnan(readings)

        def finish(spread: _Spread, roots: Array, gains: Gain) -> tuple[Any, Steps]:
            known, model = jnp.where(seen, readings, 0), merge(varying)
            ends, (means, parts) = _track_mean(mean, model, gains, known, drifts, count)
            terms = _log_densities(model.sensors, gains, parts, known, means, seen)
            new_total, new_error = two_sum(
                total, jnp.where(jnp.arange(size) < count, terms, 0).sum()
            )
            steps = _collect(wanted, means, roots, gains, parts)
            return (spread, ends, (new_total, error + new_error)), steps

        def recur() -> tuple[Any, Steps]:
            return finish(*_track_spread(spread.root, merge, varying, seen, count))

        def reuse() -> tuple[Any, Steps]:
            return finish(spread, spread.filtered_root, spread.gain)

        if not can_settle:
            return recur()
        return lax.cond(all_in_batch(spread.settled & (seen == spread.seen).all()), reuse, recur)

    gain = Gain(jnp.zeros((m, m), dtype), jnp.zeros(m, dtype), jnp.zeros((n, m), dtype))
    no, zero = jnp.array(False), jnp.zeros((), dtype)
    spread = _Spread(series.root, jnp.zeros((n + m, n), dtype), gain, jnp.zeros(m, bool), no)
    mean = Mean(series.mean, series.remainder)
    (spread, (_, last), sums), steps = scan_blocks(
        block, (spread, (mean, mean), (zero, zero)), (varying, series.readings, series.drifts), size
    )
    return Pass(steps, corrected(*sums), last.remainder, spread.filtered_root)


def _track_spread(
    root: Array, merge: Any, varying: list[Array], seen: Array, count: Array
) -> tuple[_Spread, Array, Gain]:
    """One block's filtered roots and gains."""

    def step(root: Array, inputs: Any) -> tuple[Array, Any]:
        model = merge(inputs[0])
        filtered, gain = condition(root, model.sensors, inputs[1])
        return propagate(filtered, model.transition, model.noise_root), (filtered, gain)

    root, (roots, gains) = scan_some(step, root, (varying, seen), count)
    window = min(_SETTLED_STEPS, len(seen))
    recent = [
        lax.dynamic_slice_in_dim(x, jnp.maximum(count - window, 0), window)
        for x in (seen, roots, gains.variances)
    ]
    filtered, gain, last_seen = jax.tree.map(lambda x: x[count - 1], (roots, gains, seen))
    settled = (count >= window) & _has_settled(*recent)
    return _Spread(root, filtered, gain, last_seen, settled), roots, gains


def _has_settled(seen: Array, roots: Array, variances: Array) -> Array:
    """Each entry is judged on the scale of its own variable, so units play no part."""
    slack = _SETTLED_ROUNDINGS * jnp.finfo(roots.dtype).eps
    deviations = jnp.sqrt((roots[-1] ** 2).sum(0))
    same_roots = (jnp.abs(roots - roots[-1]) <= slack * deviations).all()
    same_variances = (jnp.abs(variances - variances[-1]) <= 2 * slack * variances[-1]).all()
    return (seen == seen[-1]).all() & same_roots & same_variances


def _track_mean(
    mean: Mean, model: _Matrices, gains: Gain, readings: Array, drifts: Array | None, count: Array
) -> tuple[tuple[Mean, Mean], tuple[Array, Array]]:
    """The next predicted and last filtered mean, and the block's means and unmixed innovations."""
    matrices = model.sensors.matrix, gains.unmix, gains.responses, model.transition
    varying, merge = split_varying(matrices, (2, 2, 2, 2))

    def step(means: tuple[Mean, Mean], inputs: Any) -> tuple[tuple[Mean, Mean], Any]:
        varying, reading, drift = inputs
        emission, unmix, responses, transition = merge(varying)
        parts = matvec(unmix, reading - matvec(emission, means[0].value))
        filtered = condition_mean(means[0], responses, parts)
        return (propagate_mean(filtered, transition, drift), filtered), (filtered.value, parts)

    return scan_some(step, (mean, mean), (varying, readings, drifts), count)


def _log_densities(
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


def _collect(
    wanted: tuple[str, ...], means: Array, roots: Array, gains: Gain, parts: Array
) -> Steps:
    scales = jnp.where(gains.variances > 0, lax.rsqrt(gains.variances), 0)
    whitener = gains.unmix * scales[..., None]
    scores = matvec(whitener.mT, parts * scales)
    matrices = {
        "covs": gram(roots),
        "gains": matmul(gains.responses, gains.unmix),
        "precisions": gram(whitener),
    }
    fields = {k: jnp.broadcast_to(v, (len(means), *v.shape[-2:])) for k, v in matrices.items()}
    fields |= {"means": means, "scores": scores}
    return Steps(**{name: fields[name] for name in wanted})
