"""Filtering and smoothing a chain: the scaled pass where it is sound, and else the wide one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probjax._core.batching import update_if
from probjax._core.kernel import full_precision
from probjax._numerics.chain.batching import run_batchable
from probjax._numerics.chain.problem import Chain, Posterior
from probjax._numerics.chain.scaled import filter_scaled, smooth_scaled
from probjax._numerics.chain.wide import filter_wide, smooth_wide

Pass = Callable[[Chain, frozenset[str]], Posterior]

_PER_STEP = {"probs", "log_probs", "terms"}


def _either(scaled: Callable[[Chain, frozenset[str]], tuple[Posterior, Array]], wide: Pass) -> Pass:
    @functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
    @full_precision
    def run(chain: Chain, wanted: frozenset[str]) -> Posterior:
        def alone(chain: Chain) -> Posterior:
            result, is_sound = scaled(chain, wanted)
            return update_if(
                ~is_sound, lambda: wide(chain, wanted).only(wanted), result.only(wanted)
            )

        def joined(chain: Chain, number: int) -> tuple[Posterior, Array]:
            result, is_sound = scaled(chain, wanted | {"terms"})
            result = result.only(wanted)._replace(log_likelihood=result.terms)
            result = jax.tree.map(lambda x: x.reshape(number, -1, *x.shape[1:]), result)
            return result._replace(log_likelihood=result.log_likelihood.sum(1)), is_sound

        return run_batchable(alone, joined, chain) if wanted <= _PER_STEP else alone(chain)

    @run.defjvp
    @full_precision
    def _(wanted: frozenset[str], primals: Any, tangents: Any) -> tuple[Posterior, Posterior]:
        _, d_result = jax.jvp(lambda chain: wide(chain, wanted).only(wanted), primals, tangents)
        return run(*primals, wanted), d_result

    return run


run_filter = _either(filter_scaled, lambda chain, _: filter_wide(chain))
run_smoother = _either(smooth_scaled, smooth_wide)


@jax.custom_jvp
def likelihood(chain: Chain, known: Array | None) -> Array:
    """The log-likelihood of an unweighted chain, which may be `known` already. Its gradient is one
    smoothing pass."""
    return run_filter(chain, frozenset()).log_likelihood if known is None else known


@likelihood.defjvp
@full_precision
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    chain, d = primals[0], tangents[0]
    (logs, factors), (d_logs, d_factors) = jax.jvp(
        lambda source, rows: source.evidence(rows), (chain.source, chain.rows), (d.source, d.rows)
    )
    pairs = {"initial_slope": d.initial, "transition_slope": d.transition}
    pairs |= {} if logs is None else {"probs": jnp.where(logs == -jnp.inf, 0, d_logs).T}
    pairs |= {} if factors is None else {"factor_slopes": d_factors.T}
    result = run_smoother(chain, frozenset(pairs))
    return result.log_likelihood, sum((getattr(result, k) * v).sum() for k, v in pairs.items())  # pyright: ignore
