"""Posterior sampling: act by the best policy of a world that is drawn from the belief."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import FRACTION, Argument, Arguments, count
from probjax._core.arrays import as_floats
from probjax._core.kernel import kernel
from probjax._numerics.words import seed_of
from probjax.bayes._belief import Belief
from probjax.bayes._living import Lifetime, Run
from probjax.bayes._sampler import USUAL_DISCOUNT, Continuing, Episodic, mean_policy
from probjax.bayes._setting import FIRST_BELIEF, default_prior, horizon_of, short_horizon_of, suited
from probjax.bayes._sweeping import DISCOUNT_BELOW_ONE
from probjax.envs import Env
from probjax.envs._tabular import Tabular
from probjax.rl._curve import STEPS
from probjax.rl._simulator import ENV, Simulator


def _check_range(name: str, value: Array, arguments: Arguments) -> Array:
    if arguments["prior"] is not None:
        raise ValueError(f"{name} is for the default prior, but a prior is given")
    checks.require_finite(name, checks.with_shape(name, value, "lowest and highest", (2,)))
    checks.require(name, "be the lowest reward and then the highest", _is_ordered, value)
    return value


def _is_ordered(pair: Array) -> Array:
    return pair[0] <= pair[1]


def _horizon(env: Env, episode_length: int | None) -> int | None:
    """A long time limit of the environment's own would leave too few draws to learn from."""
    return (short_horizon_of if episode_length is None else horizon_of)(env, episode_length)


def _check_discount(name: str, discount: Array, arguments: Arguments) -> Array:
    is_episodic = _horizon(arguments["env"], arguments["episode_length"]) is not None
    return (FRACTION if is_episodic else DISCOUNT_BELOW_ONE).check(name, discount, arguments)


@kernel(
    "",
    True,
    env=ENV,
    num_steps=STEPS,
    episode_length=count(1),
    prior=FIRST_BELIEF,
    reward_range=Argument(as_floats, _check_range),
    discount=Argument(as_floats, _check_discount),
)
def psrl(
    key: PRNGKeyArray,
    env: Env,
    num_steps: int,
    *,
    episode_length: int | None = None,
    prior: Belief | None = None,
    reward_range: tuple[float, float] | Float[Array, " 2"] | None = None,
    discount: float | Array | None = None,
    progress: bool = False,
) -> Run:
    """Draw an MDP from the belief, follow its best policy, learn, and draw again.

    With episodes, each has a draw of its own (Osband, Russo and Van Roy, 2013). Without, a draw is
    kept for one step longer than the last, or until some action's visits have doubled (Ouyang,
    Gagrani, Nayyar and Jain, 2017).

    Args:
        episode_length: the environment is reset after so many steps, or its own `max_steps`.
            If this is left out, only a `max_steps` of up to 500 makes the task episodic.
        prior: the belief to start from, which may be that of an earlier run.
        reward_range: the lowest and the highest mean reward, which scale the default prior. An
            environment from `from_mdp` has its own.
        discount: for planning; by default 1 with episodes, and 0.99 without.

    >>> import jax, probjax as pj
    >>> env = pj.envs.from_mdp(pj.problems.river_swim(), [1, 0, 0, 0, 0, 0])
    >>> psrl(jax.random.key(0), env, 10_000, episode_length=20).policy.tolist()
    [1, 1, 1, 1, 1, 1]
    """
    simulator, seed = Simulator(env), seed_of(key)
    if prior is None:
        bounds = _own_range(env) if reward_range is None else jnp.asarray(reward_range)
        prior = default_prior(simulator, bounds[0], bounds[1])
    belief, horizon = suited(prior, simulator), _horizon(env, episode_length)
    usual = USUAL_DISCOUNT if horizon is None else 1
    discount = jnp.asarray(usual if discount is None else discount, belief.endings.dtype)
    agent = Continuing(seed, discount) if horizon is None else Episodic(seed, discount, horizon)

    def conclude(belief: Belief, _: Any, earliest: Array) -> tuple[Belief, Array, bool]:
        return belief, mean_policy(belief, discount, horizon, earliest), True

    life = Lifetime(simulator, seed, num_steps, episode_length, "psrl" if progress else None)
    return life.run(agent, belief, agent.first_memory(belief), conclude)


def _own_range(env: Env) -> tuple[Array, Array]:
    if not isinstance(env, Tabular):
        Simulator(env).require_observations("a belief over MDPs")
        raise ValueError("psrl needs reward_range=(lowest, highest), or a prior, for this env")
    rewards = jnp.where(env.allowed[..., None], env.rewards, jnp.nan)
    return jnp.nanmin(rewards), jnp.nanmax(rewards)
