"""The checks on models, beliefs and solutions."""

import jax.numpy as jnp

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, instance_of
from probjax.mdp import _arguments as mdp_arguments
from probjax.pomdp._model import POMDP, fully_observed


def _check_model(name: str, model: POMDP, _: Arguments) -> POMDP:
    """The model with emissions [1 or A, S, O], and rewards [S, A, 1] or [S, A, B]."""
    checks.require_finite(f"{name}.rewards", model.rewards)
    seen = mdp_arguments.MODEL.check(name, fully_observed(model), {})
    num_states, num_actions, _ = seen.rewards.shape
    initial = checks.with_shape(f"{name}.initial", model.initial, "S", (num_states,))
    emissions = model.emissions
    if emissions.shape[:-1] not in ((num_states,), (num_actions, num_states)) or not emissions.size:
        wanted = f"[A, S, O] = ({num_actions}, {num_states}, O) or [S, O] = ({num_states}, O)"
        raise checks.shape_error(f"{name}.emissions", emissions, wanted)
    emissions = checks.normalized(f"{name}.emissions", emissions)
    return POMDP(
        checks.normalized(f"{name}.initial", initial),
        seen.transitions,
        jnp.reshape(emissions, (-1, *emissions.shape[-2:])),
        seen.rewards,
        seen.discount,
    )


MODEL = Argument(instance_of(POMDP), _check_model)
