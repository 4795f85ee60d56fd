"""The forward pass, parallel in time, in square roots.

Composed operators only supply the roots that the lanes start from. Every result comes from the
ordinary Kalman step, and the pass is sound if each lane ends where the next one started.
For forward use only.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._core.batching import all_in_batch, select
from probjax._numerics.compensated import two_sum
from probjax._numerics.linalg import matmul, unless_zero
from probjax._numerics.parallel import Operators, before_each, parallel_scan, propagated
from probjax._numerics.roots import pivot_order, split_in_order, triangular_root
from probjax._numerics.sensing import Gain, Sensors, condition
from probjax.lds._recursion import (
    Matrices,
    Pass,
    collect_steps,
    log_densities,
    mean_step,
    split_matrices,
)
from probjax.lds._series import Series
from probjax.lds._step import Mean, propagate

# Roots match if they are within this many roundings. Most models stay under 30; powers of an
# ill-conditioned transition, across a long gap, do not.
_AGREEMENT_ROUNDINGS = 256
_MAX_CORRECTIONS = 6


class Spread(NamedTuple):
    """A filtered root, and the size on which each of its columns is rounded."""

    root: Float[Array, "*T n+m n"]
    scales: Float[Array, "*T n"]


class _Stretch(NamedTuple):
    """What some steps do, given the state s before them and their readings.

    Attributes:
        matrix, root: the state after them is matrix @ s, a constant, and noise with this root.
        sensors: their readings say as much about s as these sensors would, with unit noise.
    """

    matrix: Float[Array, "n n"]
    root: Float[Array, "n n"]
    sensors: Float[Array, "n n"]


def forward_in_parallel(
    series: Series, wanted: tuple[str, ...], lanes: int
) -> tuple[Pass, Spread, Array]:
    """As `forward`, with each step's filtered root, and whether the pass is sound."""
    varying, merge = split_matrices(series)
    model, seen = merge(varying), ~jnp.isnan(series.readings)
    known = jnp.where(seen, series.readings, 0)
    (spreads, gains, deviations), joined = _track_spread(series, varying, merge, seen, lanes)
    (last, means, parts), settled = _track_mean(series, model, gains, known, deviations, lanes)
    terms = log_densities(model.sensors, gains, parts, known, means, seen)
    steps = collect_steps(wanted, means, spreads.root, gains, parts, terms)
    result = Pass(steps, jnp.zeros(len(seen), bool), terms.sum(), last, spreads.root[-1])
    return result, spreads, joined & settled


def first_steps(series: Series) -> Bool[Array, " T"]:
    """The steps that start from the prior."""
    cuts = jnp.zeros(len(series.readings), bool) if series.cuts is None else series.cuts
    return before_each(jnp.array(True), cuts)


def canonical(spread: Spread) -> tuple[Float[Array, "n n"], Array]:
    """A square root that rounding in `spread` hardly changes, and the order of its pivots."""
    order = pivot_order(spread.root * unless_zero(jnp.reciprocal, spread.scales))
    return split_in_order(spread.root, order)[0], order


def roots_match(a: Array, b: Array, scales: Array) -> Array:
    return (jnp.abs(a - b) <= _AGREEMENT_ROUNDINGS * jnp.finfo(a.dtype).eps * scales).all()


def _track_spread(
    series: Series, varying: list[Array], merge: Any, seen: Array, lanes: int
) -> tuple[tuple[Spread, Gain, Array], Array]:
    """Each step's filtered root, gain and predicted deviations, and whether the lanes joined."""
    (_, m), n = seen.shape, len(series.mean)

    def unpack(inputs: Any) -> tuple[Array, Array, Sensors, Array]:
        """A step starts with the move that leads to it. To a first step, nothing leads."""
        earlier, own, is_first, seen = inputs
        move = merge(earlier).transition, merge(earlier).noise_root
        F, noise_root = select(is_first, (jnp.zeros_like(series.root), series.root), move)
        return F, noise_root, merge(own).sensors, seen

    def step(spread: Spread, inputs: Any) -> tuple[Spread, Any]:
        F, noise_root, sensors, seen = unpack(inputs)
        predicted = propagate(spread.root, F, noise_root)
        root, gain = condition(predicted, sensors, seen)
        deviations = _deviations(predicted)
        # What an exact sensor leaves of a variable is the rounding of its prediction.
        spread = Spread(root, jnp.where(sensors.exact.any(), deviations, _deviations(root)))
        return spread, (spread, gain, deviations)

    def extend(stretch: _Stretch, inputs: Any) -> _Stretch:
        F, noise_root, sensors, seen = unpack(inputs)
        predicted = jnp.vstack([matmul(stretch.root, F.T), noise_root])
        matrix, root, whitened = _read(matmul(F, stretch.matrix), predicted, sensors, seen)
        return _Stretch(matrix, *_triangular_roots(root, jnp.vstack([whitened, stretch.sensors])))

    def apply(start: Spread, stretch: _Stretch) -> Spread:
        return start._replace(root=jnp.pad(stretch.root, ((0, m), (0, 0))))

    def agree(end: Spread, start: Spread) -> Array:
        root, order = canonical(end)
        return roots_match(root, split_in_order(start.root, order)[0], end.scales)

    xs = [jnp.roll(x, 1, 0) for x in varying], varying, first_steps(series), seen
    start = Spread(jnp.zeros((n + m, n), series.root.dtype), jnp.zeros_like(series.mean))
    zeros = jnp.zeros_like(series.root)
    of = functools.partial(extend, _Stretch(jnp.eye(n, dtype=zeros.dtype), zeros, zeros))
    return parallel_scan(step, start, xs, Operators(of, _then, apply, agree, extend), lanes)


