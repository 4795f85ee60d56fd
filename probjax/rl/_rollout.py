"""Running a given policy."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from probjax._core.arguments import FRACTION, count
from probjax._core.arrays import default_float
from probjax._core.batching import any_in_batch, select
from probjax._core.kernel import kernel, raise_unless
from probjax._numerics.closures import opening
from probjax._numerics.scan import scan
from probjax._numerics.words import seed_of, words_at
from probjax.envs import Env
from probjax.rl._given_policy import POLICY, UNSOUND, actor_of, opened_policy
from probjax.rl._simulator import ENV, Simulator
from probjax.rl._walking import Trajectory, Walker, start_many, stepper, words_per_step

# How long `evaluate` waits for an episode to end, if nothing sets a limit.
_PATIENCE = 100_000
_BLOCK_STEPS, _BLOCK_ENTRIES = 32, 2**15


@opening(opened_policy, always=True)
@kernel(env=ENV, policy=POLICY, num_steps=count(1))
def rollout(key: PRNGKeyArray, env: Env, policy: Any, num_steps: int) -> Trajectory:
    """Follow `policy` for `num_steps` steps, starting a new episode whenever one is over.

    >>> from probjax.envs import CartPole
    >>> steps = rollout(jax.random.key(0), CartPole(), lambda key, observation: 1, 100)
    >>> steps.observations.shape, int(steps.terminated.sum())
    ((100, 4), 10)
    """
    simulator, actor = Simulator(env), actor_of(policy)
    steps = jnp.arange(-1, num_steps, dtype=jnp.int32)
    words = words_at(seed_of(key), steps, max(words_per_step(simulator, actor), 1))
    walker = Walker.start(simulator, words[: simulator.num_words[0], 0], _float_type(env))
    steps, _ = scan(stepper(simulator, actor), walker, words.T[1:])
    raise_unless(
        simulator.is_sound(steps.observations, steps.actions, steps.rewards).all(), UNSOUND
    )
    return steps


@opening(opened_policy, always=True)
@kernel(env=ENV, policy=POLICY, num_episodes=count(1), discount=FRACTION, max_steps=count(1))
def evaluate(
    key: PRNGKeyArray,
    env: Env,
    policy: Any,
    num_episodes: int,
    *,
    discount: float | Array = 1.0,
    max_steps: int | None = None,
) -> Float[Array, " num_episodes"]:
    """The total reward of each of `num_episodes` episodes, by default undiscounted.

    `max_steps` cuts them short. Without it, or a limit in `env`, they must end, or be discounted
    to nothing, within 100,000 steps.

    >>> from probjax.envs import CartPole
    >>> evaluate(jax.random.key(0), CartPole(), lambda key, x: x[2] + x[3] > 0, 2, max_steps=50)
    Array([50., 50.], dtype=float32)
    """
    simulator, actor, seed = Simulator(env), actor_of(policy), seed_of(key)
    limit = max_steps or getattr(env, "max_steps", None)
    limit = limit if isinstance(limit, int) else _PATIENCE
    size = max(1, min(limit, _BLOCK_STEPS, _BLOCK_ENTRIES // num_episodes))
    number, dtype = words_per_step(simulator, actor), jnp.result_type(discount)
    episodes = jnp.arange(num_episodes, dtype=jnp.int32)
    move = stepper(simulator, actor)

    def step(carry: Any, inputs: tuple[Array, Array]) -> tuple[Any, None]:
        (walker, total, weight, sound), (time, words) = carry, inputs
        walker, (step, _) = move(walker, words)
        counts = (weight > 0) & (time < limit)
        sound &= simulator.is_sound(step.observations, step.actions, step.rewards) | ~counts
        following = jnp.where(step.is_last, 0, weight * discount)
        total, weight = select(counts, (total + weight * step.rewards, following), (total, weight))
        return (walker, total, weight, sound), None

    def is_open(weights: Array) -> Array:
        return (weights > jnp.finfo(dtype).eps ** 2).any()

    @jax.checkpoint
    def block(carry: Any, start: Array) -> Any:
        times = start + jnp.arange(size, dtype=jnp.int32)
        words = words_at(seed, episodes, size * number, first=(start + 1) * number)
        inputs = times, words.reshape(size, number, num_episodes)
        return lax.scan(jax.vmap(step, (0, (None, 1))), carry, inputs)[0]

    def unless_over(carry: Any, start: Array) -> tuple[Any, None]:
        return lax.cond(any_in_batch(is_open(carry[2])), block, lambda x, _: x, carry, start), None

    walkers = start_many(simulator, words_at(seed, episodes, number), dtype)
    carry = walkers, walkers.earned, jnp.ones_like(walkers.earned), jnp.ones(num_episodes, bool)
    carry, _ = lax.scan(unless_over, carry, jnp.arange(0, limit, size, dtype=jnp.int32))
    _, totals, weights, sound = carry
    raise_unless(sound.all(), UNSOUND)
    if max_steps is None:
        message = f"an episode did not end in {limit:,} steps: give max_steps, here or to env"
        raise_unless(~is_open(weights), message)
    return totals


def _float_type(env: Env) -> Any:
    floats = [x for x in jax.tree.leaves(env) if jnp.issubdtype(getattr(x, "dtype", int), float)]
    return jnp.result_type(*floats) if floats else default_float()
