"""The recommended agent: optimism in proportion to its uncertainty about value."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, count
from probjax._core.arrays import as_floats
from probjax._core.kernel import kernel
from probjax._numerics.words import seed_of
from probjax.bayes._belief import Belief
from probjax.bayes._living import Lifetime, Run
from probjax.bayes._optimist import Optimist
from probjax.bayes._setting import FIRST_BELIEF, default_prior, short_horizon_of, suited
from probjax.bayes._slots import Slots
from probjax.bayes._sweeping import DISCOUNT_BELOW_ONE
from probjax.envs import Env
from probjax.rl._curve import STEPS
from probjax.rl._simulator import ENV, Simulator


def _check_max_reward(name: str, value: Array, _: Arguments) -> Array:
    checks.require_finite(name, value)
    return checks.with_shape(name, value, "", ())


def _check_experience(name: str, belief: Belief, arguments: Arguments) -> Belief:
    belief = FIRST_BELIEF.check(name, belief, arguments)
    if len(belief.transitions.counts) != belief.num_states:
        raise ValueError(f"{name} is memoryless, but explore needs the counts of each state")
    return belief


@kernel(
    "",
    True,
    env=ENV,
    num_steps=STEPS,
    max_reward=Argument(as_floats, _check_max_reward),
    episode_length=count(1),
    experience=FIRST_BELIEF._replace(check=_check_experience),
    discount=DISCOUNT_BELOW_ONE,
)
def explore(
    key: PRNGKeyArray,
    env: Env,
    num_steps: int,
    *,
    max_reward: float | Array,
    episode_length: int | None = None,
    experience: Belief | None = None,
    discount: float | Array = 0.99,
    progress: bool = False,
) -> Run:
    """Earn as much as possible in `num_steps`, learning included, with nothing to tune.

    The agent plans in the model that it has seen. An untried action is worth `max_reward` for ever.
    A tried one has a bonus for the uncertainty about its value, which grows with the noise that
    the world has shown and with the steps that are left to profit from it.

    Args:
        max_reward: the largest reward that one step can pay, or with noise its largest mean.
        episode_length: the environment is reset after so many steps.
        experience: a belief whose steps count as the agent's own, from a log or an earlier run.
            Its prior is passed on to the result, but does not guide the agent.
        discount: for planning. The model's own is not used.

    >>> import jax, probjax as pj
    >>> env = pj.envs.from_mdp(pj.problems.double_loop(), [1] + 8 * [0])
    >>> float(explore(jax.random.key(0), env, 1000, max_reward=2).rewards.sum()) >= 394
    True
    """
    simulator, seed, top = Simulator(env), seed_of(key), jnp.asarray(max_reward)
    start = suited(experience or default_prior(simulator, top, top), simulator)
    slots = Slots.of(start.transitions, is_empty=experience is None)
    horizon = short_horizon_of(env, episode_length)
    agent, memory = Optimist.starting(seed, start, top, jnp.asarray(discount), num_steps, horizon)

    def conclude(belief: Any, memory: Any, earliest: Array) -> tuple[Belief, Array, Array]:
        policy, slots = agent.greedy(memory, belief, earliest), belief.transitions
        belief = belief.replace(transitions=slots.into(start.transitions))
        return belief, policy, slots.width <= start.transitions.counts.shape[-1]

    life = Lifetime(simulator, seed, num_steps, episode_length, "explore" if progress else None)
    run = life.run(agent, start.replace(transitions=slots), memory, conclude)
    if experience is not None:
        return run
    means = jnp.where(run.belief.visits > 0, run.belief.observed.mean, top)
    scaled = suited(default_prior(simulator, means.min(), jnp.maximum(means.max(), top)), simulator)
    return run.replace(belief=run.belief.replace(rewards=scaled.rewards))
