"""Expected utility by sampling, for any function of the whole trajectory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import Argument, Static, count
from probjax._core.kernel import full_precision, kernel
from probjax._core.pytree import Pytree
from probjax._numerics.linalg import unless_zero
from probjax._numerics.program import trace
from probjax.decision._arguments import HISTORY_BEFORE_CHOICE, as_symbols
from probjax.decision._sampling import future_sampler, in_groups, past_sampler
from probjax.decision._world import World, transitions_at


class Estimate(Pytree):
    """The sampled expected utility of each action, and its standard error."""

    mean: Float[Array, " A"]
    standard_error: Float[Array, " A"]


class _Utility(NamedTuple):
    """A user's function as its program, and the arrays that it closes over with their types."""

    program: Static
    dtypes: Static
    closure: list[Array]

    def __call__(self, states: Array) -> Array:
        # A kernel gives all its floats one type, which may not be the one that was traced.
        pairs = zip(self.closure, self.dtypes.value, strict=True)
        closure = [x if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs]
        return self.program.value(states, closure)[0]


def estimate_utility(
    key: PRNGKeyArray,
    world: World,
    utility_fn: Callable[[Int[Array, " t+horizon"]], Any],
    observations: Int[Array, " t"],
    actions: Int[Array, " t-1"] | tuple[int, ...] = (),
    *,
    policy: Float[Array, "*T O A"] | None = None,
    horizon: int = 1,
    num_samples: int = 10_000,
) -> Estimate:
    """Like `expected_utility`, for `utility_fn(states)`: a JAX function of the whole trajectory.

    All actions are tried on the same random numbers, so their differences are known better than
    the standard errors suggest. Derivatives reach what `utility_fn` closes over, but not the draws.

    >>> stay_or_flip = World([1, 0], [[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [[1, 0], [0, 1]])
    >>> estimate_utility(jax.random.key(0), stay_or_flip, lambda states: states.max(), [0])
    Estimate(mean=[0., 1.], standard_error=[0., 0.])
    """
    length = max(np.size(as_symbols("observations", observations)), 1)
    utility = _opened(utility_fn, length + count(1).convert("horizon", horizon).value)
    return _estimate(key, world, utility, observations, actions, policy, horizon, num_samples)


@full_precision
def _opened(utility_fn: Callable[[Array], Any], length: int) -> _Utility:
    """Traced on every call, so that it is never stale. Equal programs share their compilation."""
    if not callable(utility_fn):
        raise TypeError(
            f"utility_fn must be a function of the states, not {type(utility_fn).__name__}: "
            "expected_utility takes a table"
        )

    def scalar(states: Array) -> Array:
        value = jnp.asarray(utility_fn(states))
        return checks.with_shape("utility_fn(states)", value, "", ())

    try:
        program, closure = trace(scalar, np.zeros(length, np.int32))  # pyright: ignore
    except jax.errors.JAXTypeError as error:
        error.add_note("utility_fn is traced: use jnp.where for if, and jnp.asarray(table)[states]")
        raise
    return _Utility(Static(program), Static(tuple(x.dtype for x in closure)), closure)


@kernel(
    utility=Argument(lambda _, utility: utility),
    horizon=count(1),
    num_samples=count(2),
    **HISTORY_BEFORE_CHOICE,
)
def _estimate(
    key: PRNGKeyArray,
    world: World,
    utility: _Utility,
    observations: Array,
    actions: Any,
    policy: Array | None = None,
    horizon: int = 1,
    num_samples: int = 2,
) -> Estimate:
    length = len(observations)
    moves = transitions_at(world, length - 1).swapaxes(0, 1)
    draw_past = past_sampler(world, observations, actions)
    draw_rest = future_sampler(world, policy, length, horizon)

    def draw(uniforms: Array) -> Array:
        past = draw_past(uniforms[:length])

        def utilities(move: Array) -> Array:
            return jax.vmap(utility, 1)(draw_rest(past, move, uniforms[length:]))

        return lax.map(utilities, lax.stop_gradient(moves)).T.astype(moves.dtype)

    return _summary(in_groups(draw, key, world, length + horizon, num_samples))


def _summary(draws: Float[Array, "N A"]) -> Estimate:
    """In units of the largest deviation from one draw, so that no sum or square loses range."""
    origin = lax.stop_gradient(jnp.where(jnp.isfinite(draws[0]), draws[0], 0))
    unit = lax.stop_gradient(jnp.abs(draws - origin).max(0))
    unit = jnp.where((unit > 0) & (unit < jnp.inf), unit, 1)
    scaled = (draws - origin) / unit
    variance = scaled.var(0, ddof=1) / len(draws)
    error = jnp.where(jnp.isnan(variance), jnp.nan, unless_zero(jnp.sqrt, variance))
    return Estimate(origin + unit * scaled.mean(0), unit * error)
