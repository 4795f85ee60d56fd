"""The Kalman filter, returning means, covariances and the log-likelihood."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj
from benchmarks.harness import Run, Workload


def kalman_filter(n, m, num_steps, gaps, target, num_series=None):
    rng = np.random.default_rng(0)

    def covariance(size):
        root = rng.normal(size=(size, size))
        return root @ root.T / size + np.eye(size)

    rotation = np.linalg.qr(rng.normal(size=(n, n)))[0]
    fields = np.zeros(n), np.eye(n), 0.95 * rotation, 0.1 * covariance(n)
    fields += rng.normal(size=(m, n)), covariance(m)
    model = pj.lds.LDS(*fields)
    y = np.array(pj.lds.sample(jax.random.key(0), model, num_steps * (num_series or 1))[1], float)
    y[rng.random(y.shape) < gaps] = np.nan
    y = y.reshape(num_series, num_steps, m) if num_series else y

    def batched(function):
        return jax.jit(jax.vmap(function, (None, 0))) if num_series else function

    def statsmodels():
        from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

        names = "transition", "state_cov", "design", "obs_cov"
        peer = KalmanFilter(m, n, selection=np.eye(n), **dict(zip(names, fields[2:], strict=True)))
        peer.bind(y)
        peer.initialize_known(*fields[:2])
        return Run(peer.filter, lambda result: result.filtered_state.T)

    def dynamax():
        from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

        arguments = make_lgssm_params(*map(jnp.asarray, fields)), jnp.asarray(y)
        compiled = jax.jit(batched(lgssm_filter))
        return Run(lambda: compiled(*arguments), lambda result: result.filtered_means)

    # statsmodels takes one series at a time, and dynamax has no missing values.
    peers = {} if num_series else {"statsmodels": statsmodels}
    peers |= {} if gaps else {"dynamax": dynamax}
    return Workload(
        batched(pj.lds.filter), (model, jnp.asarray(y)), lambda r: r.means, peers, target
    )


WORKLOADS = {
    f"Kalman filter, n={n}, m={m}, {steps:,} steps{', 10% gaps' if gaps else ''}": partial(
        kalman_filter, n, m, steps, gaps, target
    )
    for n, m, steps, gaps, target in [
        (2, 1, 100_000, 0, 20),
        (4, 2, 100_000, 0, 20),
        (8, 4, 100_000, 0, 20),
        (32, 16, 10_000, 0, 2),
        (2, 1, 100_000, 0.1, 10),
        (4, 2, 100_000, 0.1, 10),
        (8, 4, 100_000, 0.1, 5),
        (16, 4, 10_000, 0.1, 2),
        (32, 16, 10_000, 0.1, 2),
        (4, 2, 300, 0, 5),
    ]
} | {
    "Kalman filter, n=4, m=2, vmap over 1,000 series of 300 steps": partial(
        kalman_filter, 4, 2, 300, 0, 2, num_series=1000
    )
}
