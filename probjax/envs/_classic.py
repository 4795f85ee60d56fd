"""Two classic control problems, with the equations and constants of Gymnasium's."""

import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from probjax._core import checks
from probjax._core.pytree import STATIC
from probjax._numerics.words import uniform
from probjax.envs._base import BuiltIn


class _Mechanism(BuiltIn):
    """Its parameters are scalars, and all but gravity are positive."""

    def checked(self, name: str) -> Self:
        for field, value in vars(self).items():
            if field != "max_steps":
                checks.with_shape(f"{name}.{field}", value, "", ())
                if field == "gravity":
                    checks.require_finite(f"{name}.{field}", value)
                else:
                    checks.require(f"{name}.{field}", "be positive", _is_positive, value)
        return self


def _is_positive(value: Array) -> Array:
    return value > 0


class CartPole(_Mechanism):
    """Keep a pole upright by pushing its cart left (action 0) or right (1), as in CartPole-v1.

    The observation, which is the state's value, is the cart's position and velocity and the
    pole's angle and angular velocity. Every step pays 1.

    >>> import jax
    >>> CartPole(half_length=0.25).reset(jax.random.key(0))[0].shape
    (4,)
    """

    gravity: Any = 9.8
    cart_mass: Any = 1.0
    pole_mass: Any = 0.1
    half_length: Any = 0.5
    force: Any = 10.0
    dt: Any = 0.02
    max_position: Any = 2.4
    max_angle: Any = math.radians(12)
    max_steps: int | None = dataclasses.field(default=500, kw_only=True, metadata=STATIC)

    num_actions = 2

    @property
    def num_words(self) -> tuple[int, int]:
        return 4, 0

    def _start(self, words: Array) -> tuple[Array, Array]:
        value = 0.1 * uniform(words, self.dt.dtype) - 0.05
        return value, value

    def _move(self, words: Array, value: Array, action: Array) -> tuple[Array, Array, Array, Array]:
        _, velocity, angle, spin = value
        # Without the barrier, each of their uses would compute them again.
        sin, cos = lax.optimization_barrier((jnp.sin(angle), jnp.cos(angle)))
        mass = self.cart_mass + self.pole_mass
        lever = self.pole_mass * self.half_length / mass
        push = jnp.where(action == 1, self.force, -self.force) / mass + lever * spin**2 * sin
        turn = (self.gravity * sin - cos * push) / (4 / 3 * self.half_length - lever * cos**2)
        value = value + self.dt * jnp.stack([velocity, push - lever * turn * cos, spin, turn])
        fallen = (jnp.abs(value[0]) > self.max_position) | (jnp.abs(value[2]) > self.max_angle)
        return value, value, jnp.ones_like(angle), fallen


class Pendulum(_Mechanism):
    """Swing a pendulum up with a weak motor, as in Pendulum-v1. Every step is differentiable.

    The state's value is the angle from upright and the angular velocity; the observation is the
    angle's cosine and sine, and the velocity. The action [1] is the torque, which is clipped.
    A step costs angle^2 + 0.1 velocity^2 + 0.001 torque^2.

    >>> import jax
    >>> env, key = Pendulum(), jax.random.key(0)
    >>> _, state = env.reset(key)
    >>> def speed(torque):
    ...     return env.step(key, state, torque)[0][2]
    >>> print(f"{jax.grad(speed)(0.0):.2f}")
    0.15
    """

    gravity: Any = 10.0
    mass: Any = 1.0
    length: Any = 1.0
    max_torque: Any = 2.0
    max_speed: Any = 8.0
    dt: Any = 0.05
    max_steps: int | None = dataclasses.field(default=200, kw_only=True, metadata=STATIC)

    @property
    def action_bounds(self) -> tuple[Array, Array]:
        return -self.max_torque[..., None], self.max_torque[..., None]

    @property
    def num_words(self) -> tuple[int, int]:
        return 2, 0

    def _start(self, words: Array) -> tuple[Array, Array]:
        share, spin = 2 * uniform(words, self.dt.dtype) - 1
        return _seen(math.pi * share, spin)

    def _move(self, words: Array, value: Array, action: Array) -> tuple[Array, Array, Array, Array]:
        (angle, spin), torque = value, _clipped(action[0].astype(value.dtype), self.max_torque)
        tilt = angle - 2 * math.pi * jnp.round(angle / (2 * math.pi))
        cost = tilt**2 + 0.1 * spin**2 + 0.001 * torque**2
        turn = 1.5 * self.gravity * jnp.sin(tilt) + 3 * torque / (self.mass * self.length)
        spin = _clipped(spin + self.dt * turn / self.length, self.max_speed)
        return *_seen(tilt + self.dt * spin, spin), -cost, jnp.array(False)


def _seen(angle: Array, spin: Array) -> tuple[Array, Array]:
    return jnp.stack([jnp.cos(angle), jnp.sin(angle), spin]), jnp.stack([angle, spin])


def _clipped(x: Array, limit: Array) -> Array:
    """Unlike `jnp.clip`, this keeps the whole derivative at the limit itself."""
    return jnp.where(jnp.abs(x) > limit, jnp.sign(x) * limit, x)
