"""What a state shows: the protocol of all emissions, and its defaults for a user's own."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arrays import is_missing
from probjax._core.pytree import Model
from probjax._numerics.chain import Evidence
from probjax._numerics.extrapolation import LEAST_KEPT


class Options(NamedTuple):
    """The emission's fields that may change, and the type and ridge of its covariances."""

    learn: frozenset[str]
    covariance: str | None
    ridge: Array


class Emission(Model):
    """The base of all emissions. A subclass declares its arrays as annotated fields.

    Inference needs only `log_prob`. EM also needs `statistics` and `maximize`, and `hmm.sample`
    needs `sample`. Observations that are all NaN, or integers all -1, count as missing and never
    reach these methods.

    >>> class Exponential(Emission):
    ...     rates: Array
    ...     def log_prob(self, observation):
    ...         return jnp.log(self.rates) - self.rates * observation
    >>> Exponential([1, 1]).log_prob(2.0).tolist()
    [-2.0, -2.0]
    """

    def log_prob(self, observation: Array) -> Float[Array, " K"]:
        """The log density of one observation in each state."""
        raise self._lacks("log_prob")

    def statistics(self, observations: Array, weights: Float[Array, "K N"]) -> Any:
        """Any pytree of sums over N observations, each weighted by its probability in a state."""
        raise self._lacks("statistics")

    def maximize(self, statistics: Any) -> Self:
        """The most likely emission, given the sums over all observations."""
        raise self._lacks("maximize")

    def sample(self, key: PRNGKeyArray, states: Int[Array, " T"]) -> Array:
        """An observation for each state of a sequence."""
        raise self._lacks("sample")

    def num_parameters(self) -> int | Array:
        """How many are free, for `hmm.bic`. By default, all entries of all fields."""
        return sum(leaf.size for leaf in jax.tree.leaves(self))

    def _lacks(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"this call needs {type(self).__name__} to define {method}")

    # The kernels call the methods below, which the built-in emissions replace.

    # Whether integers stay integers, with -1 for a missing one.
    takes_symbols: ClassVar[bool] = True

    def checked(self, name: str, num_states: int) -> Self:
        """The emission in its standard shape."""
        for path, leaf in jax.tree.leaves_with_path(self):
            checks.require(name + jax.tree_util.keystr(path), "not be NaN", _is_number, leaf)
        return self

    def step_rank(self, observations: Array) -> int:
        """How many axes an observation has, if `observations` may be a batch without lengths."""
        return observations.ndim - 1

    def as_rows(self, name: str, steps: Array, given: Array, num_states: int) -> Array:
        """`steps`, which has one leading axis, in standard form. `given` is its source."""
        checks.require_no_infinity(name, steps.reshape(given.shape))
        shape = jax.eval_shape(self.log_prob, steps[0]).shape
        if shape != (num_states,):
            raise ValueError(
                f"{type(self).__name__}.log_prob gives shape {shape} for an observation of shape "
                f"{steps.shape[1:]}, but must give [K] = ({num_states},)"
            )
        return steps

    def source(self) -> Any:
        """What scores and tallies rows for the chain."""
        return self

    def evidence(self, rows: Array) -> Evidence:
        seen, rows = _fill_gaps(rows)
        return Evidence(jnp.where(seen, jax.vmap(self.log_prob, out_axes=1)(rows), 0))

    def relative_logs(self, rows: Array) -> Float[Array, "K N"]:
        return self.evidence(rows).relative_logs()

    def tally(self, rows: Array, weights: Float[Array, "K N"]) -> Any:
        seen, rows = _fill_gaps(rows)
        return (weights * seen).sum(1), self.statistics(rows, weights * seen)

    def tally_shapes(self, num_states: int) -> list[tuple[int, ...]] | None:
        """Those of a tally's leaves, if they are known without an observation."""
        return None

    def separate_fields(self) -> tuple[str, ...]:
        """The fields that can be learned on their own."""
        return ()

    def constrained(self, options: Options) -> Self:
        """The emission in the form that `improved` returns."""
        return self

    def improved(self, tally: Any, given: Any, options: Options) -> Self:
        """The M-step. States without data, and fields not learned, are taken from `given`."""
        alive = has_data(tally[0])

        def keep(new: Array, old: Array) -> Array:
            if old.shape[:1] != alive.shape:
                return new
            return jnp.where(alive.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        return jax.tree.map(keep, self.maximize(tally[1]), given)

    def repaired(self, latest: Any) -> tuple[Self, Array]:
        """An emission near this extrapolated one, and whether it is valid."""
        return latest, jnp.array(True)

    def scales(self) -> Self:
        """The natural size of each entry."""
        return jax.tree.map(lambda x: jnp.full_like(x, _or_one(jnp.abs(x).max())), self)


def has_data(counts: Float[Array, " K"]) -> Array:
    """True of NaN, so that a failure shows."""
    return ~(counts <= jnp.finfo(counts.dtype).eps ** 2 * counts.sum())


def frequencies(counts: Float[Array, "K V"], given: Float[Array, "K V"]) -> Float[Array, "K V"]:
    """Each row's shares, or the `given` ones if it has no data."""
    totals = counts.sum(1, keepdims=True)
    alive = has_data(totals[:, 0])[:, None]
    return jnp.where(alive, counts / jnp.where(alive, totals, 1), given)


def kept_positive(probs: Array, latest: Array) -> Array:
    """Extrapolated distributions, made valid. Zeros stay, and none are added."""
    probs = jnp.where(latest > 0, jnp.maximum(probs, LEAST_KEPT * latest), 0)
    return probs / probs.sum(-1, keepdims=True)


def num_free(probs: Array) -> Array:
    """The free parameters of distributions over the last axis."""
    return jnp.asarray(probs.size - probs.size // probs.shape[-1])


def _fill_gaps(rows: Array) -> tuple[Array, Array]:
    """Which rows have a value, and the rows with one that does in place of the others."""
    seen = ~is_missing(rows).reshape(len(rows), -1).all(1)
    stand_in = lax.stop_gradient(jnp.where(seen.any(), rows[seen.argmax()], 1))
    return seen, jnp.where(seen.reshape(-1, *[1] * stand_in.ndim), rows, stand_in)


def _or_one(x: Array) -> Array:
    return jnp.where(x > 0, x, 1)


def _is_number(x: Array) -> Array:
    return ~jnp.isnan(x)
