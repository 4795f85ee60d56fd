"""A run of L-BFGS, with a line search that survives NaN and the rounding of the likelihood."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from probjax._core.batching import select

_MAX_TRIALS = 40
_GROWTH = 4
# A step is long enough once the slope has fallen to this share (the strong Wolfe condition).
_FLATTER = 0.9
# Rounding may hide this many nats, even in a total that happens to be near zero.
_BLUR = 0.01

Objective = Callable[[Array], tuple[Array, Array]]


class Point(NamedTuple):
    x: Float[Array, " n"]
    value: Float[Array, ""]
    gradient: Float[Array, " n"]

    def is_finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.gradient).all()


class Run(NamedTuple):
    """`blocked` marks the parameters whose change of sign ended the run at a wall of NaN."""

    point: Point
    num_iters: Int[Array, ""]
    blocked: Bool[Array, " n"]


def blur(value: Array) -> Array:
    """A difference in log-likelihood that may be mere rounding."""
    return _BLUR + 32 * jnp.finfo(value.dtype).eps * jnp.abs(value)


def ascend(
    objective: Objective,
    start: Point,
    basis: Float[Array, "n n"] | Float[Array, " n"],
    max_iters: Array,
    tol: Array,
    tick: Callable[[], None],
) -> Run:
    """Climb in the coordinates z of x = start + basis z, where `basis` may be a diagonal.

    It stops when the line search fails, or after a step that it expected to be within `tol`.
    """
    import optax  # Slow to import, and seldom needed.

    lbfgs = optax.scale_by_lbfgs()
    times = jnp.matmul if basis.ndim == 2 else jnp.multiply

    def iterate(state: tuple) -> tuple:
        run, z, memory, _ = state
        gradient = times(basis.T, run.point.gradient)
        downhill, memory = lbfgs.update(-gradient, memory, z)
        direction = -jnp.asarray(downhill)
        point, length, accepted, blocked = _search(objective, run.point, times(basis, direction))
        tick()
        goes_on = accepted & (gradient @ direction > tol**2)
        return Run(point, run.num_iters + 1, blocked), z + length * direction, like(memory), goes_on

    def like(memory: Any) -> Any:
        # Optax makes some of its state in the default precision, whatever the parameters have.
        return jax.tree.map(lambda x: x.astype(z.dtype) if x.dtype.kind == "f" else x, memory)

    z = jnp.zeros_like(start.x)
    run = Run(start, jnp.int32(0), jnp.zeros(len(z), bool))
    return lax.while_loop(
        lambda state: state[3] & (state[0].num_iters < max_iters),
        iterate,
        (run, z, like(lbfgs.init(z)), jnp.array(True)),
    )[0]


class _Bracket(NamedTuple):
    """Step lengths that are too short and too long, and the point at the first."""

    point: Point
    low: Array
    high: Array
    is_wall: Array
    accepted: Array
    num_trials: Array


def _search(objective: Objective, start: Point, step: Array) -> tuple[Point, Array, Array, Array]:
    """The point reached, its step length, whether it is a good one, and what blocked the way.

    Slopes decide, because they are still accurate where gains are lost to rounding. Values only
    rule out a clear loss.
    """
    flat = _FLATTER * (start.gradient @ step)

    def narrow(last: _Bracket) -> _Bracket:
        between = jnp.where(last.low > 0, (last.low + last.high) / 2, last.high / _GROWTH)
        length = jnp.where(jnp.isinf(last.high), jnp.maximum(_GROWTH * last.low, 1), between)
        x = start.x + length * step
        point = Point(x, *objective(x))
        slope, finite = point.gradient @ step, point.is_finite() & jnp.isfinite(x).all()
        usable = finite & (point.value >= last.point.value - blur(start.value)) & (slope >= -flat)
        last = last._replace(num_trials=last.num_trials + 1)
        short = last._replace(point=point, low=length, accepted=slope <= flat)
        return select(usable, short, last._replace(high=length, is_wall=~finite))

    def unfinished(last: _Bracket) -> Array:
        has_room = (start.x + last.low * step != start.x + last.high * step).any()
        return ~last.accepted & has_room & (last.num_trials < _MAX_TRIALS)

    zero, no = jnp.zeros((), step.dtype), jnp.array(False)
    end = lax.while_loop(unfinished, narrow, _Bracket(start, zero, zero + jnp.inf, no, no, zero))
    crosses = jnp.sign(start.x + end.high * step) != jnp.sign(end.point.x)
    return end.point, end.low, end.accepted, crosses & end.is_wall & ~end.accepted
