"""Reduced-rank extrapolation of an EM that crawls.

A few plain iterations show where the model is heading, and the next tries a leap there. The leap
stands only if the likelihood has not fallen.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from probjax._core.batching import select, update_if
from probjax._numerics.linalg import correlation, diagonal
from probjax._numerics.roots import triangular_root

# Early on the path bends too much to extrapolate.
_PLAIN_ITERS = 20
_PATH_LENGTH = 6
_FIRST_REACH, _REACH_FACTOR = 16, 4
# EM is slow to bring back a variance or a probability, so a leap may shrink it only this far.
LEAST_KEPT = 0.1


class Cycle(NamedTuple):
    """The latest plain iterates, the iterations until the next leap is tried, and how many plain
    steps it may be worth."""

    path: Float[Array, "L P"]
    wait: Array
    reach: Array


def first_cycle(model: Any, like: Array) -> Cycle:
    path = jnp.tile(ravel_pytree(model)[0], (_PATH_LENGTH, 1))
    return Cycle(path, jnp.int32(_PLAIN_ITERS + 1), jnp.full_like(like, _FIRST_REACH))


def advance(
    cycle: Cycle,
    following: Any,
    has_risen: Array,
    scales: Any,
    repair: Callable[[Any, Any], tuple[Any, Array]],
) -> tuple[Cycle, Any, Array]:
    """The next cycle, the model to try next, and whether the one just tried stands.

    `following` is the EM successor of the model just tried.
    """
    (flat, unravel), units = ravel_pytree(following), ravel_pytree(scales)[0]
    has_leapt = cycle.wait == 0
    stands = ~has_leapt | has_risen
    path = select(stands, jnp.vstack([cycle.path[1:], flat]), cycle.path)
    wait = jnp.where(has_leapt, _PATH_LENGTH, cycle.wait - 1)
    reach = cycle.reach * jnp.where(has_leapt & stands, _REACH_FACTOR, 1)
    reach = jnp.where(stands, reach, reach / _REACH_FACTOR)

    def leap() -> tuple[Array, Array]:
        direction, distance = _heading(path, units)

        def along(length: Array) -> tuple[Any, Array]:
            return repair(unravel(flat + length * direction), following)

        length = lax.while_loop(
            lambda x: (x > 1) & ~along(x)[1], lambda x: x / 2, jnp.minimum(distance, reach)
        )
        model = jnp.where(length > 1, ravel_pytree(along(length)[0])[0], flat)
        return model, jnp.fmax(length, _REACH_FACTOR)

    candidate, reach = update_if(wait == 0, leap, (path[-1], reach))
    return Cycle(path, wait, reach), unravel(candidate), stands


def keeps_spread(cov: Float[Array, "... D D"], latest: Float[Array, "... D D"]) -> Array:
    """Whether a leap has left every direction at least `LEAST_KEPT` of its variance."""
    margin = correlation(cov - LEAST_KEPT * latest)[0]
    slack = 4 * cov.shape[-1] * jnp.finfo(cov.dtype).eps
    return (jnp.linalg.eigvalsh(margin) >= -slack).all() & (diagonal(margin) >= 0).all()


def _heading(path: Float[Array, "L P"], units: Array) -> tuple[Array, Array]:
    """The way to the mix of iterates whose steps cancel best: a vector as long as the last step,
    and the distance in such steps."""
    steps = jnp.diff(path, axis=0) / units
    rounding = jnp.finfo(path.dtype).eps * jnp.linalg.norm(path[-1] / units)
    root = triangular_root(jnp.vstack([steps.T, rounding * jnp.eye(len(steps), dtype=path.dtype)]))
    shares = jax.scipy.linalg.cho_solve((root / root[0, 0], False), jnp.ones_like(root[0]))
    way = (shares / shares.sum()) @ (path[1:] - path[-1])
    distance = jnp.linalg.norm(way / units) / jnp.linalg.norm(steps[-1])
    # A fixed point that lies behind is a saddle, which EM is leaving.
    return way * jnp.sign((way / units) @ steps[-1]) / distance, distance
