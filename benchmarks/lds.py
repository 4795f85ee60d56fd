"""Kalman filtering and smoothing, the likelihood's gradient, and EM."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj
from benchmarks.harness import Run, Workload

EM_ITERS = 10


def random_fields(n, m, seed=0):
    rng = np.random.default_rng(seed)

    def covariance(size):
        root = rng.normal(size=(size, size))
        return root @ root.T / size + np.eye(size)

    rotation = np.linalg.qr(rng.normal(size=(n, n)))[0]
    fields = np.zeros(n), np.eye(n), 0.95 * rotation, 0.1 * covariance(n)
    return *fields, rng.normal(size=(m, n)), covariance(m)


def readings(fields, num_steps):
    return np.array(pj.lds.sample(jax.random.key(0), pj.lds.LDS(*fields), num_steps)[1], float)


def dynamax_params(fields):
    from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

    return make_lgssm_params(*map(jnp.asarray, fields))


def inference(job, n, m, num_steps, gaps, target, num_series=None):
    """`job` is "filter" or "smoother". All return means, covariances and the log-likelihood."""
    fields = random_fields(n, m)
    y = readings(fields, num_steps * (num_series or 1))
    y[np.random.default_rng(0).random(y.shape) < gaps] = np.nan
    y = y.reshape(num_series, num_steps, m) if num_series else y
    verb, done = ("filter", "filtered") if job == "filter" else ("smooth", "smoothed")

    def batched(function):
        return jax.jit(jax.vmap(function, (None, 0))) if num_series else function

    def statsmodels():
        from statsmodels.tsa.statespace import kalman_smoother

        names = "transition", "state_cov", "design", "obs_cov"
        matrices = dict(zip(names, fields[2:], strict=True))
        peer = kalman_smoother.KalmanSmoother(m, n, selection=np.eye(n), **matrices)
        peer.set_smoother_output(
            kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV
        )
        peer.bind(y)
        peer.initialize_known(*fields[:2])
        return Run(getattr(peer, verb), lambda result: getattr(result, f"{done}_state").T)

    def dynamax():
        from dynamax.linear_gaussian_ssm import inference

        def run(params, y):
            result = getattr(inference, f"lgssm_{job}")(params, y)
            names = f"{done}_means", f"{done}_covariances", "marginal_loglik"
            return [getattr(result, name) for name in names]

        compiled, arguments = jax.jit(batched(run)), (dynamax_params(fields), jnp.asarray(y))
        return Run(lambda: compiled(*arguments), lambda result: result[0])

    # statsmodels takes one series at a time, and dynamax has no missing values.
    peers = {} if num_series else {"statsmodels": statsmodels}
    peers |= {} if gaps else {"dynamax": dynamax}
    arguments = pj.lds.LDS(*fields), jnp.asarray(y)
    return Workload(batched(getattr(pj.lds, verb)), arguments, lambda r: r.means, peers, target)


def gradient(n, m, num_steps, target, num_models=None):
    """In all six fields."""
    y = jnp.asarray(readings(random_fields(n, m), num_steps))
    models = [random_fields(n, m, seed + 1) for seed in range(num_models or 1)]
    fields = tuple(map(jnp.asarray, zip(*models, strict=True) if num_models else models[0]))

    def compiled(log_likelihood):
        function = jax.value_and_grad(log_likelihood)
        return jax.jit(jax.vmap(function, (0, None)) if num_models else function)

    def answer(result):
        return result[1][2]

    def dynamax():
        from dynamax.linear_gaussian_ssm.inference import lgssm_filter

        run = compiled(lambda fields, y: lgssm_filter(dynamax_params(fields), y).marginal_loglik)
        return Run(lambda: run(fields, y), answer)

    ours = compiled(lambda fields, y: pj.lds.log_likelihood(pj.lds.LDS(*fields), y))
    return Workload(ours, (fields, y), answer, {"dynamax": dynamax}, target, tolerance=1e-3)


def posterior_gradient(job, n, m, num_steps):
    """Of a loss on the means of the "filter" or the "smoother"."""
    fields = tuple(map(jnp.asarray, random_fields(n, m)))
    y = jnp.asarray(readings(fields, num_steps))
    verb, done = ("filter", "filtered") if job == "filter" else ("smooth", "smoothed")

    def compiled(means):
        return jax.jit(jax.grad(lambda fields, y: (means(fields, y) ** 2).sum()))

    def dynamax():
        from dynamax.linear_gaussian_ssm import inference

        infer = getattr(inference, f"lgssm_{job}")
        run = compiled(lambda fields, y: getattr(infer(dynamax_params(fields), y), f"{done}_means"))
        return Run(lambda: run(fields, y), lambda slopes: slopes[2])

    ours = compiled(lambda fields, y: getattr(pj.lds, verb)(pj.lds.LDS(*fields), y).means)
    return Workload(ours, (fields, y), lambda slopes: slopes[2], {"dynamax": dynamax}, 2, 1e-2)


def posterior_sample(n, m, num_steps):
    """The draws differ, so their mean squares are compared."""
    fields, key = random_fields(n, m), jax.random.key(0)
    y = jnp.asarray(readings(fields, num_steps))

    def answer(states):
        return (states**2).mean(0)

    def dynamax():
        from dynamax.linear_gaussian_ssm.inference import lgssm_posterior_sample

        return Run(partial(jax.jit(lgssm_posterior_sample), key, dynamax_params(fields), y), answer)

    arguments = key, pj.lds.LDS(*fields), y
    return Workload(pj.lds.sample_posterior, arguments, answer, {"dynamax": dynamax}, 2, 0.1)


def discretization(n, num_steps):
    *_, drift, cov = random_fields(n, 1)[:4]
    dt = np.random.default_rng(0).random(num_steps)

    def scipy():
        from scipy.linalg import expm

        def van_loan():
            blocks = expm(np.block([[drift, cov], [0 * cov, -drift.T]]) * dt[:, None, None])
            return blocks[:, :n, :n], blocks[:, :n, n:] @ blocks[:, :n, :n].mT

        return Run(van_loan, lambda pair: pair[1])

    arguments = tuple(map(jnp.asarray, (drift, cov, dt)))
    return Workload(pj.lds.discretize, arguments, lambda pair: pair[1], {"scipy": scipy}, 2)


def em(n, m, num_steps, num_series):
    """The four matrices. On a batch, dynamax's update of the first covariance gives NaN."""
    y = readings(random_fields(n, m), num_steps * num_series).reshape(num_series, num_steps, m)
    fields = random_fields(n, m, seed=1)

    def pykalman():
        from pykalman import KalmanFilter

        names = "initial_state_mean", "initial_state_covariance", "transition_matrices"
        names += "transition_covariance", "observation_matrices", "observation_covariance"

        def run():
            peer = KalmanFilter(**dict(zip(names, fields, strict=True)))
            return peer.em(y[0], n_iter=EM_ITERS, em_vars=names[2:])

        return Run(run, lambda peer: peer.transition_matrices)

    def dynamax():
        from dynamax.linear_gaussian_ssm import LinearGaussianSSM

        peer = LinearGaussianSSM(n, m, has_dynamics_bias=False, has_emissions_bias=False)
        names = "initial_mean", "initial_covariance", "dynamics_weights", "dynamics_covariance"
        names += "emission_weights", "emission_covariance"
        start = dict(zip(names, map(jnp.asarray, fields), strict=True))
        params, free = peer.initialize(jax.random.key(0), **start)

        def iterate(params, y):
            stats, _ = jax.vmap(partial(peer.e_step, params))(y)
            return peer.m_step(params, free, stats, None)[0]._replace(initial=params.initial)

        run = jax.jit(lambda p, y: jax.lax.fori_loop(0, EM_ITERS, lambda _, p: iterate(p, y), p))
        batch = jnp.asarray(y)
        return Run(lambda: run(params, batch), lambda result: result.dynamics.weights)

    learn = "transition", "transition_cov", "emission", "emission_cov"
    # pykalman takes one series.
    peers = {"dynamax": dynamax} | ({"pykalman": pykalman} if num_series == 1 else {})
    function, arguments = (
        partial(pj.lds.em, learn=learn, max_iters=EM_ITERS, tol=0),
        (pj.lds.LDS(*fields), jnp.asarray(y)),
    )
    return Workload(function, arguments, lambda r: r.model.transition, peers, 5, tolerance=1e-2)


