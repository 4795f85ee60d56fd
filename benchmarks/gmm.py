"""Twenty EM iterations from the same start, whole fits, and scoring."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj
from benchmarks.harness import Run, Workload

ITERATIONS = 20


def clusters(rng, num_points, dimension, size, separation):
    centres = separation * rng.normal(size=(size, dimension))
    x = centres[rng.integers(size, size=num_points)] + rng.normal(size=(num_points, dimension))
    return centres, x.astype(np.float32)


def em(num_points, dimension, size, target, separation=2.0, covariance="full"):
    rng = np.random.default_rng(0)
    centres, x = clusters(rng, num_points, dimension, size, separation)
    weights, covs = np.full(size, 1 / size), np.tile(np.eye(dimension), (size, 1, 1))
    covs = covs if covariance == "full" else np.ones((size, dimension))
    means = centres + 0.3 * rng.normal(size=centres.shape)

    def sklearn():
        from sklearn.mixture import GaussianMixture

        mixture = GaussianMixture(
            size,
            covariance_type=covariance,
            max_iter=ITERATIONS,
            tol=0,
            init_params="random_from_data",
            weights_init=weights,
            means_init=means,
            precisions_init=covs,
        )
        return Run(lambda: mixture.fit(x), lambda fitted: fitted.means_)

    def gmmx():
        from gmmx import EMFitter, GaussianMixtureModelJax

        fields = map(jnp.asarray, (means, covs, weights))
        start = GaussianMixtureModelJax.from_squeezed(*fields, covariance_type=covariance)
        fitter, points = EMFitter(max_iter=ITERATIONS, tol=0.0), jnp.asarray(x)
        return Run(lambda: fitter.fit(points, start).gmm, lambda fitted: fitted.means_numpy)

    return Workload(
        partial(pj.gmm.em, max_iters=ITERATIONS, tol=0),
        (pj.gmm.GMM(weights, means, covs), jnp.asarray(x)),
        lambda fit: fit.model.means,
        {"sklearn": sklearn, "gmmx": gmmx},
        target,
        tolerance=1e-3,
    )


def fit(num_points, dimension, size):
    """Each with five k-means starts, and otherwise its defaults."""
    _, x = clusters(np.random.default_rng(0), num_points, dimension, size, 3)

    def sklearn():
        from sklearn.mixture import GaussianMixture

        mixture = GaussianMixture(size, n_init=5, random_state=0)
        return Run(lambda: mixture.fit(x), lambda fitted: fitted.score(x) * len(x))

    ours, arguments = partial(pj.gmm.fit, num_components=size), (jax.random.key(0), jnp.asarray(x))
    return Workload(ours, arguments, lambda r: r.log_likelihood, {"sklearn": sklearn}, 2, 1e-3)


def scores(num_points, dimension, size):
    centres, x = clusters(np.random.default_rng(0), num_points, dimension, size, 2)
    covs = np.tile(np.eye(dimension), (size, 1, 1))
    model, points = pj.gmm.GMM(np.full(size, 1 / size), centres, covs), jnp.asarray(x)

    def gmmx():
        from gmmx import GaussianMixtureModelJax

        peer = GaussianMixtureModelJax.from_squeezed(model.means, model.covs, model.weights)
        run = jax.jit(lambda peer, x: peer.score_samples(x))
        return Run(lambda: run(peer, points), jnp.ravel)

    return Workload(pj.gmm.log_prob, (model, points), lambda r: r, {"gmmx": gmmx}, 2)


WORKLOADS = {
    "GMM EM, D=2, K=4, 500k points": partial(em, 500_000, 2, 4, 10),
    "GMM EM, D=3, K=16, 500k points": partial(em, 500_000, 3, 16, 10),
    "GMM EM, D=4, K=8, 500k points": partial(em, 500_000, 4, 8, 10),
    "GMM EM, D=4, K=8, 500k points, far apart": partial(em, 500_000, 4, 8, 10, separation=100),
    "GMM EM, D=16, K=8, 100k points": partial(em, 100_000, 16, 8, 5),
    "GMM EM, D=64, K=8, 16k points": partial(em, 16_000, 64, 8, 2),
    "GMM EM, diagonal, D=32, K=32, 100k points": partial(em, 100_000, 32, 32, 2, covariance="diag"),
    "GMM EM, D=2, K=3, 700 points": partial(em, 700, 2, 3, 5),
    "GMM fit, D=7, K=6, 60k points": partial(fit, 60_000, 7, 6),
    "GMM scores, D=7, K=6, 60k points": partial(scores, 60_000, 7, 6),
    "GMM scores, D=40, K=12, 20k points": partial(scores, 20_000, 40, 12),
}
