"""The backward pass, parallel in time. For forward use only.

If the adjoint form lost digits at a step, that step and all before it take their results from
whitened coordinates. Both recursions are affine, so their stretches compose.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probjax._core.batching import select, update_if
from probjax._numerics.linalg import diagonal, matmul, matvec
from probjax._numerics.parallel import Operators, parallel_scan
from probjax._numerics.roots import triangular_root
from probjax._numerics.scan import split_varying
from probjax.lds import _whitened
from probjax.lds._adjoint import Adjoint, Stretch, all_adjoints, hindsight
from probjax.lds._backward import CAN_CANCEL, MAX_GROWTH, growth_of
from probjax.lds._parallel_filter import (
    Spread,
    canonical,
    first_steps,
    forward_in_parallel,
    roots_match,
)
from probjax.lds._recursion import FOR_SMOOTHING, Steps, split_matrices
from probjax.lds._results import Hindsight, Request, requested
from probjax.lds._series import Series
from probjax.lds._step import closed_loop
from probjax.lds._whitened import Whitened


class _Stretch(NamedTuple):
    """Going back through some steps multiplies z by `contraction`, and its coupling also by
    `pull`. `offset` is what they make of a z that is zero."""

    contraction: Array
    pull: Array
    offset: Whitened


def smooth_in_parallel(
    series: Series, request: Request, weights: Array | None, lanes: int
) -> tuple[tuple[Hindsight, Array], Array]:
    """As `run_smoother`, and whether the pass is sound."""
    filtered, spreads, is_sound = forward_in_parallel(series, FOR_SMOOTHING, lanes)
    steps, names = filtered.steps, request.each | request.summed
    first, following = all_adjoints(series, steps, lanes)
    fields = hindsight(following, Stretch(series.transition, series.emission, steps, series.cuts))
    fields = {name: fields[name] for name in names - {"terms"}} | {"terms": steps.terms}
    growths = _growths(series, steps, following, fields)
    times = jnp.arange(len(growths))
    is_lossy = times <= jnp.where(growths <= MAX_GROWTH, -1, times).max()
    own = {name: fields[name] for name in names & CAN_CANCEL}

    def redo() -> tuple[dict[str, Array], Array]:
        stable, matched = _in_whitened_coordinates(series, steps.means, spreads, lanes)
        return jax.vmap(select)(is_lossy, {name: stable[name] for name in own}, own), matched

    if own:
        redone, matched = update_if(is_lossy.any(), redo, (own, jnp.array(True)))
        fields, is_sound = fields | redone, is_sound & matched
    result = Hindsight(*requested(request, fields, weights), *first, growths.max())
    is_finite = jnp.isfinite(following.slope.sum() + following.curvature.sum())
    return (result, filtered.log_likelihood), is_sound & is_finite


def _growths(series: Series, steps: Steps, following: Adjoint, fields: dict[str, Array]) -> Array:
    sharpness = jnp.abs(diagonal(following.curvature)).max(0)
    varying, merge = split_varying((series.transition, series.emission), (2, 2))

    def growth(matrices: list[Array], at: Steps, later: Adjoint, fields: Any) -> Array:
        F, H = merge(matrices)
        return growth_of(sharpness, Stretch(F, H, at, None), later, fields, 1)[0]

    return jax.vmap(growth)(varying, steps, following, fields)


def _in_whitened_coordinates(
    series: Series, means: Array, spreads: Spread, lanes: int
) -> tuple[dict[str, Array], Array]:
    """The fields that can cancel, and whether each link ended in the next one's coordinates."""
    (varying, merge), prior = split_matrices(series), _whitened.prior_prediction(series)
    roots, orders = jax.vmap(canonical)(spreads)
    identity = jnp.eye(len(series.mean), dtype=series.mean.dtype)
    zero = Whitened(jnp.zeros_like(series.mean), 0 * identity, 0 * identity)

    def link(earlier: Any, is_first: Array, own: Any) -> _whitened.Link:
        (matrices, mean, root, drift), (own_matrices, own_mean, reading, order) = earlier, own
        state = select(is_first, prior, _whitened.prediction(mean, root, merge(matrices), drift))
        data = reading, None, None
        return _whitened.link_step(state, prior, merge(own_matrices), own_mean, data, order)[1]

    def step(z: Whitened, inputs: Any) -> tuple[Whitened, Any]:
        return _whitened.smooth_step(z, merge(inputs[0]), inputs[1])

    def of(inputs: Any) -> _Stretch:
        model, link = merge(inputs[0]), inputs[1]
        kept = closed_loop(model.transition, link.gain, model.sensors.matrix)
        return _Stretch(link.contraction, kept.T, step(zero, inputs)[0])

    earlier = jax.tree.map(lambda x: jnp.roll(x, 1, 0), (varying, means, roots, series.drifts))
    links = jax.vmap(link)(earlier, first_steps(series), (varying, means, series.readings, orders))
    last, operators = zero._replace(root=identity), Operators(of, _then, _apply)
    (means, fields), _ = parallel_scan(step, last, (varying, links), operators, lanes, reverse=True)
    matched = roots_match(roots, links.root, spreads.scales[:, None])
    return fields._asdict() | {"means": means}, matched


def _apply(z: Whitened, stretch: _Stretch) -> Whitened:
    contraction, pull, offset = stretch
    return Whitened(
        offset.mean + matvec(contraction, z.mean),
        triangular_root(jnp.vstack([matmul(z.root, contraction.T), offset.root]), hot=True),
        offset.coupling + matmul(matmul(pull, z.coupling), contraction.T),
    )


def _then(first: _Stretch, second: _Stretch) -> _Stretch:
    return _Stretch(
        matmul(second.contraction, first.contraction),
        matmul(second.pull, first.pull),
        _apply(first.offset, second),
    )
