"""Linear-quadratic control. We also solve the filter's equation and find the expected cost."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj
from benchmarks.harness import Run, Workload
from benchmarks.lds import random_fields


def random_problem(n, k, seed=0, growth=1.05):
    """A system with k sensors, as the fields of an LDS, and its two costs."""
    mean, cov, A, *rest = random_fields(n, k, seed)
    B = np.random.default_rng(seed + 1).normal(size=(n, k))
    return (mean, cov, growth / 0.95 * A, *rest, B), np.eye(n), np.eye(k)


def as_arguments(fields, Q, R):
    return pj.lds.LDS(*fields), jnp.asarray(Q), jnp.asarray(R)


def infinite(n, k, num_problems=None):
    problems = [random_problem(n, k, seed) for seed in range(num_problems or 1)]

    def with_solver(riccati):
        def gains(fields, Q, R):
            _, _, A, W, H, V, B = fields
            P = riccati(A, B, Q, R)
            return np.linalg.solve(B.T @ P @ B + R, B.T @ P @ A), riccati(A.T, H.T, W, V)

        return Run(
            lambda: [gains(*problem) for problem in problems],
            lambda results: np.array([gain for gain, _ in results]),
        )

    def scipy():
        from scipy.linalg import solve_discrete_are

        return with_solver(solve_discrete_are)

    def quantecon():
        from quantecon import solve_discrete_riccati

        return with_solver(solve_discrete_riccati)

    if num_problems:
        function = jax.jit(jax.vmap(pj.lqg.solve))
        arguments = as_arguments(*jax.tree.map(lambda *xs: np.stack(xs), *problems))
    else:
        function, arguments = pj.lqg.solve, as_arguments(*problems[0])
    peers = {"scipy": scipy, "quantecon": quantecon}
    return Workload(function, arguments, lambda plan: plan.gain.reshape(-1, k, n), peers, 2)


def finite(n, k, horizon):
    """The system is stable, as rounding makes quantecon's recursion diverge on an unstable one."""
    fields, Q, R = random_problem(n, k, growth=0.95)

    def quantecon():
        from quantecon import LQ

        def run():
            peer, gains = LQ(R, Q, fields[2], fields[6], T=horizon, Rf=0 * Q), []
            for _ in range(horizon):
                peer.update_values()
                gains.append(peer.F)
            return gains

        return Run(run, lambda gains: np.array(gains[::-1]))

    function, peers = partial(pj.lqg.solve, horizon=horizon), {"quantecon": quantecon}
    return Workload(function, as_arguments(fields, Q, R), lambda plan: plan.gain, peers, 2)


WORKLOADS = {
    "LQG, n=4, k=2": partial(infinite, 4, 2),
    "LQG, n=32, k=8": partial(infinite, 32, 8),
    "LQG, n=4, k=2, vmap over 1,000 systems": partial(infinite, 4, 2, 1000),
    "LQG, n=4, k=2, horizon 1,000": partial(finite, 4, 2, 1000),
}
