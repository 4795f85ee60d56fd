"""What the passes over a chain take and give."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._numerics.linalg import fold, larger


class Evidence(NamedTuple):
    """The likelihood of N steps in each state, given in one of two forms.

    Only a factor has a derivative where it is 0.
    """

    logs: Float[Array, "K N"] | None = None
    factors: Float[Array, "K N"] | None = None

    def only_where(self, counts: Array) -> "Evidence":
        """In the shape [K, *counts.shape], with nothing said by the steps that do not count."""

        def masked(x: Array | None, blank: int) -> Array | None:
            return None if x is None else jnp.where(counts, x.reshape(-1, *counts.shape), blank)

        return Evidence(masked(self.logs, 0), masked(self.factors, 1))

    def as_logs(self) -> Float[Array, "K N"]:
        return jnp.log(jnp.asarray(self.factors)) if self.logs is None else self.logs

    def relative_logs(self) -> Float[Array, "K N"]:
        """Measured from each step's largest, so that an outlier does not blur the other steps."""
        logs = lax.optimization_barrier(self.as_logs())
        return logs - lax.optimization_barrier(fold(larger, logs))


class Chain(NamedTuple):
    """A chain and its observations.

    Attributes:
        source: a pytree whose `evidence(rows)` scores each row on its own, as does
            `relative_logs(rows)` for paths. Its `tally(rows, weights[K, N])` adds up over rows.
        weights: how much each step counts, the same throughout a sequence. By default, 1.
        cuts: the steps after which a new sequence starts, the last one included.
        level: what to take from each step's log density, so that the total keeps its digits.
    """

    initial: Float[Array, " K"]
    transition: Float[Array, "*T K K"]
    source: Any
    rows: Array
    weights: Float[Array, " T"] | None = None
    cuts: Bool[Array, " T"] | None = None
    level: Float[Array, ""] | None = None

    def timeline(self) -> tuple[Array, Array]:
        """`weights` and `cuts`, with their defaults."""
        length = len(self.rows)
        weights = jnp.ones(length, self.initial.dtype) if self.weights is None else self.weights
        return weights, jnp.arange(length) == length - 1 if self.cuts is None else self.cuts


class Posterior(NamedTuple):
    """The results of a pass; those not asked for are None. All are weighted as the steps are.

    Attributes:
        probs: those of each state at each step.
        log_probs: their logarithms, which do not underflow. They carry no derivative.
        tally: the source's, under `probs`.
        initial_slope, transition_slope, factor_slopes: the gradient of the log-likelihood.
        terms: the log density of each step given the earlier ones, from the scaled pass alone.
    """

    log_likelihood: Float[Array, ""]
    probs: Any = None
    log_probs: Any = None
    tally: Any = None
    initial_slope: Any = None
    transition_slope: Any = None
    factor_slopes: Any = None
    terms: Any = None

    def only(self, wanted: frozenset[str]) -> "Posterior":
        return Posterior(self.log_likelihood, **{name: getattr(self, name) for name in wanted})
