"""The rewards that were seen, and the normal-gamma belief about their means."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, UInt32

from probjax._core.pytree import Model, Pytree
from probjax._numerics.cells import cell, with_cell
from probjax._numerics.compensated import two_sum
from probjax._numerics.gamma import log_gamma
from probjax._numerics.words import normal, stream

# Running sums over so many terms lose few digits.
_CHUNK = 4096
_WIDTH = 6
# A drawn standard deviation is at most so many times the typical one.
_WIDEST = 1e12


class Moments(Pytree):
    """For each state and action, the `count`, `mean` and `largest` of the rewards that were seen,
    and the sum of their `squares` about the mean.

    Attributes:
        table: those four, and what rounding has kept from the mean and the squares. Without that,
            a mean that takes one step at a time would drift after a million.
    """

    table: Float[Array, "S A 6"]

    @classmethod
    def empty(cls, num_states: int, num_actions: int, dtype: jnp.dtype) -> Moments:
        return cls(jnp.zeros((num_states, num_actions, _WIDTH), dtype))

    @property
    def count(self) -> Float[Array, "S A"]:
        return self.table[..., 0]

    @property
    def mean(self) -> Float[Array, "S A"]:
        return self.table[..., 1]

    @property
    def largest(self) -> Float[Array, "S A"]:
        return self.table[..., 2]

    @property
    def squares(self) -> Float[Array, "S A"]:
        return self.table[..., 3]

    def with_one(
        self, state: Array, action: Array, reward: Array, weight: Array | int = 1
    ) -> "Moments":
        """`weight` is 0 or 1."""
        row = _merged(cell(self.table, state, action), weight, reward, reward, 0)
        return Moments(with_cell(self.table, row, state, action))

    def with_many(self, states: Array, actions: Array, rewards: Array, given: Array) -> Moments:
        pairs = states * self.shape[1] + actions
        rows = self.table.reshape(-1, _WIDTH)
        number = -(-len(pairs) // max(_CHUNK, len(rows)))
        size = -(-len(pairs) // number)
        # A pair past the last is dropped.
        log = jnp.where(given, pairs, len(rows)), rewards
        chunks = [jnp.pad(x, (0, number * size - len(x)), constant_values=len(rows)) for x in log]

        def add(rows: Array, chunk: list[Array]) -> tuple[Array, None]:
            return _merged(rows, *_summary(chunk[0], chunk[1], len(rows))), None

        rows = lax.scan(add, rows, [x.reshape(number, size) for x in chunks])[0]
        return Moments(rows.reshape(self.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape


def _summary(pairs: Array, rewards: Array, num_pairs: int) -> tuple[Array, Array, Array, Array]:
    """Each pair's count, mean, largest and squares. Equal rewards give exactly no squares."""

    def total(terms: Array | int) -> Array:
        return jnp.zeros(num_pairs, rewards.dtype).at[pairs].add(terms, mode="drop")

    def less(centres: Array) -> Array:
        return rewards - centres.at[pairs].get(mode="clip")

    count, lowest = total(1), jnp.full(num_pairs, -jnp.inf, rewards.dtype)
    largest = lowest.at[pairs].max(rewards, mode="drop")
    largest, share = jnp.where(count > 0, largest, 0), 1 / jnp.maximum(count, 1)
    rough = lax.stop_gradient(largest + total(less(largest)) * share)
    shift = total(less(rough)) * share
    squares = total(less(rough) ** 2) - count * shift**2
    return count, rough + shift, largest, jnp.where(squares < 0, 0, squares)


def _merged(
    rows: Array, count: Array | int, mean: Array, largest: Array, squares: Array | int
) -> Array:
    """Rows of the table, joined with a further sample (Chan, Golub and LeVeque)."""
    had, old_mean, old_largest, old_squares, mean_rest, squares_rest = jnp.unstack(rows, axis=-1)
    share = count / jnp.maximum(had + count, 1)
    gap = mean - old_mean - mean_rest
    mean, mean_rest = two_sum(old_mean, mean_rest + gap * share)
    squares, squares_rest = two_sum(old_squares, squares_rest + squares + had * share * gap * gap)
    is_larger = (share > 0) & ((had == 0) | (largest > old_largest))
    largest = jnp.where(is_larger, largest, old_largest)
    return jnp.stack([had + count, mean, largest, squares, mean_rest, squares_rest], -1)


class NormalGamma(Model):
    """The prior of normal rewards whose mean and variance are both unknown.

    1 / variance ~ Gamma(noise_count / 2, rate = noise_count noise^2 / 2)
    mean reward ~ Normal(mean, variance (scale / noise)^2)

    A `mean` of -inf forbids the action.
    """

    mean: Float[Array, "S A"]
    scale: Float[Array, "S A"]
    noise: Float[Array, "S A"]
    noise_count: Float[Array, "S A"]

    def expected(self, seen: Moments) -> Float[Array, "S A"]:
        """The posterior mean."""
        centre, count, share = self._weights(seen)
        mean = centre * share + seen.mean * (seen.count / count)
        return jnp.where(self.mean == -jnp.inf, -jnp.inf, mean)

    def draw(self, seeds: UInt32[Array, "5 2"], seen: Moments) -> tuple[Array, Array]:
        """Mean rewards from the posterior, and the standard deviations of rewards about them."""
        centre, count, share = self._weights(seen)
        gap = seen.mean - centre
        unit = lax.stop_gradient(
            self.noise + jnp.sqrt(seen.squares + seen.count * share * gap * gap)
        )
        squares = self.noise_count * (self.noise / unit) ** 2 + seen.squares / unit / unit
        squares += seen.count * share * (gap / unit) ** 2
        precision = log_gamma(seeds[1:], (self.noise_count + seen.count) / 2)
        # The tails of a vague prior reach past the largest float, and -inf would forbid an action.
        factor = jnp.minimum((jnp.log(squares / 2) - precision) / 2, math.log(_WIDEST))
        deviation = unit * jnp.exp(factor)
        error = deviation * lax.rsqrt(count) * normal(stream(seeds[0], *count.shape), count.dtype)
        return self.expected(seen) + error, deviation

    def _weights(self, seen: Moments) -> tuple[Array, Array, Array]:
        """A finite prior mean, the posterior's number of observations, and the prior's share."""
        own = (self.noise / self.scale) ** 2
        count = own + seen.count
        return jnp.where(self.mean == -jnp.inf, 0, self.mean), count, own / count
