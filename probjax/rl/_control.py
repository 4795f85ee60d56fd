"""Tabular Q-learning and SARSA."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, count, instance_of
from probjax._core.arrays import as_floats
from probjax._core.kernel import kernel
from probjax._numerics.cells import after
from probjax._numerics.scan import window
from probjax._numerics.words import seed_of
from probjax.envs import Env
from probjax.rl._choosing import Choices, Falling, Menu
from probjax.rl._curve import STEPS, Schedule, Training
from probjax.rl._simulator import DISCOUNT, ENV, Simulator
from probjax.rl._table_loop import RATE, Moment, TableRun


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


def _check_initial(name: str, values: Array, arguments: Arguments) -> Array:
    simulator = Simulator(arguments["env"])
    shape = simulator.table_shape("a table of action values")
    values = values if values.ndim == 0 else checks.with_shape(name, values, "S, A", shape)
    allowed = simulator.allowed
    checks.require_finite(name, values if allowed is None else jnp.where(allowed, values, 0))
    return jnp.broadcast_to(values, shape)


def _check_resume(name: str, earlier: ActionValues, arguments: Arguments) -> ActionValues:
    simulator = Simulator(arguments["env"])
    shape = simulator.table_shape("a table of action values")
    checks.with_shape(f"{name}.q_values", earlier.q_values, "S, A", shape)
    _check_initial(f"{name}.q_values", earlier.q_values, arguments)
    simulator.require_own(name, earlier.state.walker)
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
        table = jnp.where(simulator.terminal[..., None], 0, table)
    else:
        table = resume.q_values
    if simulator.allowed is not None:
        table = jnp.where(simulator.allowed, table, -jnp.inf)
    run = TableRun(simulator, seed_of(key), discount, rates, 1)
    menu, width = Menu.of(table > -jnp.inf), shape[1]
    # SARSA's values are those of its own exploring, so it must stop sooner.
    falling = Falling(2 * width, 2) if on_policy else Falling(16 * width, 4)

    def learn(table: Array, records: Array, choices: Choices, moment: Moment) -> tuple:
        step, word, epsilon = moment.step, moment.words[0], moment.rates.get("epsilon", falling)
        state, following = after(step.rewards, step.observations), step.next_observations
        choices = choices.having_left(state, word, menu)
        if on_policy:
            action = lax.optimization_barrier(choices.action(moment.observation, word, epsilon))
            ahead = choices.action(after(action, following), word, epsilon)
        else:
            action, ahead = None, choices.best(following)
        place = state * width + step.actions
        table, records = moment.moved(table, records, place, following * width + ahead)
        row = window(table, (after(records, state) * width).astype(jnp.uint32), width)
        choices = choices.having_learned(state, word, row)
        action = choices.action(moment.observation, word, epsilon) if action is None else action
        return table, records, choices, action

    choices = Choices.drawn(run.seed, table, menu)
    if resume is None:
        first: Any = falling if rates["epsilon"] is None else rates["epsilon"]
        first = first(jnp.int32(0)) if callable(first) else first
        state = run.first_state(table, lambda words, seen: choices.action(seen, words[0], first))
    else:
        state, choices = resume.state, resume.state.memory.mended(choices, table)
        here = state.walker.observation
        is_allowed = table[here, state.action] > -jnp.inf
        state = state.replace(action=jnp.where(is_allowed, state.action, choices.best(here)))
    q_values, fields = run.run(learn, table, state.replace(memory=choices), plan)
    return ActionValues(**fields, q_values=q_values, policy=q_values.argmax(1).astype(jnp.int32))
