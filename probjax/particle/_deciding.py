"""Expected utilities, by running every particle on under each candidate action."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray, Shaped

from probjax._core import checks
from probjax._core.arguments import FRACTION, one_of
from probjax._core.kernel import kernel, raise_unless
from probjax._numerics.compensated import accumulate, corrected
from probjax._numerics.scan import entry
from probjax.particle import _arguments
from probjax.particle._backward import NUM_ISLANDS, draw_trajectories
from probjax.particle._closures import opening_closures
from probjax.particle._estimates import estimate
from probjax.particle._forward import Problem, believe
from probjax.particle._results import Utilities
from probjax.particle._world import State, World, as_float, call, draw_next, particle_keys, scalar

UtilityOf = Literal["state", "step", "future", "trajectory"]

_DECISION = _arguments.HISTORY | {
    "utility": _arguments.FUNCTION,
    "actions": _arguments.ACTIONS_BETWEEN,
    "candidates": _arguments.CANDIDATES,
    "utility_of": one_of("state", "step", "future", "trajectory"),
    "policy": _arguments.FUNCTION,
    "horizon": _arguments.HORIZON,
    "discount": FRACTION,
}


@opening_closures
@kernel(**_DECISION)
def expected_utility(
    key: PRNGKeyArray,
    world: World,
    utility: Callable[..., Array],
    observations: Shaped[Array, "T ..."],
    actions: Shaped[Array, "T-1 ..."] | tuple[()] = (),
    *,
    candidates: Shaped[Array, "A ..."] | int,
    utility_of: UtilityOf = "state",
    policy: Callable[..., Array] | None = None,
    horizon: int = 1,
    discount: float = 1.0,
    num_particles: int = 10_000,
    resample_below: float = 0.5,
) -> Utilities:
    """The expected utility of each candidate for the action that follows the last observation.

    Args:
        candidates: the actions to compare, or a number A for the actions 0 to A - 1.
        utility_of: what `utility` takes. With "state" it is `utility(next_state)`, and with "step"
            `utility(state, action, next_state)`; both are summed over `horizon` steps, the first
            undiscounted. With "future" it takes the `horizon` states to come, and with
            "trajectory" all T + `horizon` states.
        policy: `(key, observation) -> action`, which acts after the first step.

    >>> score = lambda y, state: jax.scipy.stats.norm.logpdf(y, state)
    >>> world = World(jax.random.normal, lambda key, state, push: state + push, score)
    >>> result = expected_utility(
    ...     jax.random.key(0), world, lambda state: -(state**2), [2.0], candidates=[-1.0, 0.0]
    ... )
    >>> [round(mean, 1) for mean in result.mean.tolist()]
    [-0.5, -1.5]
    """
    if horizon > 1 and (policy is None or world.emission is None):
        raise ValueError("a horizon above 1 needs a policy, and a world with an emission")
    if utility_of in ("future", "trajectory"):
        raise_unless(
            jnp.equal(discount, 1), f"discount must be 1 for a utility of the {utility_of}"
        )
    dtype = jnp.result_type(actions, candidates)
    candidates = jnp.asarray(candidates, dtype)
    # With a candidate at the end there is always an action, to learn the type of a state from.
    taken = jnp.asarray(actions, dtype).reshape(-1, *candidates.shape[1:])
    taken = jnp.concatenate([taken, candidates[:1]])
    problem = Problem(world, observations, taken, resample_below)
    past_key, future_key = jax.random.split(key)
    if utility_of == "trajectory":
        past, weights, sizes = draw_trajectories(past_key, problem, num_particles)
        size, num_islands = sizes.min(), NUM_ISLANDS
    else:
        belief = believe(past_key, problem, num_particles, None)
        past, weights = (
            jax.tree.map(lambda x: x[None], belief.cloud.particles),
            belief.cloud.weights,
        )
        size, num_islands = belief.effective_sample_size[-1], None

    times = len(observations) - 1 + jnp.arange(horizon, dtype=jnp.int32)
    plan = _Plan(world, utility, utility_of, policy, as_float(jnp.asarray(discount)), times)
    # Every candidate meets the same random numbers, which sharpens their differences.
    keys = particle_keys(future_key, len(weights))
    outcomes = jax.checkpoint(lambda action: jax.vmap(plan.run, (0, 1, None))(keys, past, action))
    return Utilities(*_compare(lax.map(outcomes, candidates), weights, num_islands), size)


@opening_closures
@kernel(**_DECISION)
def best_action(
    key: PRNGKeyArray,
    world: World,
    utility: Callable[..., Array],
    observations: Shaped[Array, "T ..."],
    actions: Shaped[Array, "T-1 ..."] | tuple[()] = (),
    *,
    candidates: Shaped[Array, "A ..."] | int,
    utility_of: UtilityOf = "state",
    policy: Callable[..., Array] | None = None,
    horizon: int = 1,
    discount: float = 1.0,
    num_particles: int = 10_000,
    resample_below: float = 0.5,
) -> Shaped[Array, "..."]:
    """The candidate with the greatest `expected_utility`, which takes the same arguments.

    >>> score = lambda y, state: jax.scipy.stats.norm.logpdf(y, state)
    >>> world = World(jax.random.normal, lambda key, state, push: state + push, score)
    >>> pushes, utility = jnp.linspace(-2, 2, 9), lambda state: -(state**2)
    >>> best_action(jax.random.key(0), world, utility, [2.0], candidates=pushes).item()
    -1.0
    """
    utilities = inspect.unwrap(expected_utility)(**locals())
    return jnp.asarray(candidates)[utilities.mean.argmax()]


def _compare(
    values: Float[Array, "A N"], weights: Float[Array, " N"], num_islands: int | None
) -> tuple[Float[Array, " A"], Float[Array, " A"], Float[Array, " A"]]:
    """The means, their standard errors, and those of their distances from the largest."""
    # One infinite value settles a mean, and is kept out of the derivatives of the others.
    is_finite = jnp.isfinite(values)
    extremes = lax.stop_gradient(jnp.where(is_finite | (weights == 0), 0, values).sum(1))
    is_nan = jnp.isnan(extremes)
    raise_unless(~is_nan.any(), "the utility of candidates[{}] is NaN", is_nan.argmax())
    values, is_settled = jnp.where(is_finite, values, 0), extremes != 0
    mean, _, error, _ = estimate(values.T, weights, num_islands)
    mean = jnp.where(is_settled, extremes, mean)
    gap_error = estimate((values[mean.argmax()] - values).T, weights, num_islands).standard_error
    return mean, jnp.where(is_settled, 0, error), jnp.where(is_settled, 0, gap_error)


class _Plan(NamedTuple):
    """What happens after the first action, and what it is worth. The actions fall at `times`."""

    world: World
    utility: Callable[..., Array]
    utility_of: UtilityOf
    policy: Callable[..., Array] | None
    discount: Float[Array, ""]
    times: Array

    def run(self, key: PRNGKeyArray, past: State, first_action: Array) -> Float[Array, ""]:
        """The utility of one draw of the future, from the last of the states in `past`."""
        is_sum, horizon = self.utility_of in ("state", "step"), len(self.times)

        def step(carry: Any, time: Array) -> tuple[Any, State]:
            state, total, factor = carry
            action, move_key = first_action, key
            if horizon > 1:
                action, move_key = self._act(jax.random.fold_in(key, time), state, action, time)
            following = draw_next(self.world, move_key, state, action, time)
            if not is_sum:
                return (following, total, factor), following
            inputs = (following,) if self.utility_of == "state" else (state, action, following)
            gain = scalar("utility", self.utility, time, *inputs)
            return (
                following,
                accumulate(total, _scaled(factor, gain)),
                factor * self.discount,
            ), None

        zero = jnp.zeros_like(self.discount)
        start = entry(past, len(jax.tree.leaves(past)[0]) - 1), (zero, zero), zero + 1
        (_, total, _), states = lax.scan(step, start, self.times)
        if is_sum:
            return corrected(*total)
        if self.utility_of == "trajectory":
            states = jax.tree.map(lambda *parts: jnp.concatenate(parts), past, states)
        return scalar("utility", self.utility, self.times[0], states)

    def _act(
        self, key: PRNGKeyArray, state: State, first_action: Array, time: Array
    ) -> tuple[Array, PRNGKeyArray]:
        """The action at `time`, and a key for the move."""
        emission_key, policy_key, move_key = particle_keys(key, 3)

        def follow_policy() -> Array:
            observation = call("world.emission", self.world.emission, time, emission_key, state)
            action = call("policy", self.policy, time, policy_key, observation)
            action = checks.with_shape("the result of policy", action, "...", first_action.shape)
            if action.dtype.kind == "f" and first_action.dtype.kind != "f":
                raise ValueError("policy returns floats, so candidates must be floats too")
            return action.astype(first_action.dtype)

        return lax.cond(time > self.times[0], follow_policy, lambda: first_action), move_key


def _scaled(factor: Array, gain: Array) -> Array:
    """factor * gain, with no NaN in the value or the derivative where the gain is infinite."""
    is_infinite = jnp.isinf(gain)
    return jnp.where(is_infinite & (factor > 0), gain, factor * jnp.where(is_infinite, 0, gain))
