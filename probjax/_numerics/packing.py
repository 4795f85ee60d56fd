"""Sequences laid end to end in windows, so that a ragged batch costs about its real length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core.arguments import Static
from probjax._core.batching import any_in_batch
from probjax._core.hardware import tuned
from probjax._core.sharding import Layout, layout_of
from probjax._numerics.gaussian import column_moments
from probjax._numerics.linalg import smallest_variance
from probjax._numerics.methods import AUTO
from probjax._numerics.scan import sum_terms

# A window is long enough to hide the fixed cost of a pass. Where most of a batch may be padding,
# it is also a small share of the batch.
_WINDOW_STEPS, _MIN_WINDOW_STEPS, _MIN_WINDOWS = 2**16, 2**11, 16
_SAMPLED_STEPS = 256


class Window(NamedTuple):
    """Whole sequences, one after another. A stack of windows has one more leading axis.

    Attributes:
        rows: the data. Those of the steps left over at the end are arbitrary real ones.
        weights: each step's, which is its sequence's; 0 for the steps left over.
        times: each step's place in its sequence.
        cuts: the last steps of sequences, and all those left over. None for a single sequence.
        layout: how the devices of a mesh share a stack.
        method: whether a pass over it is parallel in time.
    """

    rows: Any
    weights: Float[Array, " T"]
    times: Int[Array, " T"]
    cuts: Bool[Array, " T"] | None
    layout: Layout = Layout()
    method: Static = AUTO

    @property
    def start_weights(self) -> Array:
        return jnp.where(self.times == 0, self.weights, 0)

    @property
    def is_last(self) -> Bool[Array, " T"]:
        return self.times == len(self.times) - 1 if self.cuts is None else self.cuts

    @property
    def move_weights(self) -> Array:
        """The weights of the steps that have a successor."""
        return jnp.where(self.is_last, 0, self.weights)


def _unpacked(batch: Any, weights: Array) -> Window:
    shape = jax.tree.leaves(batch)[0].shape[:2]
    times = jnp.arange(shape[1], dtype=jnp.int32)
    weights, times = jnp.broadcast_to(weights[:, None], shape), jnp.broadcast_to(times, shape)
    return Window(batch, weights, times, None)


def unpacked(batch: Any, weights: Array, method: str) -> Window:
    """A window for each sequence of a kernel's batch, which has no padding."""
    return _unpacked(batch, weights)._replace(layout=layout_of(batch), method=Static(method))


def pack(batch: Any, lengths: Array | None, weights: Array, method: str = "auto") -> Window:
    """Fill windows with the sequences of a kernel's `batch` [B, T, ...], each device with its own.

    Spare windows weigh nothing.
    """
    layout = layout_of(batch)
    windows = layout.map(lambda own: _pack(*own), (batch, lengths, weights))
    return windows._replace(layout=layout, method=Static(method))


def _pack(batch: Any, lengths: Array | None, weights: Array) -> Window:
    number, longest = jax.tree.leaves(batch)[0].shape[:2]
    # Room for two of the longest keeps a ragged window at least half full.
    ragged_steps = min(max(number * longest // _MIN_WINDOWS, _MIN_WINDOW_STEPS), _WINDOW_STEPS // 8)
    per_window = (
        max(1, _WINDOW_STEPS // longest) if lengths is None else max(2, ragged_steps // longest)
    )
    num_windows = -(-number // per_window)
    size = -(-number // num_windows) * longest
    if lengths is None and size == longest:
        return _unpacked(batch, weights)
    lengths = jnp.where(weights > 0, longest if lengths is None else lengths, 0).astype(jnp.int32)

    def place(start: Array, length: Array) -> tuple[Array, Array]:
        room = size - start % size
        end = jnp.where(length > room, start + room, start) + length
        return end, end

    total, ends = lax.scan(place, jnp.int32(0), lengths)

    def fill(first: Array) -> Window:
        slots = first + jnp.arange(size, dtype=jnp.int32)
        owners = jnp.searchsorted(ends, jnp.minimum(slots, total - 1), side="right")
        times = slots - ends[owners] + lengths[owners]
        is_real = (times >= 0) & (slots < total)
        times = jnp.where(is_real, times, 0)
        rows = jax.tree.map(lambda x: x[owners, times], batch)
        cuts = ~is_real | (times == lengths[owners] - 1)
        return Window(rows, jnp.where(is_real, weights[owners], 0), times, cuts)

    firsts = size * jnp.arange(num_windows, dtype=jnp.int32)
    return lax.map(lambda first: _zeros_unless(first < total, fill, first), firsts)


def sum_windows[T](function: Callable[[Window], T], windows: Window) -> T:
    """Add up `function(window)` over the windows that have weight."""

    def total(windows: Window) -> T:
        def term(index: Array | int) -> T:
            return function(jax.tree.map(lambda x: x[index], windows))

        if len(windows.weights) == 1:
            return term(0)
        is_used = windows.weights.max(1) > 0
        return sum_terms(lambda index: _zeros_unless(is_used[index], term, index), len(is_used))

    number, size = windows.weights.shape
    return tuned(
        lambda tuning: min(max(tuning.window_steps // size, 1), number),
        lambda at_once: total(windows if at_once == 1 else _joined(windows, at_once)),
    )


def _joined(windows: Window, at_once: int) -> Window:
    """Longer windows, each of `at_once` of these."""

    def join(x: Array) -> Array:
        x = jnp.pad(x, [(0, -len(x) % at_once)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, at_once * x.shape[1], *x.shape[2:])

    joined = jax.tree.map(join, windows._replace(cuts=jax.vmap(lambda w: w.is_last)(windows)))
    return joined._replace(cuts=joined.cuts | (joined.weights == 0))


def sum_shards[T](function: Callable[..., T], windows: Window, *shared: Any) -> T:
    """Add up `function(own windows, *shared)` over the devices whose windows have weight."""
    if not windows.layout.axes:
        return function(windows, *shared)

    def term(*arguments: Any) -> T:
        is_used = (arguments[0].weights[:, 0] > 0).any()
        return _zeros_unless(is_used, lambda arguments: function(*arguments), arguments)

    return windows.layout.sum(term, windows._replace(layout=Layout()), *shared)


def typical_log_density(windows: Window) -> Float[Array, ""]:
    """The part of a step's log density that is due to units, judged on each device's first rows.

    With it taken out, a total is a small number in any unit, so that small gains show.
    """

    def judge(own: Window) -> tuple[Array, Array]:
        level = _level(own.rows[0], own.weights[0])
        return level, jnp.ones_like(level)

    return jnp.divide(*sum_shards(judge, windows))


def _level(rows: Array, weights: Array) -> Array:
    rows, weights = lax.stop_gradient((rows[:_SAMPLED_STEPS], weights[:_SAMPLED_STEPS]))
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        return jnp.zeros((), weights.dtype)
    rows = rows.reshape(len(rows), -1)
    variances = column_moments(rows, weights)[1]
    logs = jnp.where(variances > smallest_variance(rows.dtype), jnp.log(variances), 0)
    return -(~jnp.isnan(rows)).mean(0, dtype=rows.dtype) @ logs / 2


def _zeros_unless[T](needed: Array, function: Callable[[Any], T], argument: Any) -> T:
    function = jax.jit(function)
    shapes = jax.eval_shape(function, argument)
    return lax.cond(
        any_in_batch(needed),
        function,
        lambda _: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes),
        argument,
    )
