"""Backward induction over a finite horizon.

Totals grow with the horizon while their differences do not, so the part that all states share is
summed apart. Once the differences of a constant model stop changing, so does the backup.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.batching import skip_unless
from probjax._core.reductions import everywhere
from probjax._numerics.compensated import two_sum
from probjax._numerics.fixed_point import known_value
from probjax._numerics.scan import split_varying
from probjax.mdp._bellman import Policy, Problem, log_policy, prepare
from probjax.mdp._dynamics import greedy, row_sums
from probjax.mdp._model import MDP, Sparse, probabilities
from probjax.mdp._rounding import unit_roundoff


class Stages(NamedTuple):
    """A finite-horizon problem. The model's fields and the policy may have a time axis.

    Attributes:
        policy: actions or probabilities to follow, or None to find the best.
    """

    model: MDP
    policy: Array | None
    temperature: Array | None
    terminal_values: Float[Array, " S"] | None


class Decisions(NamedTuple):
    """The best actions, if they were sought, and the log probabilities of a soft policy."""

    actions: Int[Array, "*T S"] | None
    log_probs: Float[Array, "*T S A"] | None


class _Step(NamedTuple):
    """One step's problem, and the same without discount or entropy, to count its rewards."""

    scored: Problem
    counted: Problem


class _Total(NamedTuple):
    """differences + level + error, of which the last two are a compensated sum."""

    differences: Float[Array, " S"]
    level: Float[Array, ""]
    error: Float[Array, ""]


# The discounted values, and the plain sums of the rewards.
Totals = tuple[Float[Array, " S"], Float[Array, " S"]]


def induct(stages: Stages, horizon: int, outcome: str) -> tuple[Totals, Decisions]:
    """The totals from the first step on, and each step's decisions. Not differentiable."""
    varying, step_at = _steps(stages, outcome)
    last = _last_totals(stages)
    # Without a discount, terminal values or entropy, the two totals are the same.
    alike = (stages.model.discount == 1).all() & ~last[0].differences.any()
    alike &= stages.temperature is None

    def go_back(state: tuple, entries: list[Array]) -> tuple[tuple, Decisions]:
        totals, backed_up, changed = state
        step = step_at(entries)

        def back_up() -> tuple[Totals, Decisions]:
            return _back_up(step, totals, stages.policy is None, alike)

        backed_up = back_up() if varying else skip_unless(changed, back_up, backed_up)
        totals, changed = _moved_both(totals, backed_up[0], step)
        return (totals, backed_up, changed), backed_up[1]

    shapes = jax.eval_shape(
        lambda: _back_up(step_at([x[0] for x in varying]), last, stages.policy is None, alike)
    )
    start = last, jax.tree.map(jnp.zeros_like, shapes), jnp.array(True)
    (totals, _, _), decisions = lax.scan(go_back, start, varying, horizon, reverse=True)
    return _joined(totals), decisions


def replay(stages: Stages, horizon: int, outcome: str) -> tuple[Totals, Array | None]:
    """The totals and log probabilities of `induct`, with every step made, for derivatives."""
    varying, step_at = _steps(stages, outcome)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def go_back(totals: tuple[_Total, ...], entries: list[Array]) -> tuple[tuple, Array | None]:
        step = step_at(entries)
        step = _Step(*(_as_given(x, total.level) for x, total in zip(step, totals, strict=True)))
        backed_up, decisions = _back_up(step, totals, stages.policy is None, None)
        return _moved_both(totals, backed_up, step)[0], decisions.log_probs

    totals, log_probs = lax.scan(go_back, _last_totals(stages), varying, horizon, reverse=True)
    return _joined(totals), log_probs


