"""The graph of all that may be learned in a few steps. It depends on sizes alone."""

import functools
from typing import NamedTuple

import numpy as np

MOST_BRANCHES, LONGEST = 2**22, 1000


class Histories(NamedTuple):
    """Nodes in C chunks of N, the deepest first and the root last. A node is a state and the counts
    of the steps that led to it from state 0, in whatever order.

    Values are laid out as those of the S states at the horizon, and then those of the nodes.

    Attributes:
        states: [C, N].
        counts: [C, N, A, S], of the steps that were taken in the node's own state.
        children: [C, N, A, S], the place among the values that each outcome leads to.
    """

    states: np.ndarray
    counts: np.ndarray
    children: np.ndarray


@functools.lru_cache(maxsize=4)
def histories(num_states: int, num_actions: int, depth: int, memoryless: bool) -> Histories:
    """For at least one step. If `memoryless`, all states share their counts."""
    levels = _levels(num_states, num_actions, depth, memoryless)
    # A chunk holds nodes of one depth, and filling them up adds about an eighth.
    size = max(1, sum(len(level.states) for level in levels) // (4 * depth))
    parts, below, end = [], 0, num_states
    for states, counts, children in reversed(levels):
        padding = [(0, -len(states) % size), (0, 0)]
        parts.append(
            (np.pad(states, padding[0]), *(np.pad(x, padding) for x in (counts, children)))
        )
        parts[-1][2][:] += below
        below, end = end, end + len(parts[-1][0])
    states, counts, children = map(np.concatenate, zip(*parts, strict=True))
    shape = -1, size, num_actions, num_states
    return Histories(states.reshape(shape[:2]), counts.reshape(shape), children.reshape(shape))


def _levels(num_states: int, num_actions: int, depth: int, memoryless: bool) -> list[Histories]:
    """Breadth first. Here `children` are places in the next level."""
    from scipy import sparse  # Slow to import.

    outcomes = num_actions * num_states
    kinds = outcomes * (1 if memoryless else num_states)
    states, names = np.zeros(1, np.int32), np.zeros(1, np.uint64)
    taken = sparse.csr_array((1, kinds), dtype=np.int16)
    levels, branches = [], 0
    for level in range(depth):
        branches += len(states) * outcomes
        if branches > MOST_BRANCHES:
            raise TooDeep(level)
        firsts = np.zeros(len(states), np.int64) if memoryless else states * np.int64(outcomes)
        counts, entries = np.zeros((len(states), outcomes), np.int16), taken.tocoo()
        places = entries.col - firsts[entries.row]
        is_own = (places >= 0) & (places < outcomes)
        counts[entries.row[is_own], places[is_own]] = entries.data[is_own]
        steps = (firsts[:, None] + np.arange(outcomes)).ravel()
        arrivals = (steps % num_states).astype(np.int32)
        if level == depth - 1:
            return [*levels, Histories(states, counts, arrivals.reshape(counts.shape))]

        sums = np.repeat(names, outcomes) + _name(steps)
        _, kept, children = np.unique(sums + _name(-1 - arrivals), True, True)
        levels.append(Histories(states, counts, children.astype(np.int32).reshape(counts.shape)))
        ones, rows = np.ones(len(kept), np.int16), np.arange(len(kept) + 1)
        added = sparse.csr_array((ones, steps[kept], rows), (len(kept), kinds))
        states, names, taken = arrivals[kept], sums[kept], taken[kept // outcomes] + added
    return levels


class TooDeep(Exception):
    """Its argument is the greatest depth within the limit."""


def _name(numbers: np.ndarray) -> np.ndarray:
    """64 bits that look random. Their sum names a history in any order; that two of a million
    histories share a name has a chance of 3e-8."""
    bits = numbers.astype(np.int64).view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xBF58476D1CE4E5B9):
        bits = (bits ^ bits >> np.uint64(31)) * np.uint64(factor)
    return bits
