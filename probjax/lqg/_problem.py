"""Costs, controllers and solutions, and the terms of the cost that both horizons share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from probjax._core.pytree import Pytree
from probjax._numerics.linalg import matmul, matvec, sandwich
from probjax.lds._model import LDS


class Solution(Pytree):
    """The best controller: u = offset - gain @ filtered mean. A finite horizon adds a time axis.

    Attributes:
        gain: the feedback, for k controls and n states.
        offset: what answers the system's `transition_offset`; zero if it has none.
        cost_to_go: the P for which s'Ps is the quadratic part of the cost from state s on.
        expected_cost: the mean cost per step.
        num_iters: the most Newton steps that either Riccati equation took, or the horizon.
        converged: whether all the above were found.
    """

    gain: Float[Array, "*T k n"]
    offset: Float[Array, "*T k"]
    cost_to_go: Float[Array, "*T n n"]
    expected_cost: Float[Array, ""]
    num_iters: Int[Array, ""]
    converged: Bool[Array, ""]


class Controller(NamedTuple):
    gain: Float[Array, "*T k n"]
    offset: Float[Array, "*T k"] | None = None

    def control(self, mean: Float[Array, "*T n"]) -> Float[Array, "*T k"]:
        feedback = matvec(self.gain, mean)
        return -feedback if self.offset is None else self.offset - feedback

    def solution(self, cost_to_go: Array, cost: Array, num_iters: Array, found: Array) -> Solution:
        # A product, so that a gain that was not found has no offset either.
        offset = 0 * jnp.abs(self.gain[..., 0]) if self.offset is None else self.offset
        return Solution(self.gain, offset, cost_to_go, cost, num_iters, found)


class Costs(NamedTuple):
    state: Float[Array, "*T n n"]
    control: Float[Array, "*T k k"]
    terminal: Float[Array, "n n"] | None = None

    def under(self, gain: Float[Array, "*T k n"]) -> Float[Array, "*T n n"]:
        """The cost of a known state and of the feedback to it."""
        return self.state + sandwich(gain.mT, self.control)

    def of_means(self, controller: Controller, means: Float[Array, "*T n"]) -> Float[Array, " *T"]:
        """The cost of each step if there were no noise."""
        return quadratic(self.state, means) + quadratic(self.control, controller.control(means))

    def of_noise(
        self, cost_to_go: Array, emission: Array, predicted_cov: Array, gain: Array, cov: Array
    ) -> Float[Array, " *T"]:
        """What noise adds at each step, given the covariances and the gain of the filter.

        The filter's error is paid for at once, and the jump in its mean from then on. The jump's
        covariance is predicted_cov - cov, but that difference would cancel for weak sensors.
        """
        jump_cov = matmul(gain, matmul(emission, predicted_cov))
        return (self.state * cov + cost_to_go * jump_cov).sum((-2, -1))


def quadratic(matrix: Float[Array, "*T n n"], x: Float[Array, "*T n"]) -> Float[Array, " *T"]:
    return (x * matvec(matrix, x)).sum(-1)


def control_matrix(system: LDS) -> Float[Array, "*T n k"]:
    assert system.control is not None
    return system.control


def infinite_unless(found: Array | bool, cost: Array) -> Array:
    """The inputs are finite, so a cost of NaN is a sum that has diverged."""
    return jnp.where(found & jnp.isfinite(cost), cost, jnp.inf)
