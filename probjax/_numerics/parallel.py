"""Scans that are parallel in time.

A series is cut into stretches, which run side by side as lanes. Each lane first composes its steps
into one operator. Doubling then gives every lane its true start, in a number of rounds that is the
logarithm of the number of lanes, and each runs its steps from there. All three phases are loops of
one shape, so the program does not grow with the series.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from probjax._core.batching import select
from probjax._numerics.linalg import matmul, matvec, sandwich
from probjax._numerics.scan import scan


class Operators(NamedTuple):
    """How whole stretches of a scan act on its carry.

    Attributes:
        of: one step's inputs -> its operator.
        then: (an operator, the one that runs next) -> that of both.
        apply: (the first carry, an operator that starts there) -> the carry after it.
        agree: (a lane's last carry, the next lane's first) -> whether they match to rounding.
        extend: (an operator, one more step's inputs) -> that of both, if `then` is slower.
    """

    of: Callable[[Any], Any]
    then: Callable[[Any, Any], Any]
    apply: Callable[[Any, Any], Any]
    agree: Callable[[Any, Any], Array] = lambda end, start: jnp.array(True)
    extend: Callable[[Any, Any], Any] | None = None


@jax.named_scope("parallel_in_time")
def parallel_scan[Carry, T](
    step: Callable[[Carry, Any], tuple[Carry, T]],
    init: Carry,
    xs: Any,
    operators: Operators,
    lanes: int,
    *,
    reverse: bool = False,
) -> tuple[T, Array]:
    """The stacked outputs of `lax.scan`, and whether the lanes joined up."""
    length = len(jax.tree.leaves(xs)[0])
    steps = -(-length // lanes)
    lanes = -(-length // steps)

    def split(x: Array) -> Array:
        x = x[::-1] if reverse else x
        x = jnp.concatenate([x, jnp.broadcast_to(x[-1], (steps * lanes - length, *x.shape[1:]))])
        return x.reshape(lanes, steps, *x.shape[1:]).swapaxes(0, 1)

    def join(y: Array) -> Array:
        y = y.swapaxes(0, 1).reshape(steps * lanes, *y.shape[2:])[:length]
        return y[::-1] if reverse else y

    xs = jax.tree.map(split, xs)
    if lanes == 1:
        _, ys = lax.scan(jax.vmap(step), jax.tree.map(lambda x: x[None], init), xs)
        return jax.tree.map(join, ys), jnp.array(True)
    prefixes = _prefixes(operators, jax.tree.map(lambda x: x[:, :-1], xs))
    starts = jax.vmap(operators.apply, (None, 0))(init, prefixes)
    ends, ys = lax.scan(jax.vmap(step), _prepend(init, starts), xs)
    ends, starts = lax.stop_gradient((jax.tree.map(lambda x: x[:-1], ends), starts))
    return jax.tree.map(join, ys), jax.vmap(operators.agree)(ends, starts).all()


def _prefixes(operators: Operators, xs: Any) -> Any:
    """For inputs [steps, lanes, ...], the operator from the very start to each lane's end."""
    steps, lanes = jax.tree.leaves(xs)[0].shape[:2]
    of, then = jax.jit(jax.vmap(operators.of)), jax.jit(jax.vmap(operators.then))

    @jax.checkpoint
    def extend(own: Any, x: Any) -> tuple[Any, None]:
        if operators.extend is None:
            return then(own, of(x)), None
        return jax.vmap(operators.extend)(own, x), None

    @jax.checkpoint
    def double(own: Any, reach: Array) -> tuple[Any, None]:
        sources = jnp.arange(lanes, dtype=reach.dtype) - reach
        earlier = jax.tree.map(lambda x: x.at[jnp.maximum(sources, 0)].get(mode="clip"), own)
        return jax.vmap(select)(sources >= 0, then(earlier, own), own), None

    own = of(jax.tree.map(lambda x: x[0], xs))
    if steps > 1:
        own, _ = lax.scan(extend, own, jax.tree.map(lambda x: x[1:], xs))
    return lax.scan(double, own, 2 ** jnp.arange((lanes - 1).bit_length(), dtype=jnp.int32))[0]


def before_each[T](first: T, afters: T, *, reverse: bool = False) -> T:
    """From what holds after each step, what holds before it."""
    if reverse:
        return jax.tree.map(lambda x, xs: jnp.concatenate([xs[1:], x[None]]), first, afters)
    return _prepend(first, jax.tree.map(lambda xs: xs[:-1], afters))


def _prepend[T](first: T, rest: T) -> T:
    return jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs]), first, rest)


def propagated[T](
    matrices: Float[Array, "T n n"], pushes: T, lanes: int, *, reverse: bool = False
) -> T:
    """Each step's push, plus those before it as the matrices between have carried them.

    Step t's matrix M acts after its push: on a vector as M x, and on a matrix as M X M'.
    """

    def moved(x: Any, operator: tuple[Array, Any]) -> Any:
        matrix, push = operator
        return jax.tree.map(
            lambda x, push: (matvec if x.ndim == 1 else sandwich)(matrix, x) + push, x, push
        )

    def step(x: Any, operator: tuple[Array, Any]) -> tuple[Any, Any]:
        return (moved(x, operator),) * 2

    operators = Operators(lambda x: x, lambda a, b: (matmul(b[0], a[0]), moved(a[1], b)), moved)
    incoming = before_each(jnp.zeros_like(matrices[0]), matrices, reverse=reverse)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), pushes)
    return parallel_scan(step, zeros, (incoming, pushes), operators, lanes, reverse=reverse)[0]


def stay_finite(matrices: Float[Array, "T n n"], lanes: int, *, reverse: bool = False) -> Array:
    """Whether the products that `propagated` forms do. One that overflows turns 0 into NaN."""
    matrices = lax.stop_gradient(matrices)
    return (propagated(matrices, jnp.zeros_like(matrices[:, 0]), lanes, reverse=reverse) == 0).all()


def linear_scan[Carry, T](
    step: Callable[[Carry, Any], tuple[Carry, T]],
    init: Carry,
    xs: Any,
    matrices: Float[Array, "T n n"],
    lanes: int,
    *,
    reverse: bool = False,
    rounds: int = 2,
) -> T:
    """`scan`, for a step that is affine in its carry. With no `lanes` it is sequential.

    `matrices` move each leaf as in `propagated`. A second round corrects the solution by what
    `step` makes of it, which removes their rounding, and lets one leaf feed another.
    """
    if not lanes:
        return scan(step, init, xs, reverse=reverse)
    everywhere = jax.jit(jax.vmap(step))

    def correct(carries: Carry, _: None) -> tuple[Carry, None]:
        wanted = before_each(init, everywhere(carries, xs)[0], reverse=reverse)
        residuals = jax.tree.map(jnp.subtract, wanted, carries)
        changes = propagated(matrices, residuals, lanes, reverse=reverse)
        return jax.tree.map(jnp.add, carries, changes), None

    zeros = jax.tree.map(lambda x: jnp.zeros((len(matrices), *x.shape), x.dtype), init)
    return everywhere(lax.scan(correct, zeros, length=rounds)[0], xs)[1]
