"""How a pass over one sequence runs under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import all_in_batch, on_own_members
from probjax._core.kernel import full_precision
from probjax._numerics.chain.problem import Chain

# The steps of a group of sequences, which stays in cache.
_GROUP_STEPS = 2**15


def run_batchable[R](
    run: Callable[[Chain], R], run_joined: Callable[[Chain, int], tuple[R, Array]], chain: Chain
) -> R:
    """`run(chain)`. It must not be differentiated, since `custom_vmap` has no reverse mode.

    On a CPU, sequences that share their model are joined end to end, which fills the lanes.
    `run_joined(chain, number)` gives the results of that many, and whether they are sound.
    """
    if chain.has_matrix_per_step or chain.cuts is not None or chain.weights is not None:
        return run(chain)
    general = jax.custom_batching.custom_vmap(run)

    @general.def_vmap
    @full_precision
    def _(number: int, batched: Any, chain: Chain) -> tuple[R, Any]:
        apart = jax.jit(jax.vmap(run, (jax.tree.map(lambda x: 0 if x else None, batched[0]),)))

        def together(chain: Chain) -> R:
            number, length = chain.rows.shape[:2]
            groups = -(-number // max(_GROUP_STEPS // length, 1))
            size = -(-number // groups)
            cuts = jnp.tile(jnp.arange(length) == length - 1, size)

            def group(state: tuple[R, Array], index: Array) -> tuple[tuple[R, Array], None]:
                start = jnp.minimum(index * size, number - size)
                rows, choices = jax.tree.map(
                    lambda x: lax.collapse(lax.dynamic_slice_in_dim(x, start, size), 0, 2),
                    (chain.rows, chain.choices),
                )
                joined = chain._replace(rows=rows, choices=choices, cuts=cuts)
                parts, is_sound = run_joined(joined, size)
                results = jax.tree.map(
                    lambda x, part: lax.dynamic_update_slice_in_dim(x, part, start, 0),
                    state[0],
                    parts,
                )
                return (results, state[1] & is_sound), None

            zeros = jax.tree.map(
                lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(apart, chain)
            )
            (results, is_sound), _ = lax.scan(group, (zeros, jnp.array(True)), jnp.arange(groups))
            return lax.cond(all_in_batch(is_sound), lambda: results, lambda: apart(chain))

        own_steps = all(jax.tree.leaves((batched[0].rows, batched[0].choices)))
        own_model = any(jax.tree.leaves(batched[0]._replace(rows=None, choices=None)))
        if number == 0 or own_model or not own_steps:
            run_batch = apart
        else:
            run_batch = functools.partial(lax.platform_dependent, cpu=together, default=apart)
        result = on_own_members(run_batch, batched, (chain,))
        return result, jax.tree.map(lambda _: True, result)

    return general(chain)
