"""What the kernels return. A field that holds states has the structure of a state."""

from typing import Any

from jax import Array
from jaxtyping import Float

from probjax._core.pytree import Pytree


class Filtered(Pytree):
    """Each state given the observations so far.

    Attributes:
        means, variances: [T, ...], of each entry of the state, or of the `statistic`.
        standard_errors: of the means.
        effective_sample_size: 1 / sum of the squared weights, at each step.
        particles, weights: [N, ...] and [N], for the last state.
        log_likelihood_error: the standard error of `log_likelihood`.
    """

    means: Any
    variances: Any
    standard_errors: Any
    effective_sample_size: Float[Array, " T"]
    particles: Any
    weights: Float[Array, " N"]
    log_likelihood: Float[Array, ""]
    log_likelihood_error: Float[Array, ""]


class Smoothed(Filtered):
    """Each state given all the observations. The fields are those of `Filtered`, except:

    Attributes:
        effective_sample_size: the effective number of distinct particles that the trajectories
            pass through at each step.
        particles, weights: [N, T, ...] and [N], whole trajectories.
    """


class Posterior(Pytree):
    """One state. The fields are those of `Filtered`, without a time axis."""

    mean: Any
    variance: Any
    standard_error: Any
    effective_sample_size: Float[Array, ""]
    particles: Any
    weights: Float[Array, " N"]
    log_likelihood: Float[Array, ""]
    log_likelihood_error: Float[Array, ""]


class Utilities(Pytree):
    """The expected utility of each candidate action.

    Attributes:
        gap_error: the standard error of `mean.max() - mean`. All candidates meet the same random
            numbers, so it is often far below `standard_error`.
        effective_sample_size: that of the present state or, for a utility of the whole trajectory,
            the least among all its states.
    """

    mean: Float[Array, " A"]
    standard_error: Float[Array, " A"]
    gap_error: Float[Array, " A"]
    effective_sample_size: Float[Array, ""]