# n, m, steps, the share of gaps, and the targets of the filter and the smoother.
SERIES = [
    (2, 1, 100_000, 0, 20, 20),
    (4, 2, 100_000, 0, 20, 20),
    (8, 4, 100_000, 0, 20, 20),
    (32, 16, 10_000, 0, 2, 2),
    (2, 1, 100_000, 0.1, 10, 5),
    (4, 2, 100_000, 0.1, 10, 5),
    (8, 4, 100_000, 0.1, 5, 5),
    (16, 4, 10_000, 0.1, 2, 2),
    (32, 16, 10_000, 0.1, 2, 2),
    (4, 2, 300, 0, 5, 5),
]

WORKLOADS = {}
for i, job in enumerate(["filter", "smoother"]):
    for n, m, steps, gaps, *targets in SERIES:
        name = f"Kalman {job}, n={n}, m={m}, {steps:,} steps{', 10% gaps' if gaps else ''}"
        WORKLOADS[name] = partial(inference, job, n, m, steps, gaps, targets[i])
    name = f"Kalman {job}, n=4, m=2, vmap over 1,000 series of 300 steps"
    WORKLOADS[name] = partial(inference, job, 4, 2, 300, 0, 2, num_series=1000)
WORKLOADS |= {
    "LDS gradient, n=4, m=2, 10,000 steps": partial(gradient, 4, 2, 10_000, 5),
    "LDS gradient, n=8, m=4, 300 steps": partial(gradient, 8, 4, 300, 5),
    "LDS gradient, n=4, m=2, vmap over 1,000 models, 200 steps": partial(
        gradient, 4, 2, 200, 3, 1000
    ),
    "LDS gradient of the filter, n=6, m=3, 10,000 steps": partial(
        posterior_gradient, "filter", 6, 3, 10_000
    ),
    "LDS gradient of the smoother, n=6, m=3, 10,000 steps": partial(
        posterior_gradient, "smoother", 6, 3, 10_000
    ),
    "LDS posterior sample, n=6, m=3, 20,000 steps": partial(posterior_sample, 6, 3, 20_000),
    "LDS discretization, n=6, 20,000 intervals": partial(discretization, 6, 20_000),
    "LDS EM, n=4, m=2, 2,000 steps": partial(em, 4, 2, 2000, 1),
    "LDS EM, n=4, m=2, 100 series of 200 steps": partial(em, 4, 2, 200, 100),
}
