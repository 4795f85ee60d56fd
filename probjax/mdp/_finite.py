"""The return over a finite horizon, in constant and time-varying models."""

from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.arguments import ZERO_OR_POSITIVE, count
from probjax._core.kernel import kernel
from probjax._numerics.fixed_point import known_value
from probjax.mdp._arguments import MODEL, OUTCOME, POLICY, VALUES
from probjax.mdp._bellman import unless_literal_zero
from probjax.mdp._induction import Stages, induct, replay
from probjax.mdp._model import MDP, FiniteSolution, FiniteValues

_finite = kernel(
    # On a mesh, policies [T, S] and [T, S, A] stay with their states.
    model=MODEL._replace(row_axis=lambda rank: 1 if rank > 1 else None),
    policy=POLICY,
    horizon=count(1),
    outcome=OUTCOME,
    temperature=ZERO_OR_POSITIVE,
    terminal_values=VALUES,
)


@_finite
def solve_finite(
    model: MDP,
    horizon: int,
    *,
    outcome: str = "expected",
    temperature: float | Array = 0,
    terminal_values: Float[Array, " S"] | None = None,
) -> FiniteSolution:
    """The policy with the largest discounted total over `horizon` steps, by backward induction.

    Args:
        model: the MDP. Any field may have a leading axis with an entry for each step.
        horizon: the number of actions taken.
        outcome, temperature: as in `solve`.
        terminal_values: the worth of each state after the last step; by default 0.

    >>> stay_or_move = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    >>> plan = solve_finite(MDP(stay_or_move, [[1, 0], [3, 0]], 1), 2)
    >>> plan.policy.tolist(), plan.values.tolist(), plan.mean_reward.tolist()
    ([[1, 0], [0, 0]], [3.0, 6.0], [1.5, 3.0])
    """
    stages = Stages(model, None, unless_literal_zero(temperature), terminal_values)
    totals, (policy, log_probs) = induct(lax.stop_gradient(stages), horizon, outcome)
    # Near the solution, a hard optimum is the value of its own policy.
    stages = stages._replace(policy=policy) if log_probs is None else stages
    (values, sums), log_probs = known_value(
        lambda stages: replay(stages, horizon, outcome), (totals, log_probs), stages
    )
    return FiniteSolution(values, sums / horizon, policy, log_probs)  # pyright: ignore


@_finite
def evaluate_finite(
    model: MDP,
    policy: Int[Array, "*T S"] | Float[Array, "*T S A"],
    horizon: int,
    *,
    outcome: str = "expected",
    temperature: float | Array = 0,
    terminal_values: Float[Array, " S"] | None = None,
) -> FiniteValues:
    """What `policy` earns in `horizon` steps. The options are those of `solve_finite`.

    The policy is actions [S] or probabilities [S, A], and may have a leading time axis.

    >>> earned = evaluate_finite(MDP([[[1], [1]]], [[1, 3]], 0.5), [[0], [1]], 2)
    >>> earned.values.item(), earned.mean_reward.item()
    (2.5, 2.0)
    """
    stages = Stages(model, policy, unless_literal_zero(temperature), terminal_values)
    return evaluate_stages(stages, horizon, outcome)


def evaluate_stages(stages: Stages, horizon: int, outcome: str = "expected") -> FiniteValues:
    totals = induct(lax.stop_gradient(stages), horizon, outcome)[0]
    values, sums = known_value(lambda stages: replay(stages, horizon, outcome)[0], totals, stages)
    return FiniteValues(values, sums / horizon)
