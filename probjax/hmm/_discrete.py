"""Emissions of symbols and of counts."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._numerics.chain import Evidence
from probjax._numerics.drawing import draw_counts, draw_from_rows
from probjax._numerics.extrapolation import LEAST_KEPT
from probjax._numerics.linalg import columns, inner
from probjax.hmm._emission import Emission, Options, frequencies, has_data, kept_positive, num_free

# From this count on, five terms of Stirling's series are exact in float64.
_STIRLING_FROM = 16


class Categorical(Emission):
    """Symbols from 0 to V - 1, with -1 or NaN for a missing one.

    >>> jnp.exp(Categorical([[0.5, 0.5], [1, 0]]).log_prob(1)).tolist()
    [0.5, 0.0]
    """

    probs: Float[Array, "K V"]

    def log_prob(self, observation: Array) -> Float[Array, " K"]:
        return self.evidence(jnp.reshape(observation, 1)).as_logs()[:, 0]

    def sample(self, key: PRNGKeyArray, states: Int[Array, " T"]) -> Int[Array, " T"]:
        return draw_from_rows(key, self.probs, states)

    def num_parameters(self) -> Array:
        return num_free(self.probs)

    def checked(self, name: str, num_states: int) -> Self:
        probs = jnp.asarray(self.probs)
        if probs.ndim != 2 or len(probs) != num_states or probs.size == 0:
            raise checks.shape_error(f"{name}.probs", probs, f"[K, V] = ({num_states}, V)")
        return self.replace(probs=checks.normalized(f"{name}.probs", probs))

    @staticmethod
    def step_rank(observations: Array) -> int:  # pyright: ignore
        return int(observations.ndim > 1 and observations.shape[-1] == 1)

    def as_rows(self, name: str, steps: Array, given: Array, num_states: int) -> Array:
        return as_symbols(name, steps, given, self.probs.shape[1])

    def evidence(self, rows: Array) -> Evidence:
        return Evidence(factors=_look_up(self.probs, rows, 1))

    def relative_logs(self, rows: Array) -> Float[Array, "K N"]:
        if self.probs.shape[1] > len(rows):
            return super().relative_logs(rows)
        return _look_up(lax.optimization_barrier(jnp.log(self.probs)), rows, 0)

    def tally(self, rows: Array, weights: Float[Array, "K N"]) -> Float[Array, "K V"]:
        return jax.ops.segment_sum(weights.T, rows, self.probs.shape[1]).T

    def improved(self, tally: Any, given: Any, options: Options) -> Self:
        return self.replace(probs=frequencies(jnp.where(self.probs > 0, tally, 0), given.probs))

    def tally_shapes(self, num_states: int) -> list[tuple[int, ...]]:
        return [self.probs.shape]

    def separate_fields(self) -> tuple[str, ...]:
        return ("probs",)

    def repaired(self, latest: Any) -> tuple[Self, Array]:
        return self.replace(probs=kept_positive(self.probs, latest.probs)), jnp.array(True)


class Poisson(Emission):
    """Counts, with NaN for a missing one. With rates [K, D], there are D independent counts.

    >>> Poisson([1, 2]).log_prob(0).tolist()
    [-1.0, -2.0]
    """

    rates: Float[Array, " K"] | Float[Array, "K D"]
    takes_symbols = False

    def log_prob(self, observation: Array) -> Float[Array, " K"]:
        return self.evidence(jnp.asarray(observation, float).reshape(1, -1)).as_logs()[:, 0]

    def sample(self, key: PRNGKeyArray, states: Int[Array, " T"]) -> Array:
        return draw_counts(key, self.rates[states])

    def checked(self, name: str, num_states: int) -> Self:
        rates = jnp.atleast_1d(self.rates)
        if rates.ndim > 2 or len(rates) != num_states or rates.size == 0:
            raise checks.shape_error(f"{name}.rates", rates, f"[K] = ({num_states},) or [K, D]")
        checks.require_non_negative(f"{name}.rates", rates)
        return self.replace(rates=rates)

    def step_rank(self, observations: Array) -> int:
        return int(self.rates.ndim == 2 or (observations.ndim > 1 and observations.shape[-1] == 1))

    def as_rows(self, name: str, steps: Array, given: Array, num_states: int) -> Array:
        return as_counts(name, steps.astype(self.rates.dtype), given, self.rates[0].size)

    def evidence(self, rows: Array) -> Evidence:
        counts = lax.stop_gradient(columns(rows))
        seen, rates = ~jnp.isnan(counts), self.rates.reshape(len(self.rates), -1, 1)
        logs = _poisson_log_prob(jnp.where(seen, counts, 0), rates)
        return Evidence(jnp.where(seen, logs, 0).sum(1))

    def tally(self, rows: Array, weights: Float[Array, "K N"]) -> tuple[Array, Array]:
        counts = lax.stop_gradient(columns(rows))
        seen = ~jnp.isnan(counts)
        return inner(weights, seen.astype(weights.dtype)), inner(
            weights, jnp.where(seen, counts, 0)
        )

    def improved(self, tally: Any, given: Any, options: Options) -> Self:
        exposures, totals = (x.reshape(self.rates.shape) for x in tally)
        alive = jax.vmap(has_data, 1, 1)(tally[0]).reshape(self.rates.shape)
        rates = jnp.where(self.rates > 0, totals / jnp.where(alive, exposures, 1), 0)
        return self.replace(rates=jnp.where(alive, rates, given.rates))

    def tally_shapes(self, num_states: int) -> list[tuple[int, ...]]:
        return [(num_states, self.rates[0].size)] * 2

    def separate_fields(self) -> tuple[str, ...]:
        return ("rates",)

    def repaired(self, latest: Any) -> tuple[Self, Array]:
        rates = jnp.where(latest.rates > 0, jnp.maximum(self.rates, LEAST_KEPT * latest.rates), 0)
        return self.replace(rates=rates), jnp.array(True)


def as_symbols(name: str, steps: Array, given: Array, size: int) -> Int[Array, " N"]:
    if steps.shape[1:] not in ((), (1,)):
        raise checks.shape_error(name, given, "[T], with one symbol a step")
    symbols = steps.reshape(given.shape)
    if jnp.issubdtype(symbols.dtype, jnp.floating):
        symbols = jnp.where(jnp.isnan(symbols), -1, symbols)
        checks.require(name, "hold whole numbers", _is_whole, symbols)
    checks.require_indices(name, symbols, -1, size)
    return symbols.astype(jnp.int32).reshape(-1)


def as_counts(name: str, steps: Array, given: Array, width: int | None) -> Float[Array, "N D"]:
    rows = checks.as_rows(name, steps, "T, D", width, given)
    checks.require(
        name,
        "hold counts (NaN marks a missing one, and padding needs lengths)",
        _is_count,
        steps.reshape(given.shape),
    )
    return rows


def _look_up(table: Float[Array, "K V"], symbols: Array, if_missing: int) -> Float[Array, "K N"]:
    return jnp.where(symbols < 0, if_missing, jnp.take(table, symbols, axis=1, mode="clip"))


def _poisson_log_prob(counts: Array, rates: Array) -> Array:
    """Measured from its peak at rate = count, since its three usual terms are large and cancel."""
    divisor = jnp.maximum(counts, 1)
    excess = (rates - counts) / divisor
    log_rates = jnp.where(rates > 0, jnp.log(jnp.where(rates > 0, rates, 1)), -jnp.inf)
    is_near = excess > -0.5
    log_ratios = jnp.where(
        is_near, jnp.log1p(jnp.where(is_near, excess, 0)), log_rates - jnp.log(divisor)
    )
    return jnp.where(counts > 0, divisor * (log_ratios - excess) + _peak(divisor), -rates)


def _peak(counts: Array) -> Array:
    """count log(count) - count - log(count!)"""
    series = jnp.polyval(
        jnp.array([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], counts.dtype), counts**-2
    )
    small = np.arange(1, _STIRLING_FROM)
    table = jnp.asarray(small * np.log(small) - small - np.log(small).cumsum(), counts.dtype)
    return jnp.where(
        counts < _STIRLING_FROM,
        table.at[jnp.minimum(counts, _STIRLING_FROM).astype(jnp.int32) - 1].get(mode="clip"),
        -jnp.log(2 * math.pi * counts) / 2 - series / counts,
    )


def _is_whole(x: Array) -> Array:
    return x == jnp.round(x)


def _is_count(x: Array) -> Array:
    return jnp.isnan(x) | (_is_whole(x) & (x >= 0))
