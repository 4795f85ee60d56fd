"""Conditioning a square root of a covariance on linear sensors, by Gram-Schmidt on its columns.

No variance is ever a difference. The result depends only on which sensors are seen.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._numerics.linalg import diagonal, matmul, smallest_variance, unless_zero
from probjax._numerics.roots import orthogonalize, psd_root, triangular_root

# An exact sensor says nothing new once its innovation is down to this many roundings.
_REDUNDANT_ROUNDINGS = 16


class Sensors(NamedTuple):
    """The emission, prepared for `condition`.

    Attributes:
        matrix: the emission matrix.
        noise_root: a square root of the emission covariance.
        exact: whether a sensor has no noise beyond what it shares with earlier ones.
    """

    matrix: Float[Array, "m n"]
    noise_root: Float[Array, "m m"]
    exact: Bool[Array, " m"]


class Gain(NamedTuple):
    """What to do with an innovation, the observation less its prediction.

    Attributes:
        unmix: maps it to independent parts, one for each sensor.
        variances: those of the parts; 0 for a sensor that is missing or says nothing new.
        responses: maps the parts to the change in the mean. The Kalman gain is its product with
            `unmix`, but applying that loses digits when sensors nearly repeat each other.
    """

    unmix: Float[Array, "*T m m"]
    variances: Float[Array, "*T m"]
    responses: Float[Array, "*T n m"]

    def whitener(self) -> Float[Array, "*T m m"]:
        """The map from an innovation to independent unit parts, zero for those that say nothing."""
        return self.unmix * unless_zero(lax.rsqrt, self.variances)[..., None]


def prepare_sensors(matrix: Array, cov: Array) -> Sensors:
    """Either argument may have a time axis."""
    root = psd_root(cov)
    own_noise = diagonal(jnp.vectorize(triangular_root, signature="(m,m)->(m,m)")(root))
    return Sensors(matrix, root, own_noise**2 <= jnp.finfo(cov.dtype).eps * diagonal(cov))


def condition(
    root: Float[Array, "J n"], sensors: Sensors, seen: Bool[Array, " m"], *, hot: bool = True
) -> tuple[Float[Array, "J+m n"], Gain]:
    """The root after the `seen` sensors have been read, and the gain.

    The sensors and the state are columns of one joint root. Taking a seen sensor's column out of
    those after it conditions on that sensor; leaving a column in marginalises it.
    """
    (m, n), dtype = sensors.matrix.shape, root.dtype
    height = len(root) + m
    noise = jnp.vstack([sensors.noise_root, jnp.eye(m, dtype=dtype)])
    signal = jnp.hstack([matmul(root, sensors.matrix.T), root])
    joint = jnp.vstack([signal, jnp.pad(noise, ((0, 0), (0, n)))])

    sizes = (sensors.matrix**2 * (root**2).sum(0)).sum(1) + (sensors.noise_root**2).sum(0)
    rounding = (_REDUNDANT_ROUNDINGS * jnp.finfo(dtype).eps) ** 2 * sizes
    floors = jnp.maximum(jnp.where(sensors.exact, rounding, 0), smallest_variance(dtype))
    floors = jnp.where(seen, floors, jnp.inf)
    pivots, rest, products, variances = orthogonalize(joint, floors, height, hot=hot)
    responses = products[:, m:].T * unless_zero(jnp.reciprocal, variances)
    return rest[:height], Gain(pivots[height:].T, variances, responses)
