"""A ballistic missile seen by its range and bearing."""

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from probjax.lds import LDS
from probjax.problems._radar import radar


def range_bearing_radar(
    *,
    station: ArrayLike | tuple[float, float] = (40_000.0, 0.0),
    dt: float | Array = 0.5,
    range_std: float | Array = 50.0,
    bearing_std: float | Array = 0.005,
    buffeting: float | Array = 4.0,
) -> LDS:
    """The missile of `radar`, for `pj.nonlinear` with `angles=(1,)`.

    An observation is the distance from the station, and the angle to the missile in radians:
    0 downrange, pi / 2 overhead, and pi or -pi towards the launch.

    Args:
        station: the radar's place, in the missile's coordinates.
        range_std, bearing_std: the standard deviations of the two readings.
        dt, buffeting: as in `radar`.

    >>> range_bearing_radar(station=(3, 0)).emission(jnp.array([6, 4, 0, 0]))[0].item()
    5.0
    """
    return radar(dt=dt, buffeting=buffeting).replace(
        emission=Partial(_range_and_bearing, jnp.asarray(station, float)),
        emission_cov=jnp.diag(jnp.array([range_std, bearing_std], float) ** 2),
    )


def _range_and_bearing(station: Array, state: Array) -> Array:
    across, up = state[:2] - station
    return jnp.array([jnp.hypot(across, up), jnp.arctan2(up, across)])
