"""Bootstrap filters with systematic resampling, when the effective sample size falls below half."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj
from benchmarks.harness import Run, Workload


class System(NamedTuple):
    """Written once for NumPy and JAX: `xp` is the module, and a state's axis comes last."""

    shape: tuple[int, ...]
    move: Any
    score: Any
    observe: Any


def _glide(xp, state, noise):
    return 0.8 * state + 0.2 * xp.roll(state, 1, -1) * np.float32([1, 1, 1, -1]) + 0.3 * noise


VOLATILITY = System(
    (),
    lambda xp, state, noise: 0.95 * state + 0.3 * noise,
    lambda xp, y, state: -(state + y**2 * xp.exp(-state)) / 2,
    lambda rng, state: np.exp(state / 2) * rng.normal(),
)
# Two coordinates are read with Student's t noise.
TRACKING = System(
    (4,),
    _glide,
    lambda xp, y, state: -2.5 * sum(xp.log1p((y[i] - state[..., 2 * i]) ** 2 / 4) for i in (0, 1)),
    lambda rng, state: state[::2] + rng.standard_t(4, 2),
)


def readings(system, num_steps):
    rng, rows = np.random.default_rng(0), []
    state = rng.normal(size=system.shape)
    for _ in range(num_steps):
        rows.append(system.observe(rng, state))
        state = system.move(np, state, rng.normal(size=system.shape))
    return np.float32(rows)


def numpy_filter(system, y, number):
    rng, shape = np.random.default_rng(0), (number, *system.shape)
    particles, log_weights = rng.standard_normal(shape, np.float32), np.zeros(number, np.float32)
    means = []
    for observation in y:
        log_weights += system.score(np, observation, particles)
        log_weights -= log_weights.max()
        weights = np.exp(log_weights)
        weights /= weights.sum()
        means.append(weights @ particles)
        if weights @ weights > 2 / number:
            sums = np.cumsum(weights, dtype=float)
            ends = (sums * (number / sums[-1]) + rng.random()).astype(int)
            particles = np.repeat(particles, np.diff(ends, prepend=0), 0)
            log_weights[:] = 0
        particles = system.move(np, particles, rng.standard_normal(shape, np.float32))
    return np.array(means)


def filtering(system, num_steps, number):
    """All return the filtered means. Ours also finds their variances and standard errors."""
    y, key = readings(system, num_steps), jax.random.key(0)

    def initial(key):
        return jax.random.normal(key, system.shape)

    def transition(key, state):
        return system.move(jnp, state, initial(key))

    def numpy():
        return Run(lambda: numpy_filter(system, y, number), lambda means: means)

    def cuthbert():
        from cuthbert import filter as run_filter
        from cuthbert.smc.particle_filter import build_filter
        from cuthbertlib.resampling import adaptive, systematic

        # Its first observation follows a move, so the first move is made to stay in place.
        peer = build_filter(
            initial,
            lambda key, state, inputs: jnp.where(inputs[0], transition(key, state), state),
            lambda _, state, inputs: system.score(jnp, inputs[1], state),
            number,
            adaptive.ess_decorator(systematic.resampling, 0.5),
        )

        @jax.jit
        def run(key, y):
            first, later = jax.random.split(key)
            inputs = jnp.arange(num_steps) > 0, y
            states = run_filter(peer, inputs, peer.init_prepare(key=first), key=later)
            weights = jax.nn.softmax(states.log_weights[1:])
            return jnp.einsum("tn,tn...->t...", weights, states.particles[1:])

        return Run(lambda: run(key, y), lambda means: means)

    world = pj.particle.World(initial, transition, partial(system.score, jnp))
    # The answers are random, so they agree only within their standard errors.
    return Workload(
        partial(pj.particle.filter, num_particles=number),
        (key, world, jnp.asarray(y)),
        lambda result: result.means,
        {"numpy": numpy, "cuthbert": cuthbert},
        2,
        tolerance=10 / number**0.5,
    )


WORKLOADS = {
    f"particle filter, {name}, {number:,} particles, {steps:,} steps": partial(
        filtering, system, steps, number
    )
    for name, system, steps, number in [
        ("volatility", VOLATILITY, 1000, 1000),
        ("volatility", VOLATILITY, 100, 100_000),
        ("tracking, n=4", TRACKING, 500, 10_000),
    ]
}
