"""Tabular Q-learning and SARSA."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, count, instance_of
from probjax._core.arrays import as_floats
from probjax._core.kernel import kernel
from probjax._numerics.linalg import fold, larger
from probjax._numerics.scan import entry, window, with_entry
from probjax._numerics.words import below, seed_of, uniform
from probjax.envs import Env
from probjax.rl._curve import STEPS, Schedule, Training
from probjax.rl._simulator import DISCOUNT, ENV, Simulator
from probjax.rl._table_loop import RATE, Moment, TableRun

_FEW_ACTIONS = 8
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


def epsilon_greedy(values: Float[Array, " A"], word: Array, epsilon: Array) -> Array:
    """One of the best actions or, with chance `epsilon`, one of all that are not -inf."""
    explores = uniform(word, values.dtype) < epsilon
    least = jnp.where(explores, jnp.finfo(values.dtype).min, _largest(values))
    if len(values) > _FEW_ACTIONS:
        counts = jnp.cumsum(values >= least, dtype=jnp.int32)
        return (counts[:-1] <= below(word * _SPREAD, counts[-1])).sum(dtype=jnp.int32)
    counts = [jnp.int32(0)]
    for value in values:
        counts.append(counts[-1] + (value >= least))
    rank = below(word * _SPREAD, counts[-1])
    return sum((before <= rank for before in counts[1:-1]), jnp.int32(0))


def _largest(values: Float[Array, " A"]) -> Array:
    return fold(larger, list(values)) if len(values) <= _FEW_ACTIONS else values.max()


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

    def row(table: Array, observation: Array) -> Array:
        return window(table, observation * shape[1], shape[1])

    def learn(table: Array, visits: Array, _: None, moment: Moment) -> tuple:
        step, chance = moment.step, (moment.words[0], moment.rates["epsilon"])
        action = epsilon_greedy(row(table, moment.observation), *chance)
        ahead = row(table, step.next_observations)
        value = entry(ahead, epsilon_greedy(ahead, *chance)) if on_policy else _largest(ahead)
        target = step.rewards + jnp.where(step.terminated, 0, discount * value)
        place = step.observations * shape[1] + step.actions
        old, number = entry((table, visits), place)
        new = old + moment.step_size(number) * (target - old)
        return *with_entry((table, visits), (new, number + 1), place), None, action

    def first_action(words: Array, observation: Array) -> Array:
        epsilon = rates["epsilon"]
        epsilon = epsilon(jnp.int32(0)) if callable(epsilon) else epsilon
        return epsilon_greedy(table[observation], words[0], epsilon)

    state = run.first_state(table, first_action) if resume is None else resume.state
    flat, fields = run.run(learn, table.ravel(), state.replace(visits=state.visits.ravel()), plan)
    fields["state"] = fields["state"].replace(visits=fields["state"].visits.reshape(shape))
    q_values = flat.reshape(shape)
    return ActionValues(**fields, q_values=q_values, policy=q_values.argmax(1).astype(jnp.int32))


def _falling_epsilon(steps_per_entry: Array, on_policy: bool) -> Array:
    """SARSA's values are those of its own exploring, so it must stop sooner."""
    share = 1 / jnp.sqrt(1 + steps_per_entry / (4 if on_policy else 16))
    return share if on_policy else jnp.sqrt(share)