def _then(first: _Stretch, second: _Stretch) -> _Stretch:
    identity = jnp.eye(len(first.root), dtype=first.root.dtype)
    everywhere = jnp.ones(len(identity), bool)
    sensors = Sensors(second.sensors, identity, ~everywhere)
    matrix, root, whitened = _read(first.matrix, first.root, sensors, everywhere)
    root = jnp.vstack([matmul(root, second.matrix.T), second.root])
    roots = _triangular_roots(root, jnp.vstack([whitened, first.sensors]))
    return _Stretch(matmul(second.matrix, matrix), *roots)


def _read(matrix: Array, root: Array, sensors: Sensors, seen: Array) -> tuple[Array, Array, Array]:
    """Read `sensors` on matrix @ s + noise: the new matrix and root, and the sensors on s."""
    root, gain = condition(root, sensors, seen)
    parts = matmul(gain.unmix, matmul(sensors.matrix, matrix))
    whitened = parts * unless_zero(lax.rsqrt, gain.variances)[:, None]
    return matrix - matmul(gain.responses, parts), root, whitened


def _triangular_roots(tall: Array, short: Array) -> Array:
    """Both at once, which halves the launches."""
    both = jnp.stack([tall, jnp.pad(short, ((0, len(tall) - len(short)), (0, 0)))])
    return jax.vmap(lambda root: triangular_root(root, hot=True))(both)


def _deviations(root: Array) -> Array:
    return jnp.sqrt((root**2).sum(0))


def _track_mean(
    series: Series, model: Matrices, gains: Gain, known: Array, deviations: Array, lanes: int
) -> tuple[tuple[Array, Array, Array], Array]:
    """The last remainder, the filtered means and the unmixed innovations; and whether they settled.

    A guess at all the predicted means is corrected by what the ordinary step makes of it, so
    that large means keep the digits that they do in the sequential pass.
    """
    prior, eps = Mean(series.mean, series.remainder), jnp.finfo(series.mean.dtype).eps
    step, xs = mean_step(prior, model, gains, (known, series.drifts, series.cuts))
    everywhere = jax.jit(jax.vmap(lambda mean, inputs: step((mean, mean), inputs)))
    F, H = model.transition, model.sensors.matrix
    matrices = series.uncut(F - matmul(matmul(F, gains.responses), matmul(gains.unmix, H)))

    def correct(state: tuple[Mean, Array, Array]) -> tuple[Mean, Array, Array]:
        guess, turn, _ = state
        wanted = before_each(prior, everywhere(guess, xs)[0][0])
        residuals = (wanted.value - guess.value) + (wanted.remainder - guess.remainder)
        changes = propagated(matrices, residuals, lanes)
        guess = Mean(*two_sum(guess.value, guess.remainder + changes))
        # What a correction leaves is a small share of it.
        small = eps ** (1 / 3) * deviations + 16 * eps * jnp.abs(guess.value).max(0)
        return guess, turn + 1, (turn > 0) & (jnp.abs(changes) <= small).all()

    guess = jax.tree.map(lambda x: jnp.broadcast_to(x, deviations.shape), prior)
    guess, _, settled = lax.while_loop(
        lambda state: ~all_in_batch(state[2]) & (state[1] < _MAX_CORRECTIONS),
        correct,
        (guess, jnp.int32(0), jnp.array(False)),
    )
    (_, filtered), (means, parts) = everywhere(guess, xs)
    return (filtered.remainder[-1], means, parts), settled
