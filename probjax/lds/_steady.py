"""The gain and covariances to which the filter of a constant model settles."""

from jax import Array
from jaxtyping import Bool, Float, Int

from probjax._core.kernel import kernel, warn_unless
from probjax._core.pytree import Pytree
from probjax._numerics.riccati import Riccati, solve_riccati
from probjax.lds._model import CONSTANT_MODEL, LDS


class SteadyState(Pytree):
    """The limit of the Kalman filter.

    Attributes:
        gain: the filtered mean is the predicted one plus `gain` times the innovation.
        cov: the covariance of the state after an observation.
        predicted_cov: that before it, which solves the Riccati equation.
        num_iters: the number of Newton steps made.
        converged: whether the last of them was within `tol`.
    """

    gain: Float[Array, "n m"]
    cov: Float[Array, "n n"]
    predicted_cov: Float[Array, "n n"]
    num_iters: Int[Array, ""]
    converged: Bool[Array, ""]


@kernel(
    "there is no steady state if a state that does not decay is hidden from every sensor; "
    "otherwise raise max_iters or tol, or use float64",
    model=CONSTANT_MODEL,
)
def steady_state(
    model: LDS, *, max_iters: int = 100, tol: float | Array | None = None
) -> SteadyState:
    """The gain and covariances of `filter` after many steps without gaps.

    Args:
        model: one without a time axis. Its initial belief is not used.
        max_iters: the most Newton steps to make.
        tol: stop when a step changes `predicted_cov` by at most this share; 0 never stops early.
            The default is 2e-5 in float32 and 4e-11 in float64.

    >>> steady = steady_state(LDS(0, 1, 1, 1, 1, 2))
    >>> round(steady.gain.item(), 4), round(steady.cov.item(), 4)
    (0.5, 1.0)
    """
    equation = Riccati(model.transition, model.transition_cov, model.emission, model.emission_cov)
    found = solve_riccati(equation, max_iters, tol)
    warn_unless(found.converged | (tol == 0))
    return SteadyState(**found._asdict())
