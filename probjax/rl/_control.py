"""Tabular Q-learning and SARSA."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, count, instance_of
from probjax._core.arrays import as_floats
from probjax._core.kernel import kernel
from probjax._numerics.cells import after, load, store
from probjax._numerics.linalg import fold, larger
from probjax._numerics.scan import window
from probjax._numerics.words import below, seed_of, words_at
from probjax.envs import Env
from probjax.rl._curve import STEPS, Schedule, Training
from probjax.rl._simulator import DISCOUNT, ENV, Simulator
from probjax.rl._table_loop import RATE, Moment, TableRun, TableState

_FEW_ACTIONS = 15
# Multiplying by 2 ** 32 over the golden ratio spreads any range of words evenly over all of them.
_SPREAD = np.uint32(2654435769)


class ActionValues(Training):
    """What Q-learning or SARSA has learned.

    Attributes:
        q_values: the value of each action, -inf if it is forbidden.
        policy: the best action in each state, by those values.
    """

    q_values: Float[Array, "S A"]
    policy: Int[Array, " S"]

    @property
    def values(self) -> Float[Array, " S"]:
        return self.q_values.max(-1)


def _chosen(choices: Int[Array, " 2S"], state: Array, word: Array, epsilon: Array) -> Array:
    """The epsilon-greedy action.

    `choices` holds a best action and a random one for each state, drawn afresh whenever the state
    is left. Kept ready like this, they make the way from one state to the next two loads long.
    """
    return load(choices, 2 * state + (word < (epsilon * 2.0**32).astype(jnp.uint32)))


class Menu(NamedTuple):
    """The allowed actions of each state, which come first in its row, and their number."""

    actions: Int[Array, "S A"]
    sizes: Int[Array, " S"]

    @classmethod
    def of(cls, allowed: Bool[Array, "S A"]) -> "Menu":
        return cls(jnp.argsort(~allowed).astype(jnp.int32), allowed.sum(1, dtype=jnp.int32))

    def draw(self, state: Array, word: Array) -> Array:
        rank = below(word * _SPREAD, load(self.sizes, state))
        return load(self.actions, state * self.actions.shape[1] + rank)


def _best_of(values: Float[Array, " A"], word: Array) -> Array:
    """Ties go to the first from a random action on. No part of this becomes a branch."""
    number = len(values)
    first = below(word * _SPREAD, number)
    if number <= _FEW_ACTIONS:
        top = fold(larger, list(values))
        ties = sum((value >= top).astype(jnp.int32) << a for a, value in enumerate(values))
        ties = (ties | ties << number) >> first << first
        best = lax.population_count(~ties & (ties - 1))
    else:
        actions = jnp.arange(number, dtype=jnp.int32)
        ranks = jnp.where(actions < first, actions + number, actions)
        best = fold(jnp.minimum, jnp.where(values >= fold(larger, values), ranks, 2 * number - 1))
    return (best.astype(jnp.uint32) % number).astype(jnp.int32)


def _table_shape(user: str, env: Env) -> tuple[int, int]:
    simulator = Simulator(env)
    return simulator.require_observations(user), simulator.require_actions(user)


def _check_initial(name: str, values: Array, arguments: Arguments) -> Array:
    shape = _table_shape("a table of action values", arguments["env"])
    values = values if values.ndim == 0 else checks.with_shape(name, values, "S, A", shape)
    allowed = Simulator(arguments["env"]).allowed
    checks.require_finite(name, values if allowed is None else jnp.where(allowed, values, 0))
    return jnp.broadcast_to(values, shape)


def _check_resume(name: str, earlier: ActionValues, arguments: Arguments) -> ActionValues:
    shape = _table_shape("a table of action values", arguments["env"])
    checks.with_shape(f"{name}.q_values", earlier.q_values, "S, A", shape)
    _check_initial(f"{name}.q_values", earlier.q_values, arguments)
    return earlier


_CONTROL = {
    "env": ENV,
    "num_steps": STEPS,
    "discount": DISCOUNT,
    "step_size": RATE,
    "epsilon": RATE,
    "initial_values": Argument(as_floats, _check_initial),
    "resume": Argument(instance_of(ActionValues), _check_resume),
    "num_points": count(1),
}


@kernel(**_CONTROL)
def q_learning(
    key: PRNGKeyArray,
    env: Env,
    num_steps: int,
    *,
    discount: float | Array | None = None,
    step_size: float | Array | Callable[[Array], Array] | None = None,
    epsilon: float | Array | Callable[[Array], Array] | None = None,
    initial_values: float | Float[Array, "S A"] = 0.0,
    resume: ActionValues | None = None,
    num_points: int = 100,
    progress: bool = False,
) -> ActionValues:
    """Learn the optimal action values while acting epsilon-greedily (Watkins, 1989).

    Q(s, a) += step_size (r + discount max over a' of Q(s', a') - Q(s, a))

    `step_size` and `epsilon` are numbers, or functions of the step such as optax's schedules. By
    default both fall, so that the values converge.

    >>> import jax, probjax as pj
    >>> env = pj.envs.from_mdp(pj.mdp.MDP([[[1], [1]]], [[1, 2]], 0.5), [1])
    >>> q_learning(jax.random.key(0), env, 2000).q_values.round(1).tolist()
    [[3.0, 4.0]]
    """
    plan = Schedule(num_steps, 0, num_points, "q_learning" if progress else None)
    rates = {"step_size": step_size, "epsilon": epsilon}
    return _control(key, env, plan, discount, rates, initial_values, resume, on_policy=False)


@kernel(**_CONTROL)
def sarsa(
    key: PRNGKeyArray,
    env: Env,
    num_steps: int,
    *,
    discount: float | Array | None = None,
    step_size: float | Array | Callable[[Array], Array] | None = None,
    epsilon: float | Array | Callable[[Array], Array] | None = None,
    initial_values: float | Float[Array, "S A"] = 0.0,
    resume: ActionValues | None = None,
    num_points: int = 100,
    progress: bool = False,
) -> ActionValues:
    """Like `q_learning`, but learn the values of the epsilon-greedy policy itself.

    Q(s, a) += step_size (r + discount Q(s', a') - Q(s, a)), where a' is the action taken next.

    >>> import jax, probjax as pj
    >>> env = pj.envs.from_mdp(pj.mdp.MDP([[[1], [1]]], [[1, 2]], 0.5), [1])
    >>> sarsa(jax.random.key(0), env, 20_000, epsilon=1).q_values.round(1).tolist()
    [[2.5, 3.5]]
    """
    plan = Schedule(num_steps, 0, num_points, "sarsa" if progress else None)
    rates = {"step_size": step_size, "epsilon": epsilon}
    return _control(key, env, plan, discount, rates, initial_values, resume, on_policy=True)


def _control(
    key: PRNGKeyArray,
    env: Env,
    plan: Schedule,
    discount: Any,
    rates: dict[str, Any],
    table: Any,
    resume: ActionValues | None,
    on_policy: bool,
) -> ActionValues:
    simulator, shape = Simulator(env), table.shape
    if resume is None:
        table = jnp.where(getattr(env, "terminal", jnp.array(False))[..., None], 0, table)
    else:
        table = resume.q_values
    if simulator.allowed is not None:
        table = jnp.where(simulator.allowed, table, -jnp.inf)
    if rates["epsilon"] is None:
        rates["epsilon"] = lambda step: _falling_epsilon(step / table.size, on_policy)
    run = TableRun(simulator, seed_of(key), discount, rates, 1)

    menu = Menu.of(table > -jnp.inf)

    def learn(table: Array, visits: Array, choices: Array, moment: Moment) -> tuple:
        step, chance = moment.step, (moment.words[0], moment.rates["epsilon"])
        state, following = after(step.rewards, step.observations), step.next_observations
        choices = store(choices, 2 * state + 1, menu.draw(state, chance[0]))
        if on_policy:
            action = lax.optimization_barrier(_chosen(choices, moment.observation, *chance))
            ahead = _chosen(choices, after(action, following), *chance)
        else:
            action, ahead = None, load(choices, 2 * following)
        value = load(table, following * shape[1] + ahead)
        target = step.rewards + jnp.where(step.terminated, 0, discount * value)
        table, visits = moment.moved(table, visits, state * shape[1] + step.actions, target)
        row = window(table, (after(visits, state) * shape[1]).astype(jnp.uint32), shape[1])
        choices = store(choices, 2 * state, _best_of(row, chance[0]))
        action = _chosen(choices, moment.observation, *chance) if action is None else action
        return table, visits, choices, action

    states = jnp.arange(shape[0], dtype=jnp.int32)
    (words,) = words_at(run.seed, -2 - states, 1)
    choices = jnp.stack([jax.vmap(_best_of)(table, words), jax.vmap(menu.draw)(states, words)], 1)
    if resume is None:
        epsilon = rates["epsilon"](jnp.int32(0)) if callable(rates["epsilon"]) else rates["epsilon"]
        state = run.first_state(table, lambda words, x: _chosen(choices, x, words[0], epsilon))
    else:
        state, choices = _still_valid(resume.state, choices, table)
    state = state.replace(visits=state.visits.ravel(), memory=choices.ravel())
    flat, fields = run.run(learn, table.ravel(), state, plan)
    fields["state"] = fields["state"].replace(visits=fields["state"].visits.reshape(shape))
    q_values = flat.reshape(shape)
    return ActionValues(**fields, q_values=q_values, policy=q_values.argmax(1).astype(jnp.int32))


def _still_valid(state: TableState, fresh: Array, table: Array) -> tuple[TableState, Array]:
    """An earlier run's choices, but where the values or the allowed actions have been changed."""
    old, here = state.memory.reshape(-1, 2), state.walker.observation
    best, random = jnp.take_along_axis(table, old, 1).T
    choices = jnp.where(jnp.stack([best == table.max(1), random > -jnp.inf], 1), old, fresh)
    action = jnp.where(table[here, state.action] > -jnp.inf, state.action, choices[here, 0])
    return state.replace(action=action), choices


def _falling_epsilon(steps_per_entry: Array, on_policy: bool) -> Array:
    """SARSA's values are those of its own exploring, so it must stop sooner."""
    share = lax.rsqrt(1 + steps_per_entry / (2 if on_policy else 16))
    return share if on_policy else share * lax.rsqrt(share)
