"""A progress bar driven from inside compiled loops."""

from typing import Any

import jax
from jax import Array


class ProgressBar:
    """Counts steps on standard error. It is made while tracing and serves every later run."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total = label, total
        self._bar: Any = None

    def tick(self) -> None:
        """Count a step. It takes no argument, so under `vmap` it counts once for all members."""
        jax.debug.callback(self._tick)

    def close(self, after: Array) -> None:
        """End the bar once the loop's result `after` has been computed. A loop that has stopped
        early is complete all the same."""
        jax.debug.callback(lambda _: self._close(), after)

    def _tick(self) -> None:
        from tqdm.auto import tqdm  # Slow to import, and seldom needed.

        if self._bar is None:
            self._bar = tqdm(desc=self._label, total=self._total)
        self._bar.update()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.total = self._bar.n
            self._bar.close()
            self._bar = None
