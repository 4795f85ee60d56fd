"""The linear system x = b + discount * P x of one policy: by sweeps, factorisation or doubling.

Near discount 1 the solution is a large common level plus small differences. Unless the chain
can end, the level is taken out, which leaves a system that is as easy as the chain mixes fast.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._core.batching import update_if
from probjax._core.reductions import largest
from probjax._core.sharding import replicated
from probjax._numerics.series import (
    Linear,
    sum_in_rounds,
    sum_series,
    total_size,
    transposed,
)
from probjax.mdp._dynamics import Dynamics, take

# Beyond this a sparse model never becomes a matrix.
_MAX_FACTORED_SPARSE = 1024
# An LU factorisation of S states takes about as long as S^3 / this many successors in sweeps.
_LU_SPEED = 100
_MAX_DOUBLINGS = 60
# The most sweeps for one linear system, and for one solve at its default number of iterations.
MAX_SWEEPS = 2**20
MAX_WORK = 2**22
# Failing to factorise counts as this many, so that it is not tried again and again.
_SINGULAR_WORK = 2**16
TOO_SLOW = "the chain is too slow to end or mix for this precision or, if sparse, for its sweeps"


class Chain(NamedTuple):
    """One policy's dynamics.

    Attributes:
        discounts: the discount, or 0 at states whose value is held.
        levelled: whether the common level is taken out.
    """

    dynamics: Dynamics
    discounts: Float[Array, " S"]
    levelled: Bool[Array, ""]

    @property
    def is_deterministic(self) -> bool:
        return self.dynamics.successors is not None and self.dynamics.probs.shape[1:] == (1, 1)

    def sweeps(self, backward: bool = False) -> tuple[Linear, Linear]:
        """x -> discounts * P x, and the same less its level; or their transposes."""
        step = self.dynamics.stepper(self.discounts, backward)

        def differences(x: Array) -> Array:
            return x - self.level(x)

        if backward:
            return step, lambda x: step(differences(x))
        return step, lambda x: differences(step(x))

    def level(self, x: Array) -> Array:
        return jnp.where(self.levelled, x.mean(0), 0)

    def matrix(self) -> Float[Array, "S S"]:
        """The matrix of x - sweep(x), with the level taken out."""
        discounts = replicated(self.discounts)
        shares = jnp.full_like(discounts, self.levelled / len(discounts))
        mean_row = self.dynamics.stepper(discounts, backward=True)(shares)
        departures = discounts[:, None] * self.dynamics.departures()
        return replicated(jnp.diag(1 - discounts) + departures + replicated(mean_row))


def sweeps_per_factorization(dynamics: Dynamics) -> int | None:
    """How many sweeps cost as much as an LU factorisation, or None if there can be none."""
    size = len(dynamics.probs)
    if dynamics.successors is not None and size > _MAX_FACTORED_SPARSE:
        return None
    return 20 + size**3 // (_LU_SPEED * dynamics.probs.size)


def solve_differences(
    chain: Chain, b: Array, max_sweeps: Array | int, rtol: Array | float, may_factor: Array | bool
) -> tuple[Array, Array]:
    """Approximate x = b + discounts * P x up to its level, factorising if sweeps prove slow.

    Also returns the work done, in sweeps.
    """
    if chain.is_deterministic:
        return _sum_paths(chain, b, backward=False), jnp.int32(_MAX_DOUBLINGS)
    step, sweep = chain.sweeps()
    if sweeps_per_factorization(chain.dynamics) is None:
        # Levelling and measuring a term take as long as a sparse step, so they are done seldom.
        x, _, work = sum_in_rounds([step, step, step, sweep], b, max_sweeps, rtol)
        return x, work
    x, converged, work = sum_series([sweep], b, max_sweeps, rtol)

    def factor() -> tuple[Array, Array]:
        exact, horizons = jnp.linalg.solve(chain.matrix(), jnp.stack([b, jnp.ones_like(b)], 1)).T
        # At discount 1 a policy that all but never ends has a singular matrix.
        solved = jnp.abs(horizons).max() * jnp.finfo(b.dtype).eps < 0.5
        return jnp.where(solved, exact, x), jnp.where(solved, work, _SINGULAR_WORK)

    return update_if(~converged & may_factor, factor, (x, work))


def solve_exactly(dynamics: Dynamics, discounts: Float[Array, " S"], b: Array) -> Array:
    """The x with x = b + discounts * P x, differentiable in every mode."""
    whole = Chain(dynamics, discounts, jnp.array(False))
    # A state that is never left is solved at once, and then held.
    held = dynamics.absorbing() | (discounts == 0)
    chain = Chain(dynamics, jnp.where(held, 0, discounts), ~held.any() & (discounts[0] < 1))
    stays = 1 / jnp.where(held, 1 - discounts, 1)
    budget, eps = sweeps_per_factorization(dynamics), jnp.finfo(b.dtype).eps

    def add_level(x: Array) -> Array:
        decay = jnp.where(chain.levelled, 1 - discounts[0], 1)
        return x + chain.level(chain.sweeps()[0](x)) / decay

    def differences(b: Array, backward: bool) -> Array:
        steps, norm = [chain.sweeps(backward)[1]], total_size if backward else largest
        if budget is None:
            x, converged, _ = sum_in_rounds(steps, b, MAX_SWEEPS, eps, norm)
            return jnp.where(converged, x, jnp.nan)
        x, converged, _ = sum_series(steps, b, budget, eps, norm)

        def factor() -> Array:
            return jnp.linalg.solve(chain.matrix().T if backward else chain.matrix(), b)

        return update_if(~converged, factor, x)

    def solve(_: Linear, b: Array) -> Array:
        if chain.is_deterministic:
            return _sum_paths(whole, b, backward=False)
        return add_level(differences(stays * b, backward=False))

    def solve_transposed(_: Linear, b: Array) -> Array:
        if chain.is_deterministic:
            return _sum_paths(whole, b, backward=True)
        return stays * differences(transposed(add_level)(b), backward=True)

    # The level relies on rows that sum to 1, so it must stay out of what is differentiated.
    return lax.custom_linear_solve(
        lambda x: x - discounts * dynamics.expect(x).sum(0), b, solve, solve_transposed
    )


def _sum_paths(chain: Chain, b: Array, backward: bool) -> Array:
    """Solve a deterministic chain, or its transpose, by doubling the length of its paths."""

    def double(state: tuple) -> tuple:
        x, ends, lost, num_doublings = state
        kept = 1 - lost
        x = x.at[ends].add(kept * x) if backward else x + kept * take(x, ends)
        # Near discount 1, what discounting has taken is known to more digits than what it left.
        lost += kept * take(lost, ends)
        return x - chain.level(x), take(ends, ends), lost, num_doublings + 1

    assert chain.dynamics.successors is not None
    start = b, chain.dynamics.successors[:, 0, 0], 1 - chain.discounts, 0
    return lax.while_loop(lambda s: (s[2] < 1).any() & (s[3] < _MAX_DOUBLINGS), double, start)[0]
