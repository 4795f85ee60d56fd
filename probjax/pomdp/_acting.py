"""Using a model and a policy: beliefs, actions, values and simulation."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import count
from probjax._core.kernel import kernel, raise_unless
from probjax._numerics import chain
from probjax._numerics.linalg import dot
from probjax.mdp._bellman import prepare
from probjax.mdp._dynamics import Dynamics, take
from probjax.pomdp._arguments import ACTION, BELIEF, MODEL, OBSERVATION, SOLUTION, STEP
from probjax.pomdp._blocks import best_among, whole_blocks
from probjax.pomdp._model import POMDP, FiniteSolution, Solution, fully_observed
from probjax.pomdp._problem import Problem
from probjax.pomdp._walking import Simulator

_EPISODES_AT_ONCE = 512

_reader = kernel(solution=SOLUTION, belief=BELIEF, step=STEP)


@kernel(model=MODEL, belief=BELIEF, action=ACTION, observation=OBSERVATION)
def update(
    model: POMDP, belief: Float[Array, " S"], action: int | Array | None, observation: int | Array
) -> Float[Array, " S"]:
    """The belief after taking `action` and then seeing `observation`, which is -1 if missing.

    With None for the action the state stays, and is only observed. An observation that the model
    rules out is an error.

    >>> from probjax.problems import tiger
    >>> print(update(tiger(), [0.5, 0.5], 0, 0))
    [0.85 0.15]
    """
    possible = belief > 0
    if action is not None:
        belief, possible = predicted(prepare(fully_observed(model)).dynamics, belief, action)
    elif len(model.emissions) > 1:
        raise checks.shape_error("model.emissions", model.emissions, "[S, O] if action is None")
    emissions = model.emissions[0 if len(model.emissions) == 1 else action]
    factors = jnp.where(observation < 0, 1, emissions[:, observation])
    raise_unless(
        (possible & (factors > 0)).any(),
        "observation {} is impossible: the model gives it probability 0 after this belief"
        + ("" if action is None else " and action {}"),
        observation,
        *([] if action is None else [action]),
    )
    return conditioned(belief, possible, factors)


@_reader
def act(
    solution: Solution, belief: Float[Array, " S"], *, step: int | Array | None = None
) -> Int[Array, ""]:
    """The policy's action. For a finite horizon, `step` counts the actions taken so far.

    >>> from probjax.pomdp import qmdp
    >>> from probjax.problems import tiger
    >>> act(qmdp(tiger()), [0.5, 0.5]).item(), act(qmdp(tiger()), [0.99, 0.01]).item()
    (0, 2)
    """
    alphas, actions = _vectors(solution, step)
    return actions[dot(alphas, belief).argmax()]


@_reader
def value(
    solution: Solution, belief: Float[Array, " S"], *, step: int | Array | None = None
) -> Float[Array, ""]:
    """The value of the best alpha vector at `belief`. `step` is as in `act`.

    >>> from probjax.pomdp import solve_finite
    >>> from probjax.problems import tiger
    >>> value(solve_finite(tiger(), 1), [1, 0]).item()
    10.0
    """
    values = dot(_vectors(solution, step)[0], belief)
    return values[values.argmax()]


@kernel(model=MODEL, solution=SOLUTION, num_steps=count(1), num_episodes=count(1))
def simulate(
    key: PRNGKeyArray, model: POMDP, solution: Solution, num_steps: int, num_episodes: int
) -> Float[Array, " num_episodes"]:
    """The discounted returns of episodes in which the agent tracks its belief and calls `act`.

    A finite-horizon policy acts for the steps that are left, or for its horizon if more are.

    >>> from probjax.pomdp import solve_finite
    >>> from probjax.problems import tiger
    >>> model = tiger(discount=0.5)
    >>> simulate(jax.random.key(0), model, solve_finite(model, 2), 2, 3).tolist()
    [-1.5, -1.5, -1.5]
    """
    simulator = Simulator.of(lax.stop_gradient(Problem.of(model)).with_shortcut())
    alphas, actions, counts = _stages(lax.stop_gradient(solution))

    dtype, num_groups = model.initial.dtype, -(-num_episodes // _EPISODES_AT_ONCE)
    size = -(-num_episodes // num_groups)

    def step(state: Any, inputs: tuple[Array, Array]) -> Any:
        (walkers, total, weight), (t, key) = state, inputs
        stage = jnp.maximum(len(alphas) - (num_steps - t), 0)
        chosen = actions[stage][best_among(alphas[stage], counts[stage], walkers.beliefs)[1]]
        move, look = jax.random.uniform(key, (2, size), dtype)
        moved, branches = simulator.move(walkers, chosen, move)
        paid = walkers.states, chosen, branches * (model.rewards.shape[-1] > 1)
        total += weight * take(model.rewards, paid)
        return (simulator.observe(moved, chosen, look)[0], total, weight * model.discount), None

    def run_group(key: PRNGKeyArray) -> Array:
        keys, times = jax.random.split(key, num_steps + 1), jnp.arange(num_steps, dtype=jnp.int32)
        walkers = simulator.start(jax.random.uniform(keys[-1], (size,), dtype))
        return lax.scan(
            step, (walkers, jnp.zeros(size, dtype), jnp.ones((), dtype)), (times, keys[:-1])
        )[0][1]

    return lax.map(run_group, jax.random.split(key, num_groups)).ravel()[:num_episodes]


def predicted(dynamics: Dynamics, belief: Array, action: int | Array) -> tuple[Array, Array]:
    """The belief after `action`, and the states that are possible even if it has underflowed."""
    move = dynamics.under(jnp.full(len(belief), action)).stepper(backward=True)
    return move(belief), move((belief > 0).astype(belief.dtype)) > 0


def conditioned(belief: Array, possible: Array, factors: Array) -> Array:
    """Bayes' rule, given the observation's probability in each state."""
    evidence = chain.Evidence(factors=factors[:, None])
    return _kept_alive(
        chain.update(_kept_alive(belief, possible), evidence), possible & (factors > 0)
    )


def _kept_alive(belief: Array, possible: Array) -> Array:
    """Underflow must not rule a state out, or a later observation could seem impossible."""
    least = 4 * jnp.finfo(belief.dtype).tiny
    return belief + jnp.where(possible & (belief < least), least, 0)


def _vectors(solution: Solution, step: int | Array | None) -> tuple[Array, Array]:
    if step is None or not isinstance(solution, FiniteSolution):
        return solution.alphas, solution.actions
    return solution.step_alphas[step], solution.step_actions[step]


def _stages(solution: Solution) -> tuple[Float[Array, "T N S"], Int[Array, "T N"], Array]:
    """The vectors in whole blocks, in reverse so that `best_among` settles ties as `act` does,
    and for each step the number before the padding."""
    if isinstance(solution, FiniteSolution):
        alphas, actions = solution.step_alphas, solution.step_actions
    else:
        alphas, actions = solution.alphas[None], solution.actions[None]
    places = jnp.arange(alphas.shape[1], dtype=jnp.int32)
    last = jnp.where((alphas != alphas[:, :1]).any(-1), places, 0).max(1, keepdims=True)
    rows = jnp.maximum(last - jnp.arange(whole_blocks(len(places))), 0)
    stages = jnp.arange(len(alphas))[:, None]
    return alphas[stages, rows], actions[stages, rows], last[:, 0] + 1
