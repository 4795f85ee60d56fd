"""The M-step: regress each noise on its inputs, and move what they explain into the model."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probjax._numerics.linalg import correlation, diagonal, gram, smallest_variance, symmetrize
from probjax._numerics.roots import psd_root, split_root, triangular_root
from probjax.lds._expectation import Regression, Statistics
from probjax.lds._model import LDS, varying_fields

# For each regression: its noise's covariance, and the fields that multiply its inputs, in order.
EQUATIONS = {
    "start": ("initial_cov", ("initial_mean",)),
    "moves": ("transition_cov", ("transition_offset", "transition", "control")),
    "sensors": ("emission_cov", ("emission_offset", "emission")),
}
FIELDS = tuple(name for cov, factors in EQUATIONS.values() for name in (*factors, cov))

# The sums are trusted to this many roundings, and a state to this many of its own size.
_SUM_ROUNDINGS, _STATE_ROUNDINGS = 8, 100
# A correlation matrix whose smallest eigenvalue is under this many roundings is about to collapse.
_COLLAPSED_ROUNDINGS = 100


def learnable(model: LDS, names: Iterable[str] | None) -> tuple[LDS, frozenset[str]]:
    """The fields to learn, by default all those given, and `model` with zeros for new offsets."""
    given = (name for name in FIELDS if getattr(model, name) is not None)
    learn = frozenset(given if names is None else names)
    if "control" in learn and model.control is None:
        raise ValueError("learn names 'control', but model.control is None: give it a start")
    varying = varying_fields(model)
    for cov, factors in EQUATIONS.values():
        for name in sorted(learn & {cov, *factors}):
            if name in varying or cov in varying:
                cause = "it" if name in varying else f"model.{cov}"
                raise ValueError(
                    f"EM cannot learn model.{name}, because {cause} varies with time. Leave it out"
                    " of learn, or fit the parameters behind it with probjax.maximize"
                )
    sizes = {"transition_offset": model.transition.shape, "emission_offset": model.emission.shape}
    new = [name for name in sizes if name in learn and getattr(model, name) is None]
    zeros = {name: jnp.zeros(sizes[name][-2], model.initial_mean.dtype) for name in new}
    return model.replace(**zeros), learn


def maximize(
    model: LDS, stats: Statistics, centre: Array, learn: frozenset[str], given: LDS
) -> dict[str, Any]:
    """The new fields to `learn`, from statistics about `centre`. EM began at `given`."""
    fields = {name: getattr(model, name) for name in sorted(learn)}
    for equation, (cov, factors) in EQUATIONS.items():
        if not learn & {cov, *factors}:
            continue
        regression = getattr(stats, equation)
        if regression is None:
            raise ValueError(f"stats.{equation} is None: it came from a model whose {cov} varies")
        size, n = len(regression.inputs), len(centre)
        spans = dict(zip(factors, np.split(np.arange(size), [1, 1 + n]), strict=False))
        spans = {name: span for name, span in spans.items() if name in learn and len(span)}
        explained = jnp.zeros_like(regression.squares)
        if spans:
            columns = np.concatenate(list(spans.values()))
            changes, explained = _least_squares(regression, centre, columns)
            for name, span in spans.items():
                fields[name] += changes[:, np.isin(columns, span)].reshape(fields[name].shape)
        if cov in learn:
            # A noise's squares were found by subtracting from its covariance; the start's were not.
            source = jnp.zeros_like(explained) if equation == "start" else fields[cov]
            sizes = _squared_sizes(model, regression, centre, equation)
            learned = _residual_cov(regression, explained, source, sizes, getattr(given, cov))
            fields[cov] = jnp.where(regression.inputs[0, 0] > 0, learned, fields[cov])
    return fields


def _least_squares(regression: Regression, centre: Array, columns: Any) -> tuple[Array, Array]:
    """The coefficients of some uncentred inputs, and the sum of squares that they explain.

    Inputs that rounding cannot tell apart are damped. That shortens the step along them, which
    neither lowers the likelihood nor moves the fixed point.
    """
    size, eps = len(regression.inputs), jnp.finfo(centre.dtype).eps
    origin = jnp.pad(centre, (1, max(size - 1 - len(centre), 0)))[:size]
    damping = _SUM_ROUNDINGS * eps * diagonal(regression.inputs)
    damping += (_STATE_ROUNDINGS * eps * origin) ** 2 * regression.inputs[0, 0]
    damping = jnp.diag(jnp.sqrt(jnp.where(damping > 0, damping, 1)))
    root = triangular_root(jnp.vstack([psd_root(regression.inputs), damping]))
    targets = jax.scipy.linalg.solve_triangular(root, regression.cross.T, trans="T")
    # Moving the origin in the root, not in the products, keeps the spread about a large mean.
    design = (root + root[:, :1] * origin)[:, columns]
    rows, _ = split_root(jnp.hstack([design, targets]), len(columns))
    triangle, fitted = jnp.split(rows, [len(columns)], axis=1)
    return jax.scipy.linalg.solve_triangular(triangle, fitted).T, gram(fitted)


def _squared_sizes(model: LDS, regression: Regression, centre: Array, equation: str) -> Array:
    """The mean square of the terms that predict each output, whose rounding it inherits."""
    if equation == "start":
        return model.initial_mean**2
    offset, matrix = (getattr(model, name) for name in EQUATIONS[equation][1][:2])
    moments = diagonal(regression.inputs)
    states = centre**2 + moments[1 : 1 + len(centre)] / jnp.where(moments[0] > 0, moments[0], 1)
    sizes = matrix**2 @ states + (0 if offset is None else offset**2)
    return sizes.reshape(-1, sizes.shape[-1]).max(0)


def _residual_cov(
    regression: Regression, explained: Array, source: Array, sizes: Array, given: Array
) -> Array:
    """It is held above its rounding errors, since EM could never leave a singular one."""
    count, eps = regression.inputs[0, 0], jnp.finfo(sizes.dtype).eps
    divisor = jnp.where(count > 0, count, 1)
    cov = symmetrize(regression.squares - explained) / divisor
    fixed, given, cancelled, sizes = lax.stop_gradient(
        (cov, given, explained / divisor + source, sizes)
    )
    # Lifting single variances would widen a covariance that was given as singular.
    correlations, deviations = correlation(given)
    smallest = jnp.linalg.eigvalsh(correlations + jnp.diag(deviations == 0))[0]
    least = _COLLAPSED_ROUNDINGS * eps * jnp.abs(diagonal(fixed)) + eps**2 * sizes
    least = jnp.maximum(least, smallest_variance(cov.dtype) / eps)
    can_lift = (deviations > 0) & (smallest > _COLLAPSED_ROUNDINGS * eps / 4)
    floor = _SUM_ROUNDINGS * eps * cancelled + jnp.diag(jnp.where(can_lift, least, 0))

    deviations = jnp.sqrt(diagonal(cancelled + floor) + jnp.abs(diagonal(fixed)))
    scales = jnp.outer(deviations, deviations)
    values, vectors = jnp.linalg.eigh((fixed - floor) / jnp.where(scales > 0, scales, 1))
    return cov + symmetrize((vectors * jnp.maximum(-values, 0)) @ vectors.T) * scales
