"""Linear systems with quadratic costs as environments."""

from typing import Self

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._core import checks
from probjax._core.kernel import kernel
from probjax._numerics.linalg import diagonal, matvec, sandwich
from probjax._numerics.roots import psd_root
from probjax._numerics.words import normal
from probjax.envs._base import LIMIT, BuiltIn, State
from probjax.lds._model import LDS, varying_fields
from probjax.lqg._arguments import PROBLEM
from probjax.lqg._problem import control_matrix, quadratic

# The steps of a rough plan, which only sets scales.
_LOOK_AHEAD = 200
# A state has run away at this many times its usual size.
_FURTHEST = 8


class Linear(BuiltIn):
    """An LDS with a control matrix, and its costs. `from_lds` makes it.

    Each covariance is held as the matrix that turns standard normal draws into its noise.
    """

    initial_mean: Float[Array, " n"]
    initial_noise: Float[Array, "n n"]
    transition: Float[Array, "n n"]
    transition_offset: Float[Array, " n"]
    transition_noise: Float[Array, "n n"]
    emission: Float[Array, "m n"]
    emission_offset: Float[Array, " m"]
    emission_noise: Float[Array, "m m"]
    control: Float[Array, "n k"]
    state_cost: Float[Array, "n n"]
    control_cost: Float[Array, "k k"]
    action_scale: Float[Array, " k"]
    state_scale: Float[Array, " n"]

    discount = 1.0

    @property
    def action_bounds(self) -> tuple[Array, Array]:
        high = jnp.full_like(self.action_scale, jnp.inf)
        return -high, high

    @property
    def num_words(self) -> tuple[int, int]:
        number = sum(self.emission.shape[-2:])
        return number, number

    def checked(self, name: str) -> Self:
        checks.with_shape(f"{name}.initial_mean", self.initial_mean, "n", self.emission.shape[-1:])
        # This is NaN if `from_lds` was traced on a bad system.
        checks.require_finite(f"{name}.action_scale", self.action_scale)
        return self

    def is_lost(self, state: State) -> Array:
        return (jnp.abs(state.value) > _FURTHEST * self.state_scale).any()

    def _start(self, words: Array) -> tuple[Array, Array]:
        return self._drawn(words, self.initial_mean, self.initial_noise)

    def _move(self, words: Array, value: Array, action: Array) -> tuple[Array, Array, Array, Array]:
        action = action.astype(value.dtype)
        cost = quadratic(self.state_cost, value) + quadratic(self.control_cost, action)
        drift = matvec(self.control, action) + self.transition_offset
        mean = matvec(self.transition, value) + drift
        return *self._drawn(words, mean, self.transition_noise), -cost, jnp.array(False)

    def _drawn(self, words: Array, mean: Array, noise: Array) -> tuple[Array, Array]:
        """An observation, and the state about `mean` that it is of."""
        draws = normal(words, mean.dtype)
        state = mean + matvec(noise, draws[: len(mean)])
        errors = matvec(self.emission_noise, draws[len(mean) :])
        return matvec(self.emission, state) + self.emission_offset + errors, state


@kernel(**PROBLEM, max_steps=LIMIT)
def from_lds(
    system: LDS,
    state_cost: Float[Array, "n n"] | None = None,
    control_cost: Float[Array, "k k"] | None = None,
    *,
    max_steps: int | None = 200,
) -> Linear:
    """The environment that shows a system's observations, and takes its controls as actions.

    Control u in state s pays -(s'Qs + u'Ru), as in `lqg`, and then moves the state. Every step is
    differentiable: the noise is a function of the key and the covariances.

    Args:
        system: one with a `control` matrix and no time axis.
        state_cost, control_cost: Q and R. Each is the identity if it is left out.

    >>> import jax
    >>> env, key = from_lds(LDS(3, 0, 1, 0, 1, 0, control=1), 1, 2), jax.random.key(0)
    >>> observation, _, reward, _, _ = env.step(key, env.reset(key)[1], -1)
    >>> observation.tolist(), float(reward)
    ([2.0], -11.0)
    """
    control = control_matrix(system)
    (n, k), m, dtype = control.shape[-2:], system.emission.shape[-2], control.dtype
    state_cost = jnp.eye(n, dtype=dtype) if state_cost is None else state_cost
    control_cost = jnp.eye(k, dtype=dtype) if control_cost is None else control_cost
    for field, array in varying_fields(system).items():
        raise checks.shape_error(f"system.{field}", array, f"{array.shape[1:]}, with no time axis")
    checks.with_shape("state_cost", state_cost, "n, n", (n, n))
    checks.with_shape("control_cost", control_cost, "k, k", (k, k))
    drift = jnp.zeros(n, dtype) if system.transition_offset is None else system.transition_offset
    bias = jnp.zeros(m, dtype) if system.emission_offset is None else system.emission_offset
    return Linear(
        system.initial_mean,
        psd_root(system.initial_cov).T,
        system.transition,
        drift,
        psd_root(system.transition_cov).T,
        system.emission,
        bias,
        psd_root(system.emission_cov).T,
        control,
        state_cost,
        control_cost,
        *_sizes(*lax.stop_gradient((system, drift, state_cost, control_cost))),
        max_steps=max_steps,
    )


def _sizes(
    system: LDS, drift: Array, state_cost: Array, control_cost: Array
) -> tuple[Array, Array]:
    """How large each control and each state gets, if the state is seen and well controlled."""
    A, B, means = system.transition, control_matrix(system), jnp.stack([system.initial_mean, drift])
    moments = system.initial_cov + system.transition_cov + means.T @ means

    def earlier(cost: Array, _: None) -> tuple[Array, Array]:
        gain = jnp.linalg.solve(control_cost + sandwich(B.T, cost), B.T @ cost @ A)
        return state_cost + sandwich(gain.T, control_cost) + sandwich((A - B @ gain).T, cost), gain

    gain = lax.scan(earlier, state_cost, length=_LOOK_AHEAD)[1][-1]
    # Where the costs say nothing: the least that moves a state by its own typical size.
    reaches = jnp.sqrt(diagonal(moments))[:, None] / jnp.abs(B)
    sizes = [
        jnp.sqrt(diagonal(sandwich(gain, moments))),
        jnp.where(reaches > 0, reaches, jnp.inf).min(0),
        lax.rsqrt(diagonal(control_cost + sandwich(B.T, state_cost))),
    ]
    controls = jnp.select([(size > 0) & (size < jnp.inf) for size in sizes], sizes, 1)
    noise = system.transition_cov + (B * controls**2) @ B.T

    def later(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        (mean, cov), closed = state, A - B @ gain
        return (closed @ mean + drift, sandwich(closed, cov) + noise), mean**2 + diagonal(cov)

    powers = lax.scan(later, (system.initial_mean, system.initial_cov), length=_LOOK_AHEAD)[1]
    return controls, jnp.sqrt(powers.max(0))
