"""The long-run average reward per step."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.arguments import count
from probjax._core.kernel import kernel, warn_unless
from probjax._numerics.fixed_point import known_value
from probjax.mdp._arguments import MODEL, POLICY
from probjax.mdp._bellman import Problem, prepare
from probjax.mdp._chain import TOO_SLOW
from probjax.mdp._long_run import gain_and_bias
from probjax.mdp._model import MDP, AverageSolution, AverageValues
from probjax.mdp._multichain import optimize_average
from probjax.mdp._stopping import MAX_ITERS


@kernel(f"raise max_iters, unless {TOO_SLOW}", model=MODEL, max_iters=count(2))
def solve_average(model: MDP, *, max_iters: int = MAX_ITERS) -> AverageSolution:
    """A policy with the largest reward per step in the long run, from every state.

    Chains may be periodic, and may have several recurrent classes. The discount is not used.

    >>> stay_or_move = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    >>> plan = solve_average(MDP(stay_or_move, [[1, 4], [1, 0]], 1))
    >>> plan.policy.tolist(), plan.gain.tolist(), plan.bias.tolist()
    ([1, 1], [2.0, 2.0], [1.0, -1.0])
    """
    return _solve(_undiscounted(model), max_iters)


@kernel(TOO_SLOW, model=MODEL, policy=POLICY)
def evaluate_average(model: MDP, policy: Int[Array, " S"] | Float[Array, "S A"]) -> AverageValues:
    """The gain and bias of `policy`: actions [S] or probabilities [S, A]. NaN if not found.

    >>> evaluate_average(MDP([[[1], [1]]], [[1, 3]], 1), [[0.5, 0.5]]).gain.item()
    2.0
    """
    found = _solve(_undiscounted(model).following(policy.T).merged(), MAX_ITERS)
    spoiler = jnp.where(found.converged, 1, jnp.nan)
    return AverageValues(found.gain * spoiler, found.bias * spoiler)


def _undiscounted(model: MDP) -> Problem:
    return prepare(model)._replace(discount=jnp.ones_like(model.discount))


def _solve(problem: Problem, max_iters: int) -> AverageSolution:
    found = optimize_average(lax.stop_gradient(problem), max_iters)
    warn_unless(found.converged)
    gain, bias = known_value(_of_policy, (found.gain, found.bias), (problem, found.policy))
    return found.replace(gain=gain, bias=bias)


def _of_policy(pair: tuple[Problem, Array]) -> tuple[Array, Array]:
    fixed = pair[0].following(pair[1])
    return gain_and_bias(fixed.dynamics, fixed.rewards[0])
