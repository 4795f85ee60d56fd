"""How a pass over one series runs under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import all_in_batch, map_members
from probjax._core.kernel import full_precision
from probjax.lds._series import Series


def run_batchable[R](
    run: Callable[[Series, Any, bool], R], series: Series, weights: Array | None = None
) -> R:
    """`run(series, weights, complete)`, where `complete` promises that there are no gaps.

    It must not be differentiated, since `custom_vmap` has no reverse mode.
    """

    @jax.custom_batching.custom_vmap
    def general(series: Series, weights: Array | None) -> R:
        return run(series, weights, False)

    @general.def_vmap
    @full_precision
    def _(_: int, batched: Any, *arguments: Any) -> tuple[R, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))

        def apart() -> R:
            return map_members(lambda s, w: run(s, w, False), axes, arguments)

        def together() -> R:
            return jax.vmap(lambda s, w: run(s, w, True), axes)(*arguments)

        # Series without gaps have the same covariances, so they share one recursion for them.
        own = batched[0]._replace(mean=False, remainder=False, readings=False, drifts=False)
        if any(jax.tree.leaves(own)):
            result = apart()
        else:
            result = lax.cond(
                all_in_batch(~jnp.isnan(arguments[0].readings).any()), together, apart
            )
        return result, jax.tree.map(lambda _: True, result)

    return general(series, weights)
