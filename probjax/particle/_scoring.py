"""The log-likelihood of an observation that may have gaps."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._core import checks
from probjax._core.arrays import is_missing
from probjax._core.kernel import raise_unless
from probjax._numerics.linalg import sum_last
from probjax.particle._world import State, World, call, result_like

_NAME = "world.log_likelihood"


def score(
    world: World, particles: State, observation: Array, seen: Bool[Array, "..."], time: Array
) -> Float[Array, " N"]:
    """For each particle, the log-likelihood of the coordinates that were `seen`."""

    def terms_of(state: State) -> Array:
        terms = call(_NAME, world.log_likelihood, time, observation, state)
        if jnp.size(terms) == 1:
            return jnp.where(seen.any(), terms, 0).reshape(1)
        if jnp.shape(terms) != seen.shape:
            wanted = f"(), or that of an observation, {seen.shape}"
            raise checks.shape_error(f"the result of {_NAME}", terms, wanted)
        return jnp.where(seen, terms, 0).reshape(-1)

    return sum_last(lambda terms: terms, jax.vmap(terms_of)(particles))


def refuse_partial_gaps(world: World, observations: Array, state: State) -> None:
    """A coordinate cannot be taken out of a log-likelihood that comes as one number."""
    if result_like(_NAME, world.log_likelihood, observations[0], state).size == 1:
        missing = is_missing(observations).reshape(len(observations), -1)
        is_partial = missing.any(1) & ~missing.all(1)
        raise_unless(
            ~is_partial.any(),
            f"observations[{{}}] is partly missing, so {_NAME} must return one term for each "
            "coordinate, not their sum",
            is_partial.argmax(),
        )


def filled(observations: Array) -> tuple[Array, Bool[Array, "T ..."]]:
    """Each gap filled by a value seen at another step, which the world can score without NaN."""
    seen = ~is_missing(observations)
    example = jnp.take_along_axis(observations, seen.argmax(0)[None], 0)
    spare = 1 if jnp.issubdtype(observations.dtype, jnp.floating) else 0
    example = lax.stop_gradient(jnp.where(seen.any(0), example, spare))
    return jnp.where(seen, observations, example), seen
