"""From a model in continuous time to one in steps."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments
from probjax._core.arrays import as_floats
from probjax._core.batching import update_if
from probjax._core.kernel import kernel
from probjax._numerics.doubling import Transition, doubled
from probjax._numerics.fixed_point import known_value
from probjax._numerics.gaussian import checked_cov
from probjax._numerics.linalg import gram, matmul, symmetrize
from probjax._numerics.roots import psd_root
from probjax._numerics.scan import map_chunks

# The series is summed over at most this share of the shortest time scale.
_SHORT = 0.25
_MAX_DOUBLINGS = 64
# With this power, units that differ by 1e30 change the estimated rate by a third.
_RATE_POWER = 256
_CHUNK = 256


def _check_drift(name: str, drift: Array, _: Arguments) -> Array:
    size = max(len(jnp.atleast_1d(drift)), 1)
    drift = checks.with_shape(name, drift, "n, n", (size, size))
    checks.require_finite(name, drift)
    return drift


def _check_diffusion(name: str, cov: Array, arguments: Arguments) -> Array:
    cov = checks.with_shape(name, cov, "n, n", arguments["drift"].shape)
    return checked_cov(name, cov, singular=True)


def _check_intervals(name: str, dt: Array, _: Arguments) -> Array:
    if dt.ndim > 1:
        raise checks.shape_error(name, dt, "[T], or be a scalar")
    checks.require_non_negative(name, dt)
    return dt


@kernel(
    drift=Argument(as_floats, _check_drift),
    diffusion_cov=Argument(as_floats, _check_diffusion),
    dt=Argument(as_floats, _check_intervals),
)
def discretize(
    drift: Float[Array, "n n"], diffusion_cov: Float[Array, "n n"], dt: float | Float[Array, "*T"]
) -> tuple[Float[Array, "*T n n"], Float[Array, "*T n n"]]:
    """The exact `transition` and `transition_cov` of ds = drift s dt + dw over a time `dt`.

    The noise w gains `diffusion_cov` per unit of time. With A for `drift`:

    transition     = exp(A dt)
    transition_cov = the integral from 0 to dt of exp(A t) diffusion_cov exp(A t)'

    >>> transition, cov = discretize([[0, 1], [0, 0]], [[0, 0], [0, 1]], 3)
    >>> transition.tolist(), [round(v, 3) for v in cov.ravel().tolist()]
    ([[1.0, 3.0], [0.0, 1.0]], [9.0, 4.5, 4.5, 3.0])
    """
    log_rate = _log_fastest_rate(lax.stop_gradient(drift))

    def over(dt: Array) -> Array:
        # Van Loan's block exponential holds exp(-A dt), which overflows for a stiff drift.
        needed = (log_rate + jnp.log(lax.stop_gradient(dt) / _SHORT)) / math.log(2)
        count = jnp.clip(jnp.ceil(needed), 0, _MAX_DOUBLINGS + 1).astype(jnp.int32)
        short = dt * jnp.where(
            count > _MAX_DOUBLINGS, jnp.nan, jnp.ldexp(jnp.ones_like(dt), -count)
        )

        def double(step: tuple[Transition, Array], left: Array) -> tuple[tuple, None]:
            return update_if(left <= count, lambda: doubled(*step), step), None

        # Idle rounds come first, where the values that they discard cannot overflow.
        start = _series(drift * short, diffusion_cov * short)
        (transition, cov), _ = lax.scan(double, start, jnp.arange(_MAX_DOUBLINGS, 0, -1))
        return jnp.stack([transition.matrix(), _semidefinite(symmetrize(cov))])

    pairs = over(dt) if dt.ndim == 0 else map_chunks(jax.vmap(over), dt, _CHUNK)  # pyright: ignore
    return pairs[..., 0, :, :], pairs[..., 1, :, :]


def _log_fastest_rate(drift: Array) -> Array:
    """Bounds the log of the spectral radius of |drift|. Unlike a norm, that has no units."""
    logs = jnp.log(jnp.abs(drift))
    sums = lax.fori_loop(
        0, _RATE_POWER, lambda _, sums: jax.nn.logsumexp(logs + sums, 1), jnp.zeros_like(logs[0])
    )
    return sums.max() / _RATE_POWER


def _series(drift: Array, cov: Array) -> tuple[Transition, Array]:
    """The results for a unit of time, by Horner's rule on their Taylor series."""
    # Along a chain of n integrators, an entry's leading term is as late as number 2 n - 1.
    num_terms = 2 * len(drift) + jnp.finfo(drift.dtype).nmant // 4 + 2

    def add_term(sums: tuple[Array, Array], order: Array) -> tuple[tuple[Array, Array], None]:
        change, spread = (matmul(drift, x) for x in sums)
        return ((drift + change) / order, cov + (spread + spread.T) / (order + 1)), None

    orders = jnp.arange(num_terms, 0, -1, dtype=drift.dtype)
    (change, cov), _ = lax.scan(add_term, (jnp.zeros_like(drift), cov), orders)
    return Transition(jnp.ones(len(drift), bool), change), cov


def _semidefinite(cov: Array) -> Array:
    """`cov`, less any negative variance that rounding has left in it."""
    return known_value(symmetrize, symmetrize(gram(psd_root(lax.stop_gradient(cov)))), cov)
