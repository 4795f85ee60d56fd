"""The gain g and bias h of a Markov chain: g = P g and g + h = r + P h.

Each state is tied to the root of a recurrent class that it can reach. The system
x - P x + x[root] = r then has one solution, with each class's gain at its root, and is as well
conditioned as the chain mixes, however rarely it visits the root.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from probjax._core.batching import update_if
from probjax._core.reductions import largest
from probjax._numerics.series import Linear, sum_in_rounds, total_size, transposed
from probjax.mdp._chain import MAX_SWEEPS, sweeps_per_factorization
from probjax.mdp._dynamics import Dynamics, take
from probjax.mdp._graph import find_recurrent, find_roots


def gain_and_bias(
    chain: Dynamics, rewards: Float[Array, " S"], base: Array | None = None
) -> tuple[Float[Array, " S"], Float[Array, " S"]]:
    """The gain and the bias, differentiably; or, given a `base`, what it lacks of the bias."""
    roots = find_roots(lax.stop_gradient(chain))
    recurrent = base is None or find_recurrent(chain, roots)
    at_roots = _lookup(roots)
    solve = functools.partial(_solve, chain, roots, at_roots)

    def split(b: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        x = solve(b)
        rooted = at_roots(x)

        def share_out() -> tuple[Array, Array]:
            # A state that can reach several classes has a mean of their gains. Twice, to refine.
            gain = lax.fori_loop(0, 2, lambda _, g: g + solve(chain.drift(g)[0]), rooted)
            return gain, x - gain + solve(rooted - gain)

        gain, bias = update_if((roots != roots[0]).any(), share_out, (rooted, x - rooted))
        # Transient states count for nothing in the long run, but their size would cost digits.
        return bias if base is None else jnp.where(recurrent, base + bias, 0), (gain, bias)

    # The second round finds the long-run mean of the first one's bias.
    gains, biases = lax.scan(split, rewards, length=2)[1]
    return gains[0], biases[0] - gains[1]


def _lookup(roots: Int[Array, " S"]) -> Linear:
    """x -> x[roots]. The transpose sums the largest class in one go: term by term loses digits."""
    main = jnp.bincount(roots, length=len(roots)).argmax()
    others = jnp.where(roots == main, jnp.arange(len(roots)), roots)
    return lambda x: jnp.where(roots == main, x[main], take(x, others))


def _solve(chain: Dynamics, roots: Int[Array, " S"], at_roots: Linear, b: Array) -> Array:
    budget = sweeps_per_factorization(chain)

    def matrix() -> Array:
        return chain.departures() + (roots[:, None] == jnp.arange(len(b)))

    def solve(backward: bool, _operator: Linear, b: Array) -> Array:
        step, norm = chain.stepper(backward=backward), total_size if backward else largest
        level = transposed(at_roots) if backward else at_roots
        steps, rtol = [lambda x: step(x) - level(x)], jnp.finfo(b.dtype).eps
        x, converged, _ = sum_in_rounds(steps, b, budget or MAX_SWEEPS, rtol, norm, tapered=True)
        if budget is None:
            return jnp.where(converged, x, jnp.nan)
        return update_if(
            ~converged, lambda: jnp.linalg.solve(matrix().T if backward else matrix(), b), x
        )

    return lax.custom_linear_solve(
        lambda x: at_roots(x) - chain.drift(x)[0],
        b,
        functools.partial(solve, False),
        functools.partial(solve, True),
    )
