"""Extended and unscented Kalman filters, on a ring of coupled pendulums."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj
from benchmarks.harness import Run, Workload


def swing(state):
    return 0.9 * state + 0.2 * jnp.sin(jnp.roll(state, 1))


def sense(state):
    return state[::2] + 0.1 * jnp.tanh(state[1::2])


def inference(job, method, n, num_steps):
    identity = np.eye(n, dtype=np.float32)
    noises = 0.05 * identity, identity[::2, ::2] / 4
    model = pj.lds.LDS(np.zeros(n), identity / 4, swing, noises[0], sense, noises[1])
    y = pj.nonlinear.sample(jax.random.key(0), model, num_steps)[1]

    def dynamax():
        from dynamax import nonlinear_gaussian_ssm as peer

        fields = model.initial_mean, model.initial_cov, swing, noises[0], sense, noises[1]
        # These put the sigma points where ours are.
        points = [peer.UKFHyperParams(1, 0, max(3 - n, 0))] if method == "unscented" else []
        run = getattr(peer, f"{method}_kalman_{job}")
        done = "filtered" if job == "filter" else "smoothed"

        def results(y):
            result = run(peer.ParamsNLGSSM(*fields), y, *points)
            return getattr(result, f"{done}_means"), getattr(result, f"{done}_covariances")

        return Run(partial(jax.jit(results), y), lambda result: result[0])

    function = pj.nonlinear.filter if job == "filter" else pj.nonlinear.smooth
    ours, peers = partial(function, method=method), {"dynamax": dynamax}
    return Workload(ours, (model, y), lambda r: r.means, peers, 2, tolerance=1e-2)


WORKLOADS = {
    f"{method} Kalman {job}, n={n}, 5,000 steps": partial(inference, job, method, n, 5000)
    for method in ("extended", "unscented")
    for job in ("filter", "smoother")
    for n in (2, 6)
}
