"""Any environment, as the agents see it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax._core import checks
from probjax._core.arguments import FRACTION, Argument, Arguments, count
from probjax._core.arrays import as_indices
from probjax._core.parted import Parted
from probjax._numerics.words import as_key
from probjax.envs._base import BuiltIn, Outcome
from probjax.envs._tabular import Tabular

_USUAL_DISCOUNT = 0.99
UNSOUND = (
    "a step is at fault: the policy must take allowed actions in range, and env must return "
    "finite rewards and observations in range"
)


class Simulator:
    """An environment driven by random words: `num_words` for a start, and for a move."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.gives_up = False
        # A subclass may have changed what the public methods do.
        self.is_trusted = all(
            getattr(type(env), name, None) is getattr(BuiltIn, name) for name in ("reset", "step")
        )
        self.num_words: tuple[int, int] = env.num_words if self.is_trusted else (2, 2)
        self.num_observations = _size(env, "num_observations")
        self.num_actions = _size(env, "num_actions")
        self.allowed: Array | None = getattr(env, "allowed", None)
        if self.allowed is not None:
            shape = self.table_shape("env.allowed")
            self.allowed = checks.with_shape(
                "env.allowed", jnp.asarray(self.allowed, bool), "observations, actions", shape
            )
            # Nothing is done at the end of a game, so any action will do there.
            self.allowed |= ~self.allowed.any(1, keepdims=True)
        self.terminal = env.terminal if isinstance(env, Tabular) else jnp.array(False)

    def start(self, words: Array) -> tuple[Any, Any]:
        if self.is_trusted:
            return self.env.start(words)
        observation, state = _parts(self.env.reset(as_key(words)), "reset", "observation, state")
        return jax.tree.map(jnp.asarray, (self._observed(observation), state))

    def move(self, words: Array, state: Any, action: Any) -> Outcome:
        """If it `gives_up`, an episode that is lost counts as truncated."""
        seen, state, reward, terminated, truncated = self._move(words, state, action)
        if self.gives_up and hasattr(self.env, "is_lost"):
            truncated |= self.env.is_lost(state)
        return seen, state, reward, terminated, truncated

    def _move(self, words: Array, state: Any, action: Any) -> Outcome:
        if self.is_trusted:
            return self.env.move(words, state, action)
        names = "observation, state, reward, terminated, truncated"
        outcome = _parts(self.env.step(as_key(words), state, action), "step", names)
        reward, terminated, truncated = (
            _scalar(f"env.step's {name}", value)
            for name, value in zip(names.split(", ")[2:], outcome[2:], strict=True)
        )
        flags = terminated.astype(bool), truncated.astype(bool)
        return self._observed(outcome[0]), outcome[1], reward, *flags

    def _observed(self, observation: Any) -> Any:
        if self.num_observations is None:
            return observation
        return as_index("an observation that is an index", observation)

    @functools.cached_property
    def _start_like(self) -> tuple[Any, Any]:
        return jax.eval_shape(self.start, jax.ShapeDtypeStruct(self.num_words[:1], jnp.uint32))

    @property
    def observation_like(self) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._start_like[0])

    def require_own(self, name: str, walkers: Any, batch: tuple[int, ...] = ()) -> None:
        """Refuse the walkers of a run to resume, if this environment cannot move them."""
        own = self._start_like
        given, structure = jax.tree.flatten((walkers.observation, walkers.state))
        shapes = [batch + x.shape for x in jax.tree.leaves(own)]
        if structure != jax.tree.structure(own) or [x.shape for x in given] != shapes:
            raise ValueError(f"{name} is a run in another kind of environment than env")

    def require_observations(self, user: str) -> int:
        if self.num_observations is None:
            raise ValueError(
                f"{user} needs observations that are indices, but env has no num_observations"
            )
        return self.num_observations

    def require_actions(self, user: str) -> int:
        if self.num_actions is None:
            raise ValueError(f"{user} needs discrete actions, but env has no num_actions")
        return self.num_actions

    def table_shape(self, user: str) -> tuple[int, int]:
        return self.require_observations(user), self.require_actions(user)

    @property
    def num_outputs(self) -> int:
        """Of a policy's network."""
        return self.num_actions or self.action_range(float)[0].size

    def action_range(self, dtype: Any) -> tuple[Array, Array, Array]:
        """The lowest and highest continuous action, and the size of a typical one."""
        bounds = getattr(self.env, "action_bounds", None)
        if bounds is None:
            raise ValueError("env must describe its actions, by num_actions or action_bounds")
        scale = getattr(self.env, "action_scale", 1)
        low, high, scale = jnp.broadcast_arrays(*(jnp.asarray(x, dtype) for x in (*bounds, scale)))
        return low, high, scale

    def is_sound(self, step: Any) -> Array:
        """Whether each step of a `Trajectory` is within the environment's own description."""
        sound = jnp.isfinite(step.rewards)
        indices = step.observations, step.next_observations, step.actions
        sizes = self.num_observations, self.num_observations, self.num_actions
        for index, size in zip(indices, sizes, strict=True):
            if size is not None:
                sound &= (index >= 0) & (index < size)
        if self.allowed is not None:
            sound &= self.allowed[step.observations, step.actions]
        return sound


def _size(env: Any, name: str) -> int | None:
    size = getattr(env, name, None)
    return None if size is None else count(1).convert(f"env.{name}", size).value


def _parts(result: Any, method: str, names: str) -> tuple:
    if not isinstance(result, tuple | list) or len(result) != names.count(",") + 1:
        raise ValueError(f"env.{method} must return ({names}); for gymnax, use envs.from_gymnax")
    return tuple(result)


def _scalar(name: str, value: Any) -> Array:
    if jnp.size(value) != 1:
        raise checks.shape_error(name, value, "(), a scalar")
    return jnp.reshape(jnp.asarray(value), ())


def as_index(name: str, value: Any) -> Array:
    return jnp.asarray(as_indices(name, _scalar(name, value)))


def _convert_env(name: str, env: Any) -> Parted:
    if isinstance(env, type) or not (hasattr(env, "reset") and hasattr(env, "step")):
        raise TypeError(
            f"{name} must be an environment, such as envs.CartPole() or "
            f"envs.from_mdp(model, initial), not {getattr(env, '__name__', type(env).__name__)}"
        )
    if hasattr(env, "default_params"):
        raise TypeError(f"{name} is a gymnax environment: pass envs.from_gymnax(env, params)")
    parted = Parted.of(env)
    if any(leaf is env for leaf in parted.others):
        raise TypeError(f"{name} must be a pytree: derive {type(env).__name__} from envs.Env")
    return parted


def _check_env(name: str, parted: Parted, _: Arguments) -> Any:
    env = parted.whole()
    return env.checked(name) if isinstance(env, BuiltIn) else env


def _own_discount(given: Arguments) -> Any:
    discount = getattr(given["env"], "discount", None)
    return _USUAL_DISCOUNT if discount is None or callable(discount) else discount


ENV = Argument(_convert_env, _check_env)
DISCOUNT = FRACTION._replace(infer=_own_discount)
