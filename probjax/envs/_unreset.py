"""Taking a step of a gymnax environment without the reset that its `step` adds."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probjax._core.batching import select

_LIMIT = "max_steps_in_episode"


class Step(NamedTuple):
    """`has_flags` says whether the environment's own `step` returns six values, or five."""

    observation: Any
    state: Any
    reward: Array
    terminated: Array
    truncated: Array
    info: Mapping[str, Any]
    has_flags: bool


def step_without_reset(env: Any, strict: bool, *inputs: Any) -> Step:
    """`inputs` are those of gymnax's `step`: the key, the state, the action and the parameters."""
    # These look at the class, for a wrapper would hand out the methods of what it wraps.
    steps = sum("step" in vars(cls) for cls in type(env).__mro__)
    if hasattr(type(env), "step_env") and steps == 1:
        return _by_step_env(env, *inputs)
    return _through_wrapper(env, strict, *inputs) or _by_step(env, strict, *inputs)


def time_limit(params: Any) -> Any:
    return _field(params, _LIMIT)


def _by_step_env(env: Any, key: Array, state: Any, action: Array, params: Any) -> Step:
    public = env.step(key, state, action, params)
    # With the key that gymnax's `step` passes on, the same keys give the same episode.
    inputs = jax.random.split(key)[0], state, action
    outputs = env.step_env(*inputs, params)
    if len(outputs) == 5 and len(public) == 6:
        outputs = *outputs[:4], public[4], outputs[4]

    def ends(lifted: Any) -> Array:
        observation, _, _, done, _ = env.step_env(*inputs, lifted)
        # If the dynamics read the limit, that was another step, so judge the state that was
        # reached. This cannot be the rule, because some states store `done`, time limit and all.
        if hasattr(env, "is_terminal"):
            with contextlib.suppress(NotImplementedError):
                judged = env.is_terminal(outputs[1], lifted) >= env.is_terminal(outputs[1], params)
                same = jax.tree.leaves(jax.tree.map(jnp.array_equal, observation, outputs[0]))
                return jnp.where(jnp.array(same).all(), done, judged)
        return done

    return _read(outputs, ends, state, params)._replace(has_flags=len(public) == 6)


class _StandIn:
    """Takes the place of a wrapped environment, and notes what the wrapper asks of it."""

    def __init__(self, env: Any, strict: bool) -> None:
        self._inner, self._strict, self._asked = env, strict, set()

    def __getattr__(self, name: str) -> Any:
        self._asked.add(name)
        return getattr(self._inner, name)

    def step(self, key: Array, state: Any, action: Array, params: Any = None) -> tuple:
        self._asked.add("step")
        params = getattr(self._inner, "default_params", None) if params is None else params
        step = step_without_reset(self._inner, self._strict, key, state, action, params)
        flags = {"terminated": step.terminated, "truncated": step.truncated}
        info = {**step.info, **flags, "final_observation": step.observation}
        if step.has_flags:
            return *step[:5], info
        return *step[:3], jnp.logical_or(step.terminated, step.truncated), info


def _through_wrapper(env: Any, strict: bool, *inputs: Any) -> Step | None:
    """Run a copy of a wrapper around a stand-in, so that it also treats the last observation.

    None if `env` wraps nothing, or resets by itself.
    """
    fields = getattr(env, "__dict__", {})
    names = [name for name, x in fields.items() if hasattr(x, "step") and hasattr(x, "reset")]
    if len(names) != 1:
        return None
    copy, inner = object.__new__(type(env)), _StandIn(fields[names[0]], strict)
    vars(copy).update(fields, **{names[0]: inner})
    outputs = copy.step(*inputs)
    if inner._asked & {"step", "reset", "reset_env"} != {"step"}:
        return None
    return _read(outputs, lambda lifted: copy.step(*inputs[:3], lifted)[3], inputs[1], inputs[3])


def _by_step(env: Any, strict: bool, key: Array, state: Any, action: Array, params: Any) -> Step:
    def again(lifted: Any) -> tuple:
        return env.step(key, state, action, lifted)

    step = _read(again(params), lambda lifted: again(lifted)[3], state, params)
    observation, following = step.observation, state
    if time_limit(params) is not None:
        unreset = again(_lifted(params, state))
        observation = select(step.truncated, unreset[0], observation)
        following = unreset[1]
    if "final_observation" in step.info:
        done = jnp.logical_or(step.terminated, step.truncated)
        final = step.info["final_observation"]
        if jax.tree.map(jnp.shape, final) != jax.tree.map(jnp.shape, observation):
            raise ValueError(
                'env.step must give info["final_observation"] the observation\'s shape'
            )
        observation = select(done, final, observation)
    elif strict:
        raise ValueError(
            f"env hides the last observation of an episode: {type(env).__name__}.step may reset, "
            'and is more than a call of step_env. Return it as info["final_observation"], or pass '
            "strict=False to accept the observation that step returns after an ending"
        )
    # The state that an ending reached is lost, so the one before it stays.
    following = select(step.terminated, state, select(step.truncated, following, step.state))
    return step._replace(observation=observation, state=following)


def _read(outputs: tuple, ends: Callable[[Any], Array], state: Any, params: Any) -> Step:
    """Tell the flags apart. `ends(params)` says if the step is the last under other parameters."""
    if len(outputs) == 6:
        return Step(*outputs[:5], outputs[5] or {}, True)
    if len(outputs) != 5:
        raise ValueError(f"env.step must return five or six values, but returns {len(outputs)}")
    done, info, limit = jnp.asarray(outputs[3], bool), outputs[4] or {}, time_limit(params)
    if "truncated" in info:
        truncated = jnp.logical_and(done, info["truncated"])
        terminated = jnp.logical_or(done & ~truncated, done & info.get("terminated", False))
    elif limit is None:
        terminated, truncated = done, jnp.zeros_like(done)
    elif (time := _field(state, "time")) is None:
        terminated = jnp.logical_and(done, ends(_lifted(params, state)))
        truncated = done & ~terminated
    else:
        truncated = done & (time + 1 >= limit)
        terminated = done & jnp.logical_or(~truncated, ends(_lifted(params, state)))
    return Step(outputs[0], outputs[1], outputs[2], terminated, truncated, info, False)


def _lifted(params: Any, state: Any) -> Any:
    """The limit moved just past this step, which least disturbs whatever else reads it."""
    limit, time = time_limit(params), _field(state, "time")
    # A limit that is no array may be a static field, which cannot hold a traced value.
    if time is not None and isinstance(limit, Array):
        limit = jnp.maximum(limit, time + 1).astype(limit.dtype)
    change = {_LIMIT: limit + 1}
    if isinstance(params, Mapping):
        return {**params, **change}
    if hasattr(params, "_replace"):
        return params._replace(**change)
    return dataclasses.replace(params, **change)


def _field(record: Any, name: str) -> Any:
    return record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)
