"""Learning a world from logged episodes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments, count, instance_of, some_of
from probjax._core.arrays import as_symbols, count_indices, is_traced
from probjax._core.batching import update_if
from probjax._core.kernel import kernel, raise_unless, warn_unless
from probjax._core.sequences import or_ones
from probjax._core.sharding import layout_of
from probjax._core.streams import Batches, Stream
from probjax._numerics.batched_em import batch_kernel, run_on_batches
from probjax._numerics.chain import filter_wide
from probjax._numerics.em import ADVICE, MAX_ITERS, TOL, Fit, Setup, best_start, run_em
from probjax._numerics.packing import Window, pack
from probjax.decision._arguments import EPISODES, WORLD
from probjax.decision._baum_welch import FIELDS, Statistics, expect, maximize, set_up
from probjax.decision._history import RULED_OUT, as_chain, until
from probjax.decision._world import World

# A start's chance of staying, beyond an even share. Every move starts possible: EM keeps zeros.
_STICKINESS = 0.5

_ALL = frozenset(FIELDS)
_LEARN = some_of(*FIELDS)


@kernel(**EPISODES)
def e_step(
    world: World,
    observations: Int[Array, "*B T"],
    actions: Int[Array, "*B T"],
    *,
    lengths: Int[Array, " B"] | None = None,
    weights: Float[Array, " B"] | None = None,
) -> Statistics:
    """The expected counts in one episode or a batch, as in `em`.

    >>> world = World([0.5, 0.5], [[[0.5, 0.5]], [[0.5, 0.5]]], [[1, 0], [0, 1]])
    >>> (e_step(world, [0, 0, 1], [0, 0]) + e_step(world, [1, 1], [0])).transitions.tolist()
    [[[1.0, 1.0]], [[0.0, 1.0]]]
    """
    weights = or_ones(weights, observations, world.initial.dtype)
    counts, total = expect(world, _windows(world, observations, actions, lengths, weights), _ALL)
    _refuse_impossible(total, world, observations, actions, weights)
    return Statistics(**counts, log_likelihood=total)


def _check_statistics(name: str, stats: Statistics, arguments: Arguments) -> Statistics:
    for field in FIELDS:
        counts, shape = getattr(stats, field), getattr(arguments["world"], field).shape
        if counts.shape != shape:
            raise checks.shape_error(f"{name}.{field}", counts, f"{shape}, as world.{field} has")
        checks.require_non_negative(f"{name}.{field}", counts)
    return stats


@kernel(world=WORLD, stats=Argument(instance_of(Statistics), _check_statistics), learn=_LEARN)
def m_step(world: World, stats: Statistics, *, learn: tuple[str, ...] | None = None) -> World:
    """The most likely world given `stats`. Rows without counts stay as they are in `world`.

    >>> world = World([1], [[[1]]], [[0.5, 0.5]])
    >>> m_step(world, e_step(world, [0, 1, 1, 1], [0, 0, 0])).emissions.tolist()
    [[0.25, 0.75]]
    """
    counts = {name: getattr(stats, name) for name in (FIELDS if learn is None else sorted(learn))}
    return world.replace(**maximize(counts, world))


@kernel(ADVICE, learn=_LEARN, **EPISODES)
def em(
    world: World,
    observations: Int[Array, "*B T"],
    actions: Int[Array, "*B T"],
    *,
    lengths: Int[Array, " B"] | None = None,
    weights: Float[Array, " B"] | None = None,
    learn: tuple[str, ...] | None = None,
    max_iters: int = MAX_ITERS,
    tol: float | Array = TOL,
    progress: bool = False,
) -> Fit[World]:
    """Improve `world` by EM. A probability of 0 stays 0, and a row without data stays as given.

    Args:
        world: the starting point. A field with a time axis is learned step by step.
        observations: one episode or a batch.
        actions: one for each observation. An episode's last is not used, and may be left out.
        lengths: the number of observations in each episode of a padded batch.
        weights: how many times each episode counts.
        learn: which of "initial", "transitions" and "emissions" to learn; by default all.
        max_iters: the most iterations to make.
        tol: stop when iterations gain at most this many nats per step; 0 never stops early.
        progress: whether to show a progress bar.

    >>> start = World([0.5, 0.5], jnp.full((2, 2, 2), 0.5), [[1, 0], [0, 1]])
    >>> em(start, [0, 0, 1, 0], [0, 1, 1]).model.transitions.tolist()
    [[[1.0, 0.0], [0.0, 1.0]], [[0.5, 0.5], [1.0, 0.0]]]
    """
    weights = or_ones(weights, observations, world.initial.dtype)
    setup = _set_up(world, observations, actions, lengths=lengths, weights=weights, learn=learn)
    result = run_em(setup, max_iters, tol, progress)
    _refuse_impossible(result.history[0], world, observations, actions, weights)
    warn_unless(result.converged | (tol == 0))
    return result


def em_batches(
    world: World,
    batches: Batches,
    *,
    learn: tuple[str, ...] | None = None,
    max_iters: int = MAX_ITERS,
    tol: float = TOL,
    progress: bool = False,
) -> Fit[World]:
    """`em` on more episodes than fit in memory, with the same result.

    `batches` is a list, or a function that returns an iterator anew for each pass. A batch holds
    whole episodes: a dict with "observations", "actions" and perhaps "lengths" and "weights".

    >>> log = [{"observations": [0, 1], "actions": [0]}, {"observations": [1, 1], "actions": [0]}]
    >>> em_batches(World([1], [[[1]]], [[0.5, 0.5]]), log).model.emissions.tolist()
    [[0.25, 0.75]]
    """

    def on_batch(iterate: Any = None, **batch: Any) -> Any:
        if "actions" not in batch:
            raise ValueError('a batch must be a dict with "observations" and "actions"')
        result = _on_batch(world, learn=learn, iterate=iterate, **batch)
        if iterate is not None and not math.isfinite(result.totals.log_likelihood):
            e_step(world, **batch)  # This names the observation that is ruled out.
        return result

    stream = Stream(batches, ("observations", "actions", "lengths", "weights"), lambda _: 0)
    return run_on_batches(on_batch, stream, max_iters, tol, progress)


def _set_up(
    world: World,
    observations: Array,
    actions: Array,
    *,
    lengths: Array | None = None,
    weights: Array | None = None,
    learn: tuple[str, ...] | None = None,
) -> Setup:
    weights = or_ones(weights, observations, world.initial.dtype)
    windows = _windows(world, observations, actions, lengths, weights)
    return set_up(world, windows, _ALL if learn is None else frozenset(learn))


_on_batch = batch_kernel(_set_up, learn=_LEARN, **EPISODES)


def _counted_in(source: str, option: str) -> Callable[[Arguments], int]:
    def infer(given: Arguments) -> int:
        indices, lengths = given[source], given.get("lengths")
        if is_traced((indices, lengths)):
            raise TypeError(f"{option} must be given when the {source} or lengths are traced")
        return count_indices(as_symbols(source, indices), lengths)

    return infer


@kernel(
    ADVICE,
    num_states=count(1),
    num_symbols=count(1)._replace(infer=_counted_in("observations", "num_symbols")),
    num_actions=count(1)._replace(infer=_counted_in("actions", "num_actions")),
    restarts=count(1),
    **EPISODES,
)
def fit(
    key: PRNGKeyArray,
    observations: Int[Array, "*B T"],
    actions: Int[Array, "*B T"],
    num_states: int,
    *,
    lengths: Int[Array, " B"] | None = None,
    weights: Float[Array, " B"] | None = None,
    num_symbols: int | None = None,
    num_actions: int | None = None,
    restarts: int = 8,
    max_iters: int = MAX_ITERS,
    tol: float | Array = TOL,
    progress: bool = False,
) -> Fit[World]:
    """Learn a world from nothing: run `em` from the best of `restarts` random starts.

    `num_symbols` and `num_actions` are by default read from the data, which must then not be
    traced. The other options are as in `em`. `history` and `num_iters` describe the final run.

    >>> result = fit(jax.random.key(0), [0, 0, 1, 1, 0, 1, 1, 0], [0, 1, 0, 1, 1, 0, 1], 2)
    >>> round(jnp.exp(result.log_likelihood).item(), 2)
    1.0
    """
    weights = or_ones(weights, observations, jnp.result_type(float))
    windows = pack((observations, actions), lengths, weights)
    sizes = num_states, num_actions or 0, num_symbols or 0
    start = functools.partial(_random_world, sizes=sizes, dtype=weights.dtype)

    def run(world: World, windows: Window, *options: Any) -> Fit[World]:
        return run_em(set_up(world, windows, _ALL), *options)

    world = best_start(key, restarts, start, run, windows, progress)
    result = run(world, windows, max_iters, tol, progress)
    warn_unless(result.converged | (tol == 0))
    return result


def _random_world(key: PRNGKeyArray, sizes: tuple[int, int, int], dtype: jnp.dtype) -> World:
    (states, actions, symbols), (move_key, emission_key) = sizes, jax.random.split(key)

    def random_rows(key: PRNGKeyArray, *shape: int) -> Array:
        return jax.nn.softmax(jax.random.normal(key, shape, dtype))

    moves = random_rows(move_key, states, actions, states)
    transitions = _STICKINESS * jnp.eye(states, dtype=dtype)[:, None] + (1 - _STICKINESS) * moves
    initial = jnp.full(states, 1 / states, dtype)
    return World(initial, transitions, random_rows(emission_key, states, symbols))


def _windows(
    world: World, observations: Array, actions: Array, lengths: Array | None, weights: Array
) -> Window:
    until(world, observations.shape[1])  # This refuses a time axis that is too short.
    return pack((observations, actions), lengths, weights)


def _refuse_impossible(
    total: Array, world: World, observations: Array, actions: Array, weights: Array
) -> None:
    def is_impossible(episodes: tuple[Array, Array], world: World) -> Array:
        def terms(episode: tuple[Array, Array]) -> Array:
            return filter_wide(as_chain(world, *episode), frozenset({"terms"}))[0].terms

        return lax.map(terms, episodes) == -jnp.inf

    def locate() -> Array:
        episodes, fixed = (observations, actions), lax.stop_gradient(world)
        faults = layout_of(episodes).map(is_impossible, episodes, fixed) & (weights > 0)[:, None]
        return jnp.where(faults.any(), faults.argmax(), -1).astype(jnp.int32)

    place = update_if(~jnp.isfinite(total), locate, jnp.int32(-1))
    episode, step = jnp.divmod(place, observations.shape[1])
    message = "observation {} of episode {} " + RULED_OUT
    raise_unless(place < 0, message, step, episode, observations[episode, step])
