"""Fewer points for series that are far longer than a picture is wide."""

import numpy as np

MOST_POINTS = 20_000
NUM_BINS = 2_000


def outline(*series: np.ndarray) -> np.ndarray:
    """The steps to draw: all, or else each bin's first, lowest and highest, so spikes survive."""
    length = len(series[0])
    if length <= MOST_POINTS:
        return np.arange(length)
    width = -(-length // NUM_BINS)
    starts = np.arange(0, length, width)
    kept = [starts, [length - 1]]
    for values in series:
        bins = np.pad(values, (0, -length % width), mode="edge").reshape(-1, width)
        gaps = np.isnan(bins)
        kept.append(starts + np.where(gaps, np.inf, bins).argmin(1))
        kept.append(starts + np.where(gaps, -np.inf, bins).argmax(1))
    return np.unique(np.concatenate(kept))


def bin_edges(length: int, most_bins: int) -> np.ndarray:
    """Where each of up to `most_bins` nearly equal bins starts, and then `length`."""
    num_bins = min(length, most_bins)
    return np.arange(num_bins + 1) * length // num_bins


def bin_means(rows: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The mean of the rows in each bin, over the entries that are not NaN."""
    known = ~np.isnan(rows)
    sums = np.add.reduceat(np.where(known, rows, 0), edges[:-1])
    counts = np.add.reduceat(known, edges[:-1], dtype=int)
    return sums / np.where(counts > 0, counts, np.nan)
