"""What one more try of an action may be worth, from the uncertainty about its value."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._numerics.linalg import larger
from probjax.bayes._rewards import Moments
from probjax.bayes._slots import Slots

# The weights of the four parts of the variance, and that of the hope for a reward not yet seen.
_OWN, _POOLED, _NEW_STATE, _NEW_REWARD, _HOPE = 0.01, 0.1, 0.04, 0.25, 6.0
# The prior of a rate of surprises: so many of them, in so much exposure.
_SURPRISES, _EXPOSURE = 0.05, 0.3
_LEAST_NOVELTY = 0.5
_STEPS_PER_PAIR, _EAGERNESS = 4, 1.5


def bonus(
    slots: Slots,
    observed: Moments,
    arrivals: Float[Array, "A S"],
    values: Float[Array, " S"],
    is_visited: Bool[Array, " S"],
    max_reward: Array,
    steps_per_pair: Array,
) -> Float[Array, "A S"]:
    """For the actions that were tried, n times each, with `steps_per_pair` still to be spent:

    eagerness (sqrt(variance / (n (n + 1))) + hope / (1 + n / (novelty + 1/2)))

    The variance is that of reward + next value. A few tries cannot show it, so most of it is
    borrowed from all actions: their pooled variance; `novelty`, the rate at which a repeat has
    brought a new state, times the variance of value across states; and that rate for rewards, times
    the squared room below `max_reward`. In a world without noise all of this vanishes.

    Hope lasts while no reward has come up to `max_reward`, and is spread over the transitions seen.
    """
    count, mean, squares, largest = (
        x.T for x in (observed.count, observed.mean, observed.squares, observed.largest)
    )
    # In this unit no square overflows.
    unit = jnp.abs(values).max() + jnp.abs(max_reward) + jnp.abs(mean).max()
    unit = jnp.where(unit > 0, unit, 1)
    mean, largest, max_reward, values = (x / unit for x in (mean, largest, max_reward, values))
    squares, values = squares / unit / unit, lax.optimization_barrier(values)
    n = lax.optimization_barrier(larger(jnp.minimum(count, arrivals), jnp.ones_like(count)))
    is_tried = (count > 0) & (arrivals > 0)
    ahead = slots.total(jnp.multiply, values) / jnp.maximum(arrivals, 1)
    ahead = lax.optimization_barrier(ahead)
    squares += slots.total(lambda counts, value: counts * (value - ahead) ** 2, values)
    squares = lax.optimization_barrier(squares)
    successors = slots.total(lambda counts, _: (counts > 0).astype(n.dtype), values)

    # Of n tries, about log n have the chance of a surprise that the first repeat has.
    terms = jnp.log(n), successors, is_tried, observed.squares.T > 0, squares / n, 1 - 1 / n
    exposure, edges, tried, noisy, pooled, freedom = (x.sum(dtype=n.dtype) for x in terms)
    novelty = (edges - tried + _SURPRISES) / (exposure + _EXPOSURE)
    noisiness = (noisy + _SURPRISES) / (exposure + _EXPOSURE)
    pooled /= jnp.maximum(freedom, 0.5)
    weights = is_visited / jnp.maximum(is_visited.sum(dtype=n.dtype), 1)
    across = (weights * (values - (weights * values).sum()) ** 2).sum()
    variance = _OWN * squares + _POOLED * pooled + _NEW_STATE * novelty * across
    variance += _NEW_REWARD * noisiness * (max_reward - mean) ** 2
    shortfall = jnp.maximum(max_reward - jnp.where(is_tried, largest, -jnp.inf).max(), 0)
    hope = jnp.where(tried > 0, _HOPE * shortfall / (1 + edges), 0)
    eagerness = unit * jnp.log1p(steps_per_pair / _STEPS_PER_PAIR) ** _EAGERNESS
    return eagerness * (
        jnp.sqrt(variance / (n * (n + 1))) + hope / (1 + n / (novelty + _LEAST_NOVELTY))
    )
