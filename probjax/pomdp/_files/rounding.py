"""Sums over the rows of a table that leave exact numbers exact."""

import numpy as np

from probjax._core.checks import SUM_TOLERANCE


def is_off(sums: np.ndarray) -> np.ndarray:
    """Whether these sums of probabilities are too far from 1. The margin is for their rounding."""
    return np.abs(sums - 1) > SUM_TOLERANCE + 1e-12


def divisors(sums: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """What renormalises each row. One that is as near 1 as `dtype` allows keeps its digits."""
    return np.where(np.abs(sums - 1) <= 4 * np.finfo(dtype).eps, 1, sums)


def run_starts(keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys begins."""
    return np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)])


def is_constant(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.minimum.reduceat(values, starts) == np.maximum.reduceat(values, starts)


def run_means(values: np.ndarray, weights: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The weighted mean of each run, which is exact if its values are all the same."""
    means = np.add.reduceat(weights * values, starts) / np.add.reduceat(weights, starts)
    return np.where(is_constant(values, starts), values[starts], means)
