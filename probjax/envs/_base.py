"""What an environment is, and what the built-in ones share."""

import abc
import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, count, instance_of
from probjax._core.arrays import as_array, as_indices
from probjax._core.kernel import kernel
from probjax._core.pytree import STATIC, Model, Pytree
from probjax._numerics.words import draw_words

Outcome = tuple[Any, Any, Float[Array, ""], Bool[Array, ""], Bool[Array, ""]]


class Env(Pytree, abc.ABC):
    """A world to act in. A subclass is a frozen dataclass whose fields are its parameters.

    Any pytree with `reset` and `step` will do as well. Agents also read these attributes, where
    they exist:

    Attributes:
        num_actions: the number of actions, if they are indices.
        action_bounds: the lowest and the highest action, if they are arrays. They may be infinite.
        action_scale: the size of a typical action, used where the bounds are infinite.
        num_observations: the number of observations, if they are indices.
        allowed: `allowed[observation, action]`, false for an action that must not be taken.
        max_steps: the step at which `step` truncates an episode.
        discount: the default discount of agents.
        is_lost: `is_lost(state)`, true where the state has run so far away that an agent with a
            network should cut its training episode short.

    >>> class Coin(Env):
    ...     bias: float
    ...     num_actions = 2
    ...
    ...     def reset(self, key):
    ...         return 0, ()
    ...
    ...     def step(self, key, state, action):
    ...         won = action == jax.random.bernoulli(key, self.bias)
    ...         return 0, state, 1.0 * won, True, False
    >>> float(Coin(1.0).step(jax.random.key(0), (), 1)[2])
    1.0
    """

    @abc.abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[Any, Any]:
        """The first observation and state of an episode."""

    @abc.abstractmethod
    def step(self, key: PRNGKeyArray, state: Any, action: Any) -> Outcome:
        """The next observation and state, the reward, and whether the episode has come to its
        end (terminated) or was cut short (truncated). It does not reset itself."""


class State(Pytree):
    """The state of a built-in environment: its own `value`, and the steps taken so far.

    >>> from probjax.envs import Pendulum
    >>> hanging = State([jnp.pi, 0], 199)
    >>> _, state, _, _, truncated = Pendulum().step(jax.random.key(0), hanging, 0)
    >>> int(state.time), bool(truncated)
    (200, True)
    """

    value: Any
    time: Int[Array, ""]


def _check_state(name: str, state: State, arguments: Arguments) -> State:
    env = arguments["self"]
    like = jax.eval_shape(env.start, jnp.zeros(env.num_words[0], jnp.uint32))[1].value

    def check(part: Array, like: Any) -> Array:
        part = checks.with_shape(f"{name}.value", part, "as from reset", like.shape)
        if like.dtype == jnp.int32:
            return as_indices(f"{name}.value", part)
        return part.astype(like.dtype)

    value = jax.tree.map(check, state.value, like)
    env.check_state(f"{name}.value", value)
    return State(value, checks.with_shape(f"{name}.time", state.time, "", ()))


def _convert_state(name: str, state: Any) -> State:
    state = instance_of(State)(name, state)
    value = state.value
    value = value if isinstance(value, Pytree) else as_array(f"{name}.value", value)
    return State(value, as_indices(f"{name}.time", state.time))


def _check_action(name: str, action: Array, arguments: Arguments) -> Array:
    env = arguments["self"]
    if getattr(env, "num_actions", None) is None:
        low = env.action_bounds[0]
        checks.require_finite(name, action)
        return checks.with_shape(name, action, "k", low.shape).astype(low.dtype)
    action = as_indices(name, checks.with_shape(name, action, "", ()))
    checks.require_indices(name, action, 0, env.num_actions)
    if getattr(env, "allowed", None) is not None:
        flag = env.allowed[arguments["state"].value, action]
        checks.require(name, "be allowed", jnp.asarray, flag, explain=lambda: "it is forbidden")
    return action


def _convert_limit(name: str, max_steps: Any) -> Any:
    return None if max_steps is None else count(1).convert(name, max_steps)


ACTION = Argument(as_array, _check_action)
LIMIT = Argument(_convert_limit)
_SELF = Argument(lambda _, env: env, lambda _, env, __: env.checked("env"))


class BuiltIn(Env, Model):
    """An environment stated in terms of random words, so that agents can draw them in bulk.

    A subclass gives `num_words`, for a start and for a move, and `_start` and `_move`, which
    leave the time limit to this class.
    """

    max_steps: int | None = dataclasses.field(default=None, kw_only=True, metadata=STATIC)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_steps is not None:
            limit = count(1).convert("max_steps", self.max_steps).value
            object.__setattr__(self, "max_steps", limit)

    @property
    @abc.abstractmethod
    def num_words(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def _start(self, words: Array) -> tuple[Array, Any]:
        """The observation, and the state's value."""

    @abc.abstractmethod
    def _move(self, words: Array, value: Any, action: Array) -> tuple[Array, Any, Array, Array]:
        """The observation, the state's value, the reward, and whether the episode has ended."""

    def checked(self, name: str) -> Self:
        """This environment, after the checks that are cheap enough for every step."""
        return self

    def check_state(self, name: str, value: Any) -> None:
        checks.require_finite(name, value)

    def start(self, words: Array) -> tuple[Array, State]:
        """`reset`, unchecked."""
        observation, value = self._start(words)
        return observation, State(value, jnp.int32(0))

    def move(self, words: Array, state: State, action: Array) -> Outcome:
        """`step`, unchecked."""
        observation, value, reward, terminated = self._move(words, state.value, action)
        time = state.time + 1
        truncated = jnp.array(False) if self.max_steps is None else time >= self.max_steps
        return observation, State(value, time), reward, terminated, truncated

    @kernel(self=_SELF)
    def reset(self, key: PRNGKeyArray) -> tuple[Array, State]:
        return self.start(draw_words(key, self.num_words[0]))

    @kernel(self=_SELF, state=Argument(_convert_state, _check_state), action=ACTION)
    def step(self, key: PRNGKeyArray, state: State, action: Any) -> Outcome:
        return self.move(draw_words(key, self.num_words[1]), state, action)
