"""The fast informed bound (Hauskrecht, 2000): the values of an agent who learns each state a step
late. No policy earns more."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._numerics.fixed_point import fixed_point, solve_contraction
from probjax._numerics.linalg import dot
from probjax.pomdp._controller import ROUNDINGS
from probjax.pomdp._evaluation import max_sweeps
from probjax.pomdp._problem import Problem

QValues = Float[Array, "A S"]


def backup(q_values: QValues, problem: Problem) -> QValues:
    """R(s, a) + discount * sum over o of max over a' of sum over s' of T E Q(s', a')"""

    def future(action: Array) -> Array:
        seen = q_values.T[:, :, None] * problem.emissions[action].T[:, None]
        expected = problem.expect(seen.reshape(len(seen), -1), action)
        return expected.reshape(seen.shape).max(1).sum(1)

    actions = jnp.arange(len(q_values), dtype=jnp.int32)
    return problem.rewards + problem.discount * lax.map(future, actions)


def informed_values(problem: Problem) -> QValues:
    """Sweeps from above, each of which is an upper bound, until rounding stops them."""
    eps, discount = jnp.finfo(problem.rewards.dtype).eps, problem.discount
    tail, limit = discount / (1 - discount), max_sweeps(discount)

    def sweep(state: Any) -> Any:
        """The values are `level + old`, so that rounding follows their differences alone."""
        level, old, _, number = state
        paid = problem.rewards - (1 - discount) * level
        new = backup(old, problem._replace(rewards=paid))
        sizes = jnp.abs(problem.rewards) + jnp.abs(paid) + jnp.abs(new - paid)
        rounding = ROUNDINGS * eps * sizes
        # What all the entries still lose in a sweep, they will lose again in each later one.
        shift = tail * jnp.minimum((new - old + 2 * rounding).max(), 0)
        new = jnp.minimum(new + rounding + shift, old)
        is_falling = (old - new > rounding + eps * (1 - discount) * jnp.abs(level)).any()
        moved = lax.optimization_barrier(level + dot(new.max(0), problem.initial))
        return moved, new - (moved - level), is_falling, number + 1

    top = problem.rewards.max() / (1 - discount)
    start = top + ROUNDINGS * eps * jnp.abs(top), jnp.zeros_like(problem.rewards), True, 0
    level, rest, *_ = lax.while_loop(lambda state: state[2] & (state[3] < limit), sweep, start)
    return level + rest + eps * jnp.abs(level)


def upper_bound(problem: Problem, q_values: QValues) -> Array:
    """The bound at the initial belief, tightened by looking a step ahead."""

    def solve(jacobian: Callable, b: QValues, _: QValues, problem: Problem) -> QValues:
        return solve_contraction(jacobian, b, max_sweeps(lax.stop_gradient(problem.discount)))

    q_values = fixed_point(backup, solve, q_values, problem)
    joint = problem.each_action(problem.predict, problem.initial[None]).mT * problem.emissions
    futures = dot(joint, q_values.T).max(-1).sum(-1)
    ahead = dot(problem.rewards, problem.initial) + problem.discount * futures
    sizes = dot(jnp.abs(problem.rewards), problem.initial) + jnp.abs(futures)
    return (ahead + 2 * ROUNDINGS * jnp.finfo(ahead.dtype).eps * lax.stop_gradient(sizes)).max()
