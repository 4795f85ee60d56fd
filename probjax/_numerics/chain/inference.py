"""Filtering and smoothing a chain: the scaled pass where it is sound, and else the wide one, which
is also the one that runs in parallel in time. Derivatives take the tame pass where they can."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probjax._core.batching import all_in_batch, update_if
from probjax._core.kernel import full_precision
from probjax._numerics.chain.batching import run_batchable
from probjax._numerics.chain.problem import Chain, Posterior
from probjax._numerics.chain.scaled import filter_scaled, smooth_scaled
from probjax._numerics.chain.tame import is_tame, may_be_tame, run_tame
from probjax._numerics.chain.wide import filter_wide, smooth_wide
from probjax._numerics.methods import derive_by_method, run_by_method

Pass = Callable[[Chain, frozenset[str]], Posterior]
_Attempt = Callable[..., tuple[Posterior, Array]]

_PER_STEP = {"probs", "log_probs", "terms"}


def _either(scaled: _Attempt, wide: _Attempt, tame: Pass) -> Pass:
    @functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
    @full_precision
    def run(chain: Chain, wanted: frozenset[str]) -> Posterior:
        def alone(chain: Chain) -> Posterior:
            result, is_sound = scaled(chain, wanted)
            return update_if(~is_sound, lambda: wide(chain, wanted)[0], result.only(wanted))

        def joined(chain: Chain, number: int) -> tuple[Posterior, Array]:
            result, is_sound = scaled(chain, wanted | {"terms"})
            result = result.only(wanted)._replace(log_likelihood=result.terms)
            result = jax.tree.map(lambda x: x.reshape(number, -1, *x.shape[1:]), result)
            return result._replace(log_likelihood=result.log_likelihood.sum(1)), is_sound

        in_order = functools.partial(run_batchable, alone, joined) if wanted <= _PER_STEP else alone
        return run_by_method(chain.job, lambda own, n: wide(own, wanted, n), in_order, chain)

    @run.defjvp
    @full_precision
    def _(wanted: frozenset[str], primals: Any, tangents: Any) -> tuple[Posterior, Posterior]:
        def in_lanes(chain: Chain, lanes: int) -> tuple[Posterior, Array]:
            if lanes or not may_be_tame(chain):
                return wide(chain, wanted, lanes)
            # Otherwise the other branch would fill all that this one stores with zeros.
            wild = jax.checkpoint(lambda chain: wide(chain, wanted)[0])
            flag = all_in_batch(is_tame(chain))
            return lax.cond(flag, lambda chain: tame(chain, wanted), wild, chain), jnp.array(True)

        def plainly(chain: Chain) -> Posterior:
            return derive_by_method(chain.job, functools.partial(in_lanes, chain), chain)

        return jax.jvp(plainly, primals, tangents)

    return run


run_filter = _either(filter_scaled, filter_wide, functools.partial(run_tame, smooth=False))
run_smoother = _either(smooth_scaled, smooth_wide, functools.partial(run_tame, smooth=True))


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
