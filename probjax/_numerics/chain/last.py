"""A chain's last belief, with a derivative that costs about one more pass."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._core.batching import all_in_batch
from probjax._core.kernel import full_precision
from probjax._numerics.chain.inference import run_filter
from probjax._numerics.chain.problem import Chain
from probjax._numerics.fixed_point import known_value
from probjax._numerics.linalg import dot
from probjax._numerics.scan import entry, scan

# Up to so many matrices, all steps' moves are one product.
_FEW_CHOICES = 16


@jax.custom_jvp
def last_of(chain: Chain, filtered: Float[Array, "T K"]) -> Float[Array, " K"]:
    """The last of the `filtered` probabilities, for one sequence with `choices` and factors."""
    return filtered[-1]


@last_of.defjvp
@full_precision
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (chain, filtered), d_chain = primals, tangents[0]

    def in_general() -> Array:
        return jax.jvp(_filtered, (chain,), (d_chain,))[1][-1]

    if len(chain.transition) > _FEW_CHOICES:
        return last_of(*primals), in_general()
    probs = known_value(_filtered, filtered, chain)
    predicted = _predicted(chain, probs)
    # A state that is all but ruled out needs the wide pass, for its derivative may be vast.
    is_tame = (predicted[1:] > float(jnp.finfo(probs.dtype).tiny) ** 0.25).all()

    def quickly() -> Array:
        return _tangent(chain, d_chain, probs, predicted)

    return last_of(*primals), lax.cond(all_in_batch(is_tame), quickly, in_general)


def _filtered(chain: Chain) -> Float[Array, "T K"]:
    return run_filter(chain, frozenset({"probs"})).probs


def _predicted(chain: Chain, probs: Float[Array, "T K"]) -> Float[Array, "T K"]:
    table = chain.transition
    chosen = jax.nn.one_hot(chain.choices, len(table), dtype=probs.dtype)
    rows = (chosen[:, :, None] * probs[:, None]).reshape(len(probs), -1)
    moved = dot(rows, table.reshape(-1, probs.shape[1]))
    return jnp.concatenate([chain.initial[None], moved[:-1]])


def _tangent(chain: Chain, d_chain: Chain, probs: Array, predicted: Array) -> Float[Array, " K"]:
    """What each step adds is found for all steps at once, so that only a vector recurs."""

    def joint(chain: Chain) -> tuple[Array, Array]:
        factors = chain.source.evidence(chain.rows).factors.T
        return _predicted(chain, probs) * factors, factors

    _, pushes, factors = jax.jvp(joint, (chain,), (d_chain,), has_aux=True)
    inverses = 1 / (predicted * factors).sum(1, keepdims=True)

    def step(last: Array, inputs: Any) -> tuple[Array, Array]:
        choice, gains, push, belief = inputs
        moved = (last[:, None] * entry(chain.transition, choice)).sum(0) * gains + push
        moved -= belief * moved.sum()
        return moved, moved

    inputs = jnp.roll(jnp.asarray(chain.choices), 1), factors * inverses, pushes * inverses, probs
    return scan(step, jnp.zeros_like(chain.initial), inputs)[-1]
