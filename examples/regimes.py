"""Find calm and stormy regimes in a series, with an autoregression of its own in each.

It shows how to write an emission. Each observation is scored on its own, so a row holds the value
before it too: (y[t-1], y[t]).
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

import probjax as pj


class Autoregressive(pj.hmm.Emission):
    """y[t] ~ N(slopes[k] y[t-1], variances[k]) in state k."""

    slopes: Array
    variances: Array

    def log_prob(self, observation: Array) -> Array:
        before, now = observation
        return norm.logpdf(now, self.slopes * before, jnp.sqrt(self.variances))

    def statistics(self, observations: Array, weights: Array) -> Array:
        before, now = observations.T
        errors = now - self.slopes[:, None] * before
        terms = jnp.broadcast_arrays(1, before**2, before * errors, errors**2)
        return (jnp.stack(terms) * weights).sum(-1)

    def maximize(self, statistics: Array) -> "Autoregressive":
        count, squares, cross, errors = statistics
        change = cross / squares
        return Autoregressive(self.slopes + change, (errors - change * cross) / count)

    def sample(self, key: Array, states: Array) -> Array:
        def step(before: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            state, noise = inputs
            now = self.slopes[state] * before + jnp.sqrt(self.variances[state]) * noise
            return now, jnp.stack([before, now])

        return jax.lax.scan(step, jnp.zeros(()), (states, jax.random.normal(key, states.shape)))[1]


def main() -> None:
    sticky = [[0.98, 0.02], [0.05, 0.95]]
    truth = pj.hmm.HMM([1, 0], sticky, Autoregressive([0.9, -0.3], [0.1, 2]))
    regimes, rows = pj.hmm.sample(jax.random.key(0), truth, 2000)

    guess = pj.hmm.HMM([0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]], Autoregressive([0, 0], [0.5, 1]))
    model = pj.hmm.em(guess, rows).model
    for name, slope, variance in zip(
        ("calm", "stormy"), *vars(model.emission).values(), strict=True
    ):
        print(f"{name}: slope {slope:.2f}, variance {variance:.2f}")
    print(f"regimes right: {(pj.hmm.viterbi(model, rows) == regimes).mean():.0%}")


if __name__ == "__main__":
    main()
