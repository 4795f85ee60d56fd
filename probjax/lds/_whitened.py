"""The smoother in whitened coordinates, for the steps where the adjoint form would cancel.

A filtered state is its mean plus root' z, where z is standard normal. Carrying the previous z
through the Kalman step, as extra columns of the root, gives

    previous z = shift + contraction z + leftover' noise.

Going back through that is stable whatever the model, and no variance is a difference.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from probjax._numerics.linalg import gram, matmul, matvec
from probjax._numerics.roots import psd_root, split_in_order, split_root, triangular_root
from probjax._numerics.sensing import Gain, condition
from probjax.lds._adjoint import Spreads, sensor_coupling
from probjax.lds._recursion import Matrices, restart_if
from probjax.lds._series import Series


class Prediction(NamedTuple):
    """A predicted state. The first n rows of `root` are its dependence on the previous z."""

    mean: Float[Array, " n"]
    root: Float[Array, "J n"]


class Update(NamedTuple):
    """A step's filtered mean, its gain, and the independent parts of its innovation."""

    mean: Float[Array, " n"]
    gain: Gain
    parts: Float[Array, " m"]


class Link(NamedTuple):
    """A step's filtered root, the terms of the formula above, the Kalman gains of the state and
    of the previous z, and the update."""

    root: Float[Array, "n n"]
    shift: Float[Array, " n"]
    contraction: Float[Array, "n n"]
    leftover: Float[Array, "J+m n"]
    gain: Float[Array, "n m"]
    previous_gain: Float[Array, "n m"]
    update: Update


class Whitened(NamedTuple):
    """z given all the readings, and the move's coupling (see `Spreads`) with z."""

    mean: Float[Array, " n"]
    root: Float[Array, "n n"]
    coupling: Float[Array, "n n"]


def prior_prediction(series: Series) -> Prediction:
    return Prediction(series.mean, jnp.vstack([jnp.zeros_like(series.root), series.root]))


def prediction(mean: Array, root: Array, model: Matrices, drift: Array | None) -> Prediction:
    mean = matvec(model.transition, mean)
    root = jnp.vstack([matmul(root, model.transition.T), model.noise_root])
    return Prediction(mean if drift is None else mean + drift, root)


def link_step(
    state: Prediction,
    prior: Prediction,
    model: Matrices,
    mean: Array | None,
    data: Any,
    order: Array | None = None,
) -> tuple[Prediction, Link]:
    """The filtered `mean`, if it is at hand, is more accurate than the one found here.
    `order` is that of the filtered root's pivots."""
    reading, drift, cut = data
    n, seen = len(state.mean), ~jnp.isnan(reading)
    joint = jnp.hstack([state.root, jnp.eye(len(state.root), n, dtype=state.root.dtype)])
    sensors = model.sensors._replace(matrix=jnp.pad(model.sensors.matrix, ((0, 0), (0, n))))
    joint, gain = condition(joint, sensors, seen, hot=False)
    rows, leftover = split_root(joint, n) if order is None else split_in_order(joint, order)
    innovation = jnp.where(seen, reading, 0) - matvec(model.sensors.matrix, state.mean)
    parts = matvec(gain.unmix, innovation)
    changes = matvec(gain.responses, parts)
    mean = state.mean + changes[:n] if mean is None else mean
    update = Update(mean, gain._replace(responses=gain.responses[:n]), parts)
    gains = matmul(gain.responses, gain.unmix)
    link = Link(rows[:, :n], changes[n:], rows[:, n:].T, leftover, gains[:n], gains[n:], update)
    return restart_if(cut, prior, prediction(mean, link.root, model, drift)), link


def from_adjoint(slope: Array, curvature: Array, root: Array, F: Array) -> Whitened:
    """z of a state with filtered `root`, from the adjoint of the next state."""
    moved = matmul(root, F.T)
    coupling = matmul(curvature, moved.T)
    cov = jnp.eye(len(root), dtype=root.dtype) - matmul(moved, coupling)
    return Whitened(matvec(moved, slope), psd_root(cov), coupling)


def smooth_step(z: Whitened, model: Matrices, link: Link) -> tuple[Whitened, tuple[Array, Spreads]]:
    """The previous z, this step's smoothed mean, and those of its `Spreads` that can cancel."""
    F, H = model.transition, model.sensors.matrix
    move_coupling = matmul(z.coupling, link.root)
    spreads = Spreads(
        covs=gram(matmul(z.root, link.root)),
        move_couplings=move_coupling,
        sensor_couplings=sensor_coupling(link.gain, F, move_coupling),
    )
    pulled = matmul(matmul(F.T, z.coupling), link.contraction.T)
    previous = Whitened(
        link.shift + matvec(link.contraction, z.mean),
        triangular_root(jnp.vstack([matmul(z.root, link.contraction.T), link.leftover])),
        pulled + matmul(H.T, link.previous_gain.T - matmul(link.gain.T, pulled)),
    )
    return previous, (link.update.mean + matvec(link.root.T, z.mean), spreads)
