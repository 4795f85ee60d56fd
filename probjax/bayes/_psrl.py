"""Posterior sampling: act by the best policy of a world that is drawn from the belief."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import FRACTION, Argument, Arguments, count
from probjax._core.arrays import as_floats
from probjax._core.kernel import kernel
from probjax._numerics.cells import cell
from probjax._numerics.linalg import dot, fold
from probjax._numerics.words import seed_of
from probjax.bayes._belief import Belief, require_size
from probjax.bayes._living import (
    FIRST_BELIEF,
    Lifetime,
    Moment,
    Run,
    default_prior,
    draw_number,
    horizon_of,
    short_horizon_of,
    suited,
)
from probjax.bayes._sweeping import DISCOUNT_BELOW_ONE, FINE, ROUGH, induced, settled, stationary
from probjax.bayes._transitions import Dirichlet
from probjax.bayes._worlds import World
from probjax.envs import Env
from probjax.envs._tabular import Tabular
from probjax.mdp._dynamics import take
from probjax.rl._arguments import CPU_OPTIONS
from probjax.rl._curve import STEPS
from probjax.rl._simulator import ENV, Simulator

_USUAL_DISCOUNT = 0.99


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
    CPU_OPTIONS,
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
    usual = _USUAL_DISCOUNT if horizon is None else 1
    discount = jnp.asarray(usual if discount is None else discount, belief.endings.dtype)
    agent = _Continuing(seed, discount) if horizon is None else _Episodic(seed, discount, horizon)

    def conclude(belief: Belief, _: Any, earliest: Array) -> tuple[Belief, Array, bool]:
        mean = belief, _mean_average(belief), belief.expected_rewards().T
        if horizon is None:
            zeros = jnp.zeros_like(belief.endings)
            return belief, _solved(belief, _backup(*mean, discount), zeros, discount, FINE)[1], True
        # Undiscounted, a policy that does not know the time might put off its goal for ever.
        backup = _backup(*mean, jnp.minimum(discount, max(_USUAL_DISCOUNT, 1 - 1 / horizon)))
        return belief, stationary(_induced(belief, backup, horizon), earliest), True

    life = Lifetime(simulator, seed, num_steps, episode_length, "psrl" if progress else None)
    return life.run(agent, belief, agent.first_memory(belief), conclude)


def _own_range(env: Env) -> tuple[Array, Array]:
    if not isinstance(env, Tabular):
        Simulator(env).require_observations("a belief over MDPs")
        raise ValueError("psrl needs reward_range=(lowest, highest), or a prior, for this env")
    rewards = jnp.where(env.allowed[..., None], env.rewards, jnp.nan)
    return jnp.nanmin(rewards), jnp.nanmax(rewards)


class _Episodic(NamedTuple):
    """Its memory is the action for each step of the episode and each state."""

    seed: Array
    discount: Array
    horizon: int

    def first_memory(self, belief: Belief) -> Int[Array, "H S"]:
        shape = self.horizon, belief.num_states
        require_size("the plan for an episode", shape, "leave out episode_length")
        return jnp.zeros(shape, jnp.int32)

    def replan(self, memory: Array, belief: Belief, step: Array) -> Array:
        return _induced(belief, _drawn_backup(belief, self.seed, step, self.discount), self.horizon)

    def act(self, memory: Array, state: Array, age: Array) -> Array:
        return cell(memory, age, state)

    def note(self, memory: Array, moment: Moment) -> tuple[Array, Array]:
        return memory, moment.is_last


class _Draw(NamedTuple):
    """A policy and its values, the visits before it, and its steps so far and at most."""

    policy: Int[Array, " S"]
    values: Float[Array, " S"]
    visits: Float[Array, "S A"]
    length: Array
    longest: Array


class _Continuing(NamedTuple):
    seed: Array
    discount: Array

    def first_memory(self, belief: Belief) -> _Draw:
        zeros, zero = jnp.zeros_like(belief.endings), jnp.int32(0)
        return _Draw(zeros.astype(jnp.int32), zeros, belief.visits, zero, zero)

    def replan(self, memory: _Draw, belief: Belief, step: Array) -> _Draw:
        backup = _drawn_backup(belief, self.seed, step, self.discount)
        values, policy = _solved(belief, backup, memory.values, self.discount, ROUGH)
        return _Draw(policy, values, belief.visits, jnp.int32(0), memory.length + 1)

    def act(self, memory: _Draw, state: Array, age: Array) -> Array:
        return cell(memory.policy, state)

    def note(self, memory: _Draw, moment: Moment) -> tuple[_Draw, Array]:
        memory = memory._replace(length=memory.length + 1)
        has_doubled = moment.visits > 2 * cell(memory.visits, moment.state, moment.action)
        return memory, has_doubled | (memory.length >= memory.longest) | moment.is_last


Backup = Callable[[Array], Array]


def _solved(belief: Belief, backup: Backup, values: Array, discount: Array, share: float) -> Any:
    def bounded(values: Array) -> Array:
        return jnp.where(belief.terminal, 0, values)

    going_on = ~belief.terminal
    return settled(backup, bounded, bounded(values), going_on, discount, share, with_level=False)


def _induced(belief: Belief, backup: Backup, horizon: int) -> Int[Array, "H S"]:
    def bounded(values: Array, _: Array) -> Array:
        return jnp.where(belief.terminal, 0, values)

    return induced(backup, bounded, jnp.zeros_like(belief.endings), horizon)


def _backup(belief: Belief, average: Backup, rewards: Array, discount: Array) -> Backup:
    """`average` takes the expectation of what is given for each next state, on a first axis."""
    paid = rewards[0] if len(rewards) == 1 else average(jnp.where(belief.allowed.T, rewards, 0))
    paid = lax.optimization_barrier(jnp.where(belief.allowed.T, paid, -jnp.inf))
    return lambda values: paid + discount * average(values)


def _drawn_backup(belief: Belief, seed: Array, step: Array, discount: Array) -> Backup:
    world = World.drawn(belief, seed, draw_number(step))
    probs, next_states = lax.optimization_barrier((world.probs, world.next_states))

    def average(table: Array) -> Array:
        if table.ndim == 1 and next_states is None:
            return _mixed(probs, table)
        return fold(jnp.add, probs * (take(table, next_states) if table.ndim == 1 else table))

    return _backup(belief, average, world.rewards, discount)


def _mixed(probs: Float[Array, "S A #S"], values: Float[Array, " S"]) -> Array:
    rows = probs.reshape(len(values), -1)
    sums = fold(jnp.add, rows * values[:, None]) if len(rows) <= 8 else dot(values, rows)
    return lax.optimization_barrier(sums).reshape(probs.shape[1:])


def _mean_average(belief: Belief) -> Backup:
    """In the posterior mean, which is not written out if the belief is sparse."""
    transitions = belief.transitions
    probs = transitions.chances(transitions.counts).T
    if isinstance(transitions, Dirichlet):
        return lambda table: _mixed(probs, table) if table.ndim == 1 else (probs * table).sum(0)
    unseen, next_states = transitions.rates(transitions.counts)[1].T, transitions.next_states.T

    def average(table: Array) -> Array:
        if table.ndim == 1:
            seen = take(table, next_states)
        else:
            seen = jnp.take_along_axis(table, next_states, 0)
        return fold(jnp.add, (probs - unseen) * seen) + unseen[0] * table.sum(0)

    return average
