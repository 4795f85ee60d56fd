"""TD(lambda): the values of a given policy, in a table or a network."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import FRACTION, ZERO_OR_POSITIVE, Argument, Arguments, instance_of
from probjax._numerics.closures import opening
from probjax._numerics.words import seed_of
from probjax.envs import Env
from probjax.rl._arguments import agent, check_resume, opened_optimizer
from probjax.rl._blueprints import NETWORK, Blueprint
from probjax.rl._curve import Schedule, Training
from probjax.rl._given_policy import POLICY, actor_of, opened_policy
from probjax.rl._learner import Learner
from probjax.rl._mlp import MLP
from probjax.rl._networks import ValueFunction
from probjax.rl._simulator import Simulator
from probjax.rl._table_loop import RATE, TableRun, TableState
from probjax.rl._traces import learn_values
from probjax.rl._training import Adam, Rollout, Trainer, flat, in_units, value_loss, values_of
from probjax.rl._walking import Actor


class StateValues(Training):
    """What TD has learned.

    Attributes:
        values: the value of each observation if they are indices, or else a function of one.
    """

    values: Float[Array, " S"] | ValueFunction


def _is_tabular(arguments: Arguments) -> bool:
    if arguments.get("resume") is not None:
        return isinstance(getattr(arguments["resume"], "state", None), TableState)
    is_plain = arguments.get("network") is None and arguments.get("optimizer") is None
    return is_plain and Simulator(arguments["env"]).num_observations is not None


def _check_resume(name: str, earlier: StateValues, arguments: Arguments) -> Training:
    if not _is_tabular(arguments):
        return check_resume(name, earlier, arguments)
    if arguments["network"] is not None or arguments["optimizer"] is not None:
        raise ValueError(f"{name} is a tabular run, which takes no network or optimizer")
    simulator = Simulator(arguments["env"])
    size = simulator.require_observations(name)
    checks.require_finite(name, checks.with_shape(f"{name}.values", earlier.values, "S", (size,)))
    simulator.require_own(name, earlier.state.walker)
    return earlier


def _opened(arguments: Arguments) -> Arguments:
    return {**opened_policy(arguments), **opened_optimizer("values")(arguments)}


@opening(_opened, always=True)
@agent(
    StateValues,
    policy=POLICY,
    step_size=RATE,
    trace_decay=ZERO_OR_POSITIVE._replace(check=FRACTION.check),
    network=NETWORK,
    resume=Argument(instance_of(StateValues), _check_resume),
)
def td(
    key: PRNGKeyArray,
    env: Env,
    policy: Any,
    num_steps: int,
    *,
    discount: float | Array | None = None,
    step_size: float | Array | Callable[[Array], Array] | None = None,
    trace_decay: float | Array = 0,
    network: Any = None,
    optimizer: Any = None,
    num_envs: int = 16,
    rollout_length: int = 16,
    planned_steps: int | None = None,
    resume: StateValues | None = None,
    num_points: int = 100,
    progress: bool = False,
) -> StateValues:
    """Learn the value of following `policy`, by TD(lambda) with lambda = `trace_decay`.

    If observations are indices, and no `network` or `optimizer` is given, this is true online
    TD(lambda) on a table. Otherwise a network is fitted to the lambda-returns of each rollout.

    >>> import probjax as pj
    >>> env = pj.envs.from_mdp(pj.mdp.MDP([[[0, 1]], [[1, 0]]], [3, 0], 0.5), [1, 0])
    >>> td(jax.random.key(0), env, [0, 0], 2000, trace_decay=0.5).values.round(1).tolist()
    [4.0, 2.0]
    """
    arguments, actor = locals(), actor_of(policy)
    if not _is_tabular(arguments):
        if callable(step_size):
            raise ValueError("with a network, a schedule goes into the optimizer, not step_size")
        network = NETWORK.convert("network", MLP()) if network is None else network
        return _fit_network(
            Trainer.of(arguments, Adam(step_size=1e-2)), actor, network, trace_decay
        )
    simulator = Simulator(env)
    rates = {"step_size": step_size}
    run = TableRun(
        simulator, seed_of(key), jnp.asarray(discount), rates, actor.num_words, callable(policy)
    )
    plan = Schedule(num_steps, 0, num_points, "td" if progress else None)
    earlier = None if resume is None else (resume.values, resume.state)
    values, fields = learn_values(run, actor, trace_decay, earlier, plan)
    return StateValues(**fields, values=values)


def _fit_network(trainer: Trainer, actor: Actor, network: Blueprint, decay: Any) -> StateValues:
    learner = trainer.start("values", network)
    # An offset would change the fixed point of a user's network. With their optimiser too, it is
    # the textbook method, and is not even scaled.
    has_offset = isinstance(learner.critic.network.apply, MLP)

    def update(learner: Learner, words: Array) -> tuple[Learner, Rollout]:
        rollout = trainer.roll_out(learner, actor, words)
        seen = rollout.steps.observations
        if has_offset or trainer.optimizer is None:
            learner = trainer.rescaled(learner, rollout.steps, has_offset=has_offset)
        targets = trainer.targets(learner.critic, rollout.steps, decay)
        if has_offset:
            learner = trainer.levelled(learner, targets - values_of(learner.critic, seen))
        inputs = jax.vmap(learner.critic.network.inputs)(flat(seen))
        batch = inputs, in_units(learner.critic, flat(targets))
        learner = trainer.descend_once(learner, lambda x, own: value_loss(x.critic, *own), batch)
        return learner, rollout

    fields = trainer.run("td", learner, update, actor, checks_steps=True)
    values, size = fields["state"].critic, trainer.simulator.num_observations
    if size is not None:
        values = jax.lax.map(values.at, jnp.arange(size, dtype=jnp.int32), batch_size=256)[:, 0]
        values = jnp.where(trainer.simulator.terminal, 0, values)
    return StateValues(**fields, values=values)
