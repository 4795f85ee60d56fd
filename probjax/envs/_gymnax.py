"""gymnax's environments, reached through their methods alone: the package is never imported."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from probjax._core.arguments import AS_GIVEN
from probjax._core.arrays import default_float, is_traced
from probjax._core.kernel import kernel
from probjax._core.pytree import STATIC
from probjax.envs._base import ACTION, Env, Outcome
from probjax.envs._unreset import step_without_reset, time_limit


class Gymnax(Env):
    """A gymnax environment and its parameters. `from_gymnax` makes it."""

    source: Any = dataclasses.field(metadata=STATIC)
    params: Any
    strict: bool = dataclasses.field(metadata=STATIC)
    num_actions: int | None = dataclasses.field(metadata=STATIC)
    num_observations: int | None = dataclasses.field(metadata=STATIC)
    # Static, so that it is still known where the parameters are traced.
    max_steps: int | None = dataclasses.field(default=None, init=False, metadata=STATIC)

    def __post_init__(self) -> None:
        limit = time_limit(self.params)
        limits = [] if limit is None or is_traced(limit) else np.unique(limit)
        known = len(limits) == 1 and np.isfinite(limits[0])
        object.__setattr__(self, "max_steps", int(np.ceil(limits[0])) if known else None)

    @property
    def action_bounds(self) -> tuple[Array, Array] | None:
        if self.num_actions is not None:
            return None
        space = self.source.action_space(self.params)
        low, high = (
            jnp.broadcast_to(jnp.asarray(bound, default_float()), space.shape or (1,))
            for bound in (space.low, space.high)
        )
        return low, high

    @kernel(self=AS_GIVEN)
    def reset(self, key: PRNGKeyArray) -> tuple[Any, Any]:
        return _cast(self.source.reset(key, self.params), self._types())

    @kernel(self=AS_GIVEN, state=AS_GIVEN, action=ACTION)
    def step(self, key: PRNGKeyArray, state: Any, action: Any) -> Outcome:
        types = self._types()
        observation, state, reward, *flags = self._step(key, _cast(state, types[1]), action)
        reward = jnp.asarray(reward, jnp.result_type(reward, float)).reshape(())
        terminated, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in flags)
        return *_cast((observation, state), types), reward, terminated, truncated

    def _step(self, key: PRNGKeyArray, state: Any, action: Array) -> Outcome:
        space = _space(self.source, "action_space", self.params)
        if self.num_actions is None:
            action = action.reshape(space.shape)
        else:
            # gymnax mixes actions with its own integers, by operations that do not promote.
            action = action.astype(jax.dtypes.canonicalize_dtype(getattr(space, "dtype", int)))
        return step_without_reset(self.source, self.strict, key, state, action, self.params)[:5]

    def _either(self) -> tuple[Any, Any]:
        key, bounds = jax.random.key(0), self.action_bounds
        first = jax.tree.map(jnp.asarray, tuple(self.source.reset(key, self.params)))
        later = self._step(key, first[1], jnp.int32(0) if bounds is None else bounds[0])[:2]
        return jax.tree.map(lambda a, b: jnp.where(True, a, b), first, later)

    def _types(self) -> tuple[Any, Any]:
        """Types that hold the observation and the state both after a reset and after a step."""
        return jax.eval_shape(Gymnax._either, self)


def _cast(tree: Any, types: Any) -> Any:
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), tree, types)


def from_gymnax(env: Any, params: Any = None, *, strict: bool = True) -> Gymnax:
    """A gymnax environment, or a wrapper of one, whose `step` returns five values or six.

    Unlike gymnax's, the result does not reset itself, shows the last observation of an episode, and
    tells the time limit `params.max_steps_in_episode` from an ending.

    Args:
        params: by default `env.default_params`. They are the leaves of the result.
        strict: refuse an object that hides the last observation, by having no `step_env` and no
            `info["final_observation"]`. If false, the one before a time limit is found with the
            limit lifted, and the one after an ending is whatever `step` returns.

    >>> class Count:
    ...     num_actions = 1
    ...
    ...     def reset(self, key, params):
    ...         return 0, 0
    ...
    ...     def step(self, key, state, action, params):
    ...         count, done = (state + 1) % 2, state == 1
    ...         return count, count, 1.0, done, {"final_observation": state + 1}
    >>> observation, _, _, terminated, _ = from_gymnax(Count()).step(jax.random.key(0), 1, 0)
    >>> int(observation), bool(terminated)
    (2, True)
    """
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise TypeError(f"env must have reset and step, but its type is {type(env).__name__}")
    params = getattr(env, "default_params", None) if params is None else params
    actions, observations = (_space(env, f"{of}_space", params) for of in ("action", "observation"))
    num_actions = getattr(env, "num_actions", None) if actions is None else _size(actions)
    if num_actions is None and not hasattr(actions, "low"):
        raise ValueError(f"env.action_space must be Discrete or a Box, but is {actions!r}")
    adapted = Gymnax(env, params, bool(strict), num_actions, _size(observations))
    # What cannot be adapted fails here, rather than deep inside an agent.
    adapted._types()
    return adapted


def _space(env: Any, name: str, params: Any) -> Any:
    try:
        return getattr(env, name)(params) if hasattr(env, name) else None
    except NotImplementedError:
        return None


def _size(space: Any) -> int | None:
    return int(space.n) if hasattr(space, "n") else None
