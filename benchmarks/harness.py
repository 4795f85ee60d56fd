"""Timing, checking and reporting, the same for every workload."""

import importlib.util
import os
import platform
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

# Thread pools spin for a while after their work, and would slow whoever runs next.
PAUSE = 0.15
# Quick calls are repeated for this long in each round.
MIN_ROUND = 0.1
FAR_BEHIND = 3


class Run(NamedTuple):
    """One contender. Only `call` is timed; `reset` comes before it and `answer` after."""

    call: Callable[[], Any]
    answer: Callable[[Any], Any]
    reset: Callable[[], None] = lambda: None


class Workload(NamedTuple):
    """Our `function(*arguments)`, and for each peer's package a function that sets up its run.

    Answers agree if they differ by at most `tolerance` times the largest entry. `target` is a
    ratio to the peers, and `goal` a time in seconds.
    """

    function: Callable
    arguments: tuple
    answer: Callable[[Any], Any]
    peers: dict[str, Callable[[], Run]]
    target: float | None
    tolerance: float = 1e-4
    goal: float | None = None


def report(workloads, rounds):
    """Print a Markdown table. Returns whether all answers agreed."""
    print(
        f"Python {platform.python_version()}, jax {jax.__version__}, "
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, best of {rounds} rounds\n"
    )
    print("| workload | probjax | peers | ratio | target | first call | peak memory |")
    print("|---|---|---|---|---|---|---|")
    agreed = [_report_row(name, build(), rounds) for name, build in workloads.items()]
    return all(agreed)


def _report_row(name, workload, rounds):
    ours = Run(lambda: workload.function(*workload.arguments), workload.answer)
    jax.clear_caches()
    first_call, result = _time(ours)
    answer = np.asarray(ours.answer(result))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peers = {k: set_up() for k, set_up in workload.peers.items() if importlib.util.find_spec(k)}
        checked = {peer: _time(run) for peer, run in peers.items()}
        # Importing a peer may change a setting of JAX's, after which we compile again.
        _time(ours)
        times = _best_times([ours, *peers.values()], rounds)
    our_time, *peer_times = times
    differing = [
        peer
        for peer, (_, result) in checked.items()
        if not _agree(answer, peers[peer].answer(result), workload.tolerance)
    ]

    cells = dict.fromkeys(workload.peers, "skipped")
    cells |= zip(peers, map(_milliseconds, peer_times), strict=True)
    cells |= dict.fromkeys(differing, "DISAGREES")
    targets = [f"{workload.target}x"] if workload.target else []
    targets += [_milliseconds(workload.goal)] if workload.goal else []
    row = [
        name,
        _milliseconds(our_time),
        ", ".join(f"{peer} {cell}" for peer, cell in cells.items()),
        _ratio(min(peer_times) / our_time) if peers and not differing else "",
        ", ".join(targets),
        f"{first_call:.1f} s",
        f"{_peak_bytes(workload) / 1e6:.1f} MB",
    ]
    print(f"| {' | '.join(row)} |", flush=True)
    return not differing


def _time(run):
    run.reset()
    start = time.perf_counter()
    result = jax.block_until_ready(run.call())
    return time.perf_counter() - start, result


def _best_times(runs, rounds):
    """Ours comes first. A peer far behind the best peer sits out the later rounds."""
    times = [_best_time(run) for run in runs]
    for _ in range(rounds - 1):
        for i, run in enumerate(runs):
            if i == 0 or times[i] < FAR_BEHIND * min(times[1:]):
                times[i] = min(times[i], _best_time(run))
    return times


def _best_time(run):
    time.sleep(PAUSE)
    start, times = time.perf_counter(), []
    while time.perf_counter() - start < MIN_ROUND:
        times.append(_time(run)[0])
    return min(times)


def _agree(ours, theirs, tolerance):
    theirs = np.asarray(theirs)
    return (
        ours.shape == theirs.shape
        and np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()
    )


def _peak_bytes(workload):
    """What XLA allocates for one call: inputs, outputs and scratch space."""
    sizes = jax.jit(workload.function).lower(*workload.arguments).compile().memory_analysis()
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes


def _milliseconds(seconds):
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 1e-3 else 2}f} ms"


def _ratio(ratio):
    return f"{ratio:.{1 if ratio >= 1 else 2}f}x"
