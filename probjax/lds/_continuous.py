"""From a model in continuous time to one in steps."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._core import checks
from probjax._core.arguments import Argument, Arguments
from probjax._core.arrays import as_floats
from probjax._core.batching import select, skip_unless
from probjax._core.kernel import kernel, raise_unless
from probjax._numerics.doubling import Transition, doubled
from probjax._numerics.fixed_point import known_value
from probjax._numerics.gaussian import checked_cov
from probjax._numerics.linalg import gram, matmul, symmetrize
from probjax._numerics.roots import psd_root
from probjax._numerics.scan import map_chunks

# The series is summed over at most this share of the shortest time scale.
_SHORT = 0.25
_MAX_DOUBLINGS, _ROUNDS_AT_ONCE = 64, 8
# With this power, units that differ by 1e30 change the estimated rate by a third.
_RATE_POWER = 256
_CHUNK_ENTRIES = 2**11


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
    checks.require_non_negative(name, dt, "hold the times to the next steps, np.diff(times), and ")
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
    # Van Loan's block exponential holds exp(-A dt), which overflows for a stiff drift.
    log_limit = math.log(_SHORT) - _log_fastest_rate(lax.stop_gradient(drift))
    steps = jnp.ravel(dt)
    needed = (jnp.log(lax.stop_gradient(steps)) - log_limit) / math.log(2)
    counts = jnp.clip(jnp.ceil(needed), 0, _MAX_DOUBLINGS + 1).astype(jnp.int32)
    halvings = jnp.where(counts > _MAX_DOUBLINGS, jnp.nan, jnp.ldexp(jnp.ones_like(steps), -counts))
    shorts = steps * halvings
    longest = lax.stop_gradient(jnp.nanmax(shorts, initial=0))
    unit = jnp.where(longest > 0, longest, jnp.exp(jnp.minimum(log_limit, 0)))
    terms = _taylor_terms(drift * unit, diffusion_cov * unit)
    message = "dt holds an interval of {:.3g}, over which the results overflow"
    raise_unless(jnp.isfinite(terms).all(), message, jnp.max(steps, initial=0))
    size = max(_CHUNK_ENTRIES // drift.size, 16)
    pairs = map_chunks(lambda rows: _over(terms, *rows), (shorts / unit, counts), size)
    transitions, covs = jnp.unstack(pairs.reshape(*jnp.shape(dt), *terms.shape[1:]), axis=-3)
    return transitions, covs


def _over(terms: Array, shares: Float[Array, " T"], counts: Array) -> Float[Array, "T 2 n n"]:
    """The results for these shares of the unit of time, each doubled so many times."""
    flat, sums = terms.reshape(len(terms), -1), 0
    for term in flat[::-1]:
        sums = (sums + term) * shares[:, None]
    change, cov = jnp.unstack(jnp.reshape(sums, (len(shares), *terms.shape[1:])), axis=1)

    def double(steps: Any, left: Array) -> tuple[Any, None]:
        is_due = left <= counts
        result = skip_unless(is_due.any(), lambda: _where(is_due, doubled(*steps), steps), steps)
        return result, None

    def double_often(steps: Any, lefts: Array) -> tuple[Any, None]:
        is_due = (lefts[-1] <= counts).any()
        return skip_unless(is_due, lambda: lax.scan(double, steps, lefts)[0], steps), None

    # Idle rounds come first, where the values that they discard cannot overflow.
    rounds = jnp.arange(_MAX_DOUBLINGS, 0, -1).reshape(-1, _ROUNDS_AT_ONCE)
    start = Transition(jnp.ones(change.shape[:2], bool), change), cov
    (transition, cov), _ = lax.scan(jax.checkpoint(double_often), start, rounds)
    return jnp.stack([transition.matrix(), _semidefinite(symmetrize(cov))], 1)


def _where(flags: Array, chosen: Any, otherwise: Any) -> Any:
    return jax.vmap(select)(flags, chosen, otherwise)


def _log_fastest_rate(drift: Array) -> Array:
    """Bounds the log of the spectral radius of |drift|. Unlike a norm, that has no units."""
    logs = jnp.log(jnp.abs(drift))
    sums = lax.fori_loop(
        0, _RATE_POWER, lambda _, sums: jax.nn.logsumexp(logs + sums, 1), jnp.zeros_like(logs[0])
    )
    return sums.max() / _RATE_POWER


def _taylor_terms(drift: Array, cov: Array) -> Float[Array, "N 2 n n"]:
    """From order 1 on, those of the transition and of the covariance for a unit of time."""
    # Along a chain of n integrators, an entry's leading term is as late as number 2 n - 1.
    num_terms = 2 * len(drift) + jnp.finfo(drift.dtype).nmant // 4 + 3

    def following(terms: Array, order: Array) -> tuple[Array, Array]:
        change, spread = (matmul(drift, x) for x in terms)
        return jnp.stack([change, spread + spread.T]) / order, terms

    orders = jnp.arange(2, num_terms + 2, dtype=drift.dtype)
    return lax.scan(following, jnp.stack([drift, cov]), orders)[1]


def _semidefinite(cov: Array) -> Array:
    """`cov`, less any negative variance that rounding has left in it."""
    return known_value(symmetrize, symmetrize(gram(psd_root(lax.stop_gradient(cov)))), cov)
