"""A progress bar driven from inside compiled loops."""

from typing import Any

import jax
from jax import Array


class ProgressBar:
    """Counts steps on standard error. It is made while tracing and serves every later run."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total = label, total
        self._bar: Any = None

    def show(self, step: Array, finished: Array) -> None:
        """Neither argument may be batched, or `vmap` would report once per member."""
        jax.debug.callback(self._update, step, finished, ordered=True)

    def _update(self, step: Array, finished: Array) -> None:
        from tqdm.auto import tqdm  # Slow to import, and seldom needed.

        if self._bar is None:
            self._bar = tqdm(desc=self._label, total=self._total)
        self._bar.update(int(step) - self._bar.n)
        if finished:
            self._bar.close()
            self._bar = None
