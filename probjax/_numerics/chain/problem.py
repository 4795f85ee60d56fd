"""What the passes over a chain take and give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core.arguments import Static
from probjax._numerics.linalg import dot, fold, larger
from probjax._numerics.methods import AUTO, Job
from probjax._numerics.scan import entry, split_varying, sum_chunks

# A scatter adds up in order, so a longer chunk would lose digits.
_CHUNK_ENTRIES, _CHUNK_STEPS = 2**16, 2**10


class Evidence(NamedTuple):
    """The likelihood of N steps in each state, given in one of two forms.

    Only a factor has a derivative where it is 0.
    """

    logs: Float[Array, "K N"] | None = None
    factors: Float[Array, "K N"] | None = None

    def only_where(self, counts: Array) -> Evidence:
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
        choices: each step's matrix, if `transition` is a table of them and not a timeline.
        method: whether to run in parallel in time.
    """

    initial: Float[Array, " K"]
    transition: Float[Array, "*T K K"]
    source: Any
    rows: Array
    weights: Float[Array, " T"] | None = None
    cuts: Bool[Array, " T"] | None = None
    level: Float[Array, ""] | None = None
    choices: Int[Array, " T"] | None = None
    method: Static = AUTO

    @property
    def job(self) -> Job:
        return Job(self.method, len(self.rows), len(self.initial))

    @property
    def has_matrix_per_step(self) -> bool:
        return self.transition.ndim == 3 and self.choices is None

    def matrices(self) -> tuple[list[Array], Callable[[list[Array]], Array]]:
        """What a scan must be given, and a function that makes one step's of that its matrix."""
        if self.choices is None:
            return split_varying(self.transition, 2)
        # In reverse mode, each look-up inside a loop costs as much as the whole table.
        if len(self.transition) >= len(self.choices):
            return split_varying(self.transition[self.choices], 2)
        return [self.choices], lambda own: jnp.asarray(entry(self.transition, own[0]))

    def sum_by_choice(self, function: Callable[..., Array], steps: tuple) -> Array:
        """For each matrix of the table, the sum of `function(*step)` [K, K] over its steps."""
        number = len(self.transition)

        def total(chunk: Any, is_new: Array) -> Array:
            choices = jnp.where(is_new, chunk[0], number)
            return jax.ops.segment_sum(jax.vmap(function)(*chunk[1]), choices, number)

        size = min(_CHUNK_ENTRIES // len(self.initial) ** 2, _CHUNK_STEPS)
        return sum_chunks(
            total,
            (self.choices, steps),
            max(size, number, 16),
            max(_CHUNK_ENTRIES, self.transition.size),
        )

    def tallied(self, probs: Float[Array, "T K"]) -> Any:
        def tally(chunk: tuple[Array, Array], is_new: Array) -> Any:
            return self.source.tally(chunk[0], chunk[1].T * is_new)

        return sum_chunks(tally, (self.rows, probs), _CHUNK_STEPS, _CHUNK_ENTRIES)

    def evidence(self) -> Evidence:
        return self.source.evidence(self.rows).only_where(self.timeline()[0] > 0)

    def weighted(self, terms: Float[Array, " T"]) -> Float[Array, " T"]:
        """Each step's part of the total, from its log density."""
        return self.timeline()[0] * (terms if self.level is None else terms - self.level)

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
        terms: the log density of each step given the earlier ones.
    """

    log_likelihood: Float[Array, ""]
    probs: Any = None
    log_probs: Any = None
    tally: Any = None
    initial_slope: Any = None
    transition_slope: Any = None
    factor_slopes: Any = None
    terms: Any = None

    def only(self, wanted: frozenset[str]) -> Posterior:
        return Posterior(self.log_likelihood, **{name: getattr(self, name) for name in wanted})


def sum_of_products(a: Float[Array, "T I"], b: Float[Array, "T J"]) -> Array:
    """a.T @ b, in chunks that keep its digits."""

    def total(chunk: tuple[Array, Array], is_new: Array) -> Array:
        return dot(jnp.where(is_new[:, None], chunk[0], 0).T, chunk[1])

    return sum_chunks(total, (a, b), _CHUNK_STEPS, _CHUNK_ENTRIES)
