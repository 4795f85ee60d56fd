"""The arguments that the agents with networks share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from probjax._core.arguments import (
    AS_GIVEN,
    FRACTION,
    NON_NEGATIVE,
    Argument,
    Arguments,
    count,
    instance_of,
)
from probjax._core.arrays import default_float
from probjax._core.kernel import kernel
from probjax._numerics.closures import opened
from probjax.rl._blueprints import NETWORK
from probjax.rl._curve import STEPS, Training
from probjax.rl._learner import Learner, Role
from probjax.rl._mlp import MLP
from probjax.rl._simulator import DISCOUNT, ENV, Simulator


class Optimizer(NamedTuple):
    init: Callable[..., Any]
    update: Callable[..., Any]


def opened_optimizer(role: Role) -> Callable[[Arguments], Arguments]:
    """The optimiser as its program, which may hold traced numbers, or be made for each call."""

    def replacements(arguments: Arguments) -> Arguments:
        optimizer, resume = arguments["optimizer"], arguments["resume"]
        if optimizer is None:
            return {}
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(f"optimizer must be like optax.adam(1e-3), not {optimizer!r}")
        if isinstance(getattr(resume, "state", None), Learner):
            weights = jax.eval_shape(lambda: resume.state.weights)
        else:
            weights = jax.eval_shape(lambda: _first_weights(role, arguments))
        state = jax.eval_shape(optimizer.init, weights)
        update = opened(optimizer.update, weights, state, weights)
        return {"optimizer": Optimizer(opened(optimizer.init, weights), update)}

    return replacements


def _first_weights(role: Role, arguments: Arguments) -> Any:
    ENV.convert("env", arguments["env"])
    names = [name for name in ("network", "value_network") if name in arguments]
    networks = tuple(NETWORK.convert(name, arguments[name] or MLP()) for name in names)
    simulator = Simulator(arguments["env"])
    return Learner.start(jax.random.key(0), simulator, role, networks, 1, default_float()).weights


def check_resume(name: str, earlier: Training, arguments: Arguments) -> Training:
    learner, simulator = earlier.state, Simulator(arguments["env"])
    if not isinstance(learner, Learner):
        raise ValueError(f"{name} is a tabular run, which cannot go on with a network")
    if learner.steps.ndim:
        raise ValueError(f"{name} holds {learner.steps.shape} runs: vmap over it, as over the keys")
    if (had := len(learner.walkers.earned)) != arguments["num_envs"]:
        raise ValueError(f"num_envs must be {had}, as in the run to resume")
    simulator.require_own(name, learner.walkers, (had,))
    if learner.policy is not None or learner.memory is not None:
        network = (learner.policy or learner.critic).network
        network.require_fit(name, simulator, simulator.num_outputs)
    else:
        learner.critic.network.require_fit(name, simulator, 1)
    return earlier


def agent[**P, R](
    result: type[Training], **own: Argument
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`kernel`, for an agent with networks and some arguments of its `own`."""
    kinds = {
        "env": ENV,
        "num_steps": STEPS,
        "discount": DISCOUNT,
        "step_size": NON_NEGATIVE,
        "optimizer": AS_GIVEN,
        "network": NETWORK._replace(infer=lambda _: MLP()),
        "value_network": NETWORK._replace(infer=lambda _: MLP()),
        "trace_decay": FRACTION,
        "num_envs": count(1),
        "rollout_length": count(1),
        "planned_steps": STEPS,
        "resume": Argument(instance_of(result), check_resume),
        "num_points": count(1),
    }
    return kernel("", True, **kinds | own)
