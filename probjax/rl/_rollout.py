"""Running a given policy."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from probjax._core.arguments import FRACTION, count
from probjax._core.arrays import default_float
from probjax._core.kernel import kernel, raise_unless
from probjax._numerics.closures import opening
from probjax._numerics.scan import scan
from probjax._numerics.words import seed_of, words_at
from probjax.envs import Env
from probjax.rl._curve import STEPS
from probjax.rl._episodes import Episodes
from probjax.rl._given_policy import POLICY, actor_of, opened_policy
from probjax.rl._simulator import ENV, UNSOUND, Simulator
from probjax.rl._walking import Trajectory, Walker, stepper, words_per_step


@opening(opened_policy, always=True)
@kernel(env=ENV, policy=POLICY, num_steps=STEPS)
def rollout(key: PRNGKeyArray, env: Env, policy: Any, num_steps: int) -> Trajectory:
    """Follow `policy` for `num_steps` steps, starting a new episode whenever one is over.

    >>> from probjax.envs import CartPole
    >>> steps = rollout(jax.random.key(0), CartPole(), lambda key, observation: 1, 100)
    >>> steps.observations.shape, int(steps.terminated.sum())
    ((100, 4), 11)
    """
    simulator, actor = Simulator(env), actor_of(policy)
    steps = jnp.arange(-1, num_steps, dtype=jnp.int32)
    words = words_at(seed_of(key), steps, max(words_per_step(simulator, actor), 1))
    walker = Walker.start(simulator, words[: simulator.num_words[0], 0], _float_type(env))
    steps, _ = scan(stepper(simulator, actor), walker, words.T[1:])
    raise_unless(simulator.is_sound(steps).all(), UNSOUND)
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
    rate = jnp.asarray(discount)
    episodes = Episodes(Simulator(env), actor_of(policy), seed_of(key), rate, max_steps)
    totals, verdict = episodes.fold(
        lambda total, step, weight: total + weight * step.rewards,
        jnp.zeros_like(rate),
        jnp.arange(num_episodes, dtype=jnp.int32),
    )
    episodes.require(verdict)
    return totals


def _float_type(env: Env) -> Any:
    floats = [
        x for x in jax.tree.leaves(env) if jnp.issubdtype(getattr(x, "dtype", int), jnp.floating)
    ]
    return jnp.result_type(*floats) if floats else default_float()
