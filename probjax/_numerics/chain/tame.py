"""The forward-backward pass for derivatives, where no state is ever all but ruled out.

Only a vector recurs, in the tangents too. All else is found for every step at once.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from probjax._core.kernel import full_precision
from probjax._numerics.chain.problem import Chain, Posterior, sum_of_products
from probjax._numerics.linalg import dot, fold, larger, matvec, sum_last
from probjax._numerics.scan import entry, scan

# A shorter chain is not worth a second program. So few matrices are all applied in one product.
_MIN_STEPS, _FEW_CHOICES = 64, 16
# Then the square of a product of two such shares is still in range.
_LEAST_POWER = 0.2


class _Walk(NamedTuple):
    """At step t a message passes through `table[choices[t]]`, or is replaced by `start`, and is
    then weighed by the step's likelihoods. Without `choices` there is one matrix."""

    start: Float[Array, " K"]
    table: Float[Array, "*C K K"]
    choices: Array | None
    restarts: Bool[Array, " T"]
    likelihoods: Float[Array, "T K"]

    def moved(self, own: Array | None, message: Float[Array, " K"]) -> Float[Array, " K"]:
        return matvec(self.table if own is None else entry(self.table, own), message)

    def arrivals(self, messages: Float[Array, "T K"], back: bool) -> Float[Array, "T K"]:
        """What reaches each step, from the `messages` that leave all of them."""
        return jnp.where(self.restarts[:, None], self.start, self.carried(messages, back))

    def carried(self, messages: Float[Array, "T K"], back: bool) -> Float[Array, "T K"]:
        earlier = self.by_choice(jnp.roll(messages, -1 if back else 1, 0))
        return dot(earlier, self.table.mT.reshape(-1, len(self.start)))

    def by_choice(self, rows: Float[Array, "T K"]) -> Float[Array, "T C*K"]:
        if self.choices is None:
            return rows
        is_chosen = self.choices[:, None] == jnp.arange(len(self.table))
        return jnp.where(is_chosen[..., None], rows[:, None], 0).reshape(len(rows), -1)


def may_be_tame(chain: Chain) -> bool:
    is_few = chain.choices is None or len(chain.transition) <= _FEW_CHOICES
    return len(chain.rows) >= _MIN_STEPS and is_few and not chain.has_matrix_per_step


def is_tame(chain: Chain) -> Array:
    walk, _ = _forward(lax.stop_gradient(chain))
    predicted = walk.arrivals(_messages(walk, False), False)
    least = float(jnp.finfo(predicted.dtype).tiny) ** _LEAST_POWER
    has_share = (predicted > least) | walk.restarts[:, None]
    return has_share.all() & (_totals(predicted, walk.likelihoods) > least).all()


def run_tame(chain: Chain, wanted: frozenset[str], *, smooth: bool) -> Posterior:
    (forward, shifts), (weights, cuts) = _forward(chain), chain.timeline()
    filtered, likelihoods = _messages(forward, False), forward.likelihoods
    predicted = forward.arrivals(filtered, False)
    terms = chain.weighted(jnp.log(_totals(predicted, likelihoods)) + shifts)
    if not smooth:
        logs = jnp.log(lax.stop_gradient(filtered))
        return Posterior(terms.sum(), filtered, logs, terms=terms).only(wanted)

    back = _Walk(jnp.ones_like(chain.initial), forward.table.mT, chain.choices, cuts, likelihoods)
    laters = _messages(back, True)
    futures = back.arrivals(laters, True)
    shares = (weights / _totals(predicted * futures, likelihoods))[:, None]
    probs, starts = predicted * futures * likelihoods * shares, forward.restarts[:, None]

    def transition_slope() -> Array:
        leaving = filtered * (weights * ~cuts / _totals(filtered, futures))[:, None]
        pairs = sum_of_products(back.by_choice(leaving), jnp.roll(laters, -1, 0))
        return pairs.reshape(chain.transition.shape)

    fields = {
        "probs": lambda: probs,
        "tally": lambda: chain.tallied(probs),
        "initial_slope": lambda: (starts * likelihoods * futures * shares).sum(0),
        "transition_slope": transition_slope,
        "factor_slopes": lambda: predicted * futures * shares,
        "terms": lambda: terms,
    }
    return Posterior(terms.sum(), **{name: fields[name]() for name in sorted(wanted)})


def _forward(chain: Chain) -> tuple[_Walk, Array | int]:
    """The walk, and the logarithm of what was divided out of each step's likelihoods."""
    (logs, factors), shifts = chain.evidence(), 0
    if logs is not None:
        # An outlier's vast derivative goes out with the shift.
        shifts = lax.optimization_barrier(fold(larger, logs))
        is_possible = logs != -jnp.inf
        factors = jnp.where(is_possible, jnp.exp(jnp.where(is_possible, logs - shifts, 0)), 0)
    table, restarts = chain.transition.mT, jnp.roll(chain.timeline()[1], 1)
    choices = None if chain.choices is None else jnp.roll(chain.choices, 1)
    return _Walk(chain.initial, table, choices, restarts, jnp.asarray(factors).T), shifts


def _totals(a: Float[Array, "T K"], b: Float[Array, "T K"]) -> Float[Array, " T"]:
    return sum_last(jnp.multiply, a, b)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@full_precision
def _messages(walk: _Walk, back: bool) -> Float[Array, "T K"]:
    """What leaves each step, scaled to a sum of 1."""

    def step(message: Array, inputs: Any) -> tuple[Array, Array]:
        own, restart, likelihoods = inputs
        joint = jnp.where(restart, walk.start, walk.moved(own, message)) * likelihoods
        total = joint.sum()
        message = joint / jnp.where(total > 0, total, 1)
        return message, message

    return scan(step, walk.start, (walk.choices, walk.restarts, walk.likelihoods), reverse=back)


@_messages.defjvp
@full_precision
def _(back: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    walk = primals[0]
    messages = _messages(walk, back)

    def weighed(walk: _Walk) -> Array:
        return walk.arrivals(messages, back) * walk.likelihoods

    joints, pushes = jax.jvp(weighed, primals, tangents)
    inverses = 1 / sum_last(lambda x: x, joints)[:, None]
    gains = jnp.where(walk.restarts[:, None], 0, walk.likelihoods * inverses)

    def centred(changes: Array) -> Array:
        return changes - messages * sum_last(lambda x: x, changes)[:, None]

    def onward(change: Array, inputs: Any) -> tuple[Array, Array]:
        own, gains, message, push = inputs
        change = walk.moved(own, change) * gains
        change += push - message * change.sum()
        return change, change

    def backward(pulled: Array, inputs: Any) -> tuple[Array, Array]:
        own, gains, message, push = inputs
        slope = pulled + push
        return transposed.moved(own, (slope - (message * slope).sum()) * gains), slope

    def solver(step: Any, reverse: bool) -> Any:
        inputs, zeros = (walk.choices, gains, messages), jnp.zeros_like(walk.start)
        return lambda _, pushes: scan(step, zeros, (*inputs, pushes), reverse=reverse)

    # As a linear system, the recursion is transposed with nothing stored for it.
    transposed = walk._replace(table=walk.table.mT)
    return messages, lax.custom_linear_solve(
        lambda changes: changes - centred(walk.carried(changes, back) * gains),
        centred(pushes * inverses),
        solver(onward, back),
        solver(backward, not back),
    )