def _as_given(problem: Problem, level: Array) -> Problem:
    """The level skips the backup because probabilities sum to 1. Their derivatives need not."""

    def surplus(parts: tuple[Array, Array, Array | None]) -> Array:
        probs, scales, weights = parts
        masses = jnp.ones_like(scales) if problem.is_game else probs.sum(2).T * scales
        return masses if weights is None else masses - 1 / weights.sum(0)

    parts = problem.dynamics.probs, problem.dynamics.scales, problem.weights
    zeros = known_value(surplus, jnp.zeros_like(problem.rewards), parts)
    return problem._replace(rewards=problem.rewards + problem.discount * level * zeros)


def _joined(totals: tuple[_Total, ...]) -> Totals:
    scored, counted = (x.differences + (x.level + x.error) for x in totals)
    return scored, counted


def _moved_both(totals: tuple[_Total, ...], backed_up: Totals, step: _Step) -> tuple[tuple, Array]:
    scored, counted = map(_moved, totals, backed_up, (step.scored.discount, 1), strict=True)
    return (scored[0], counted[0]), scored[1] | counted[1]


def _last_totals(stages: Stages) -> tuple[_Total, ...]:
    rewards = stages.model.rewards
    zeros = jnp.zeros_like(rewards, shape=rewards.shape[-3])
    values = zeros if stages.terminal_values is None else stages.terminal_values
    return tuple(_Total(x, zeros[0], zeros[0]) for x in (values, zeros))


def _steps(stages: Stages, outcome: str) -> tuple[list[Array], Callable[[list[Array]], _Step]]:
    """The arrays with a time axis, and the function that makes a step of their entries."""
    model, policy, temperature, _ = stages
    parts = model.transitions, model.rewards, model.discount, row_sums(probabilities(model)), policy
    transition_ranks = [3, 3] if isinstance(model.transitions, Sparse) else [3]
    policy_rank = [] if policy is None else [1 if policy.dtype == jnp.int32 else 2]
    varying, merge = split_varying(parts, [*transition_ranks, 3, 0, 2, *policy_rank])

    def step_at(entries: list[Array]) -> _Step:
        *fields, sums, policy = merge(entries)
        scored = prepare(MDP(*fields), outcome, temperature, sums)
        counted = scored._replace(discount=jnp.ones_like(scored.discount), temperature=None)
        if policy is None:
            return _Step(scored, counted)
        return _Step(*(_followed(x, policy.T, not varying) for x in (scored, counted)))

    if varying:
        return varying, step_at
    constant = step_at([])
    return varying, lambda _: constant


def _followed(problem: Problem, policy: Policy, lasting: bool) -> Problem:
    """A dense model's actions are worth merging if the result is used at every step."""
    problem = problem.following(policy)
    dense = problem.dynamics.successors is None
    return problem.merged() if lasting and dense and not problem.is_game else problem


def _back_up(
    step: _Step, totals: tuple[_Total, ...], choosing: bool, alike: Array | None
) -> tuple[Totals, Decisions]:
    problem = step.scored
    q_values = problem.backup(totals[0].differences)
    actions = greedy(q_values)[1]
    values = problem.worth(q_values, actions)

    def count() -> Array:
        counted = step.counted
        if choosing:
            counted = counted.following(problem.choose(q_values, actions))
        return counted.worth(counted.backup(totals[1].differences))

    sums = count() if alike is None else skip_unless(~alike, count, values)
    soft = problem.temperature
    log_probs = None if soft is None else log_policy(q_values, actions, soft).T
    return (values, sums), Decisions(actions if choosing else None, log_probs)


def _moved(total: _Total, backed_up: Array, discount: Array | int) -> tuple[_Total, Array]:
    """The total one step earlier, and whether its differences changed by more than rounding."""
    level, error = two_sum(total.level, discount * total.error + (discount - 1) * total.level)
    # The level is the total nearest to 0, so no state's difference is larger than its total.
    shift = jnp.clip(-(level + error), backed_up.min(), backed_up.max())
    differences = backed_up - shift
    noise = 8 * unit_roundoff(shift) * jnp.abs(shift)
    changed = ~everywhere(jnp.abs(differences - total.differences) <= noise)
    return _Total(differences, *two_sum(level, error + shift)), changed
