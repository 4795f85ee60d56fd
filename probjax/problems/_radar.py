"""A ballistic missile seen by a radar."""

import jax.numpy as jnp
from jax import Array

from probjax.lds import LDS

_GRAVITY = 9.81


def radar(
    *, dt: float | Array = 0.5, radar_std: float | Array = 150.0, buffeting: float | Array = 4.0
) -> LDS:
    """A missile in a vertical plane, launched at about 850 m/s and 45 degrees.

    The state is (range, height, range rate, climb rate), in metres and seconds, and the radar
    reads the first two.

    Args:
        dt: the time between readings.
        radar_std: the standard deviation of each reading.
        buffeting: the variance that random forces add to each velocity in a second.

    >>> radar().emission.shape
    (2, 4)
    """

    def per_axis(matrix: list) -> Array:
        return jnp.kron(jnp.array(matrix, float), jnp.eye(2))

    return LDS(
        initial_mean=jnp.array([0.0, 0.0, 600.0, 600.0]),
        initial_cov=per_axis([[200**2, 0], [0, 30**2]]),
        transition=per_axis([[1, dt], [0, 1]]),
        transition_cov=buffeting * per_axis([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]]),
        emission=per_axis([[1, 0]]),
        emission_cov=per_axis([[radar_std**2]]),
        transition_offset=-_GRAVITY * jnp.array([0, dt**2 / 2, 0, dt]),
    )
