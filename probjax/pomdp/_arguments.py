"""The checks on models, beliefs and solutions."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, instance_of
from probjax._core.arrays import as_floats, as_indices, as_symbols
from probjax.mdp import _arguments as mdp_arguments
from probjax.pomdp._model import POMDP, FiniteSolution, Solution, fully_observed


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


def _check_solution(name: str, solution: Solution, arguments: Arguments) -> Solution:
    alphas, model = solution.alphas, arguments.get("model")
    num_states = alphas.shape[-1:] if model is None else model.initial.shape
    if alphas.ndim != 2 or alphas.shape[1:] != num_states or not alphas.size:
        wanted = "[N, S]" if model is None else f"[N, S] = (N, {num_states[0]})"
        raise checks.shape_error(f"{name}.alphas", alphas, wanted)
    checks.with_shape(f"{name}.actions", solution.actions, "N", alphas.shape[:1])
    checks.require_finite(f"{name}.alphas", alphas)
    if model is not None:
        checks.require_indices(f"{name}.actions", solution.actions, 0, model.rewards.shape[1])
    return solution


def _check_belief(name: str, belief: Array, arguments: Arguments) -> Array:
    known = arguments["model"].initial if "model" in arguments else arguments["solution"].alphas
    return checks.normalized(name, checks.with_shape(name, belief, "S", known.shape[-1:]))


def _as_index(name: str, index: Array, start: int, stop: int) -> Array:
    checks.require_indices(name, checks.with_shape(name, index, "", ()), start, stop)
    return index


def _convert_action(name: str, action: Any) -> Any:
    return None if action is None else as_indices(name, action)


def _check_action(name: str, action: Array, arguments: Arguments) -> Array:
    return _as_index(name, action, 0, arguments["model"].rewards.shape[1])


def _check_observation(name: str, observation: Array, arguments: Arguments) -> Array:
    return _as_index(name, observation, -1, arguments["model"].emissions.shape[-1])


def _check_step(name: str, step: Array, arguments: Arguments) -> Array:
    solution = arguments["solution"]
    if not isinstance(solution, FiniteSolution):
        raise ValueError(f"{name} is only for a solution from solve_finite")
    return _as_index(name, step, 0, len(solution.step_alphas))


MODEL = Argument(instance_of(POMDP), _check_model)
SOLUTION = Argument(instance_of(Solution), _check_solution)
BELIEF = Argument(as_floats, _check_belief)
ACTION = Argument(_convert_action, _check_action)
OBSERVATION = Argument(as_symbols, _check_observation)
STEP = Argument(as_indices, _check_step)
