"""Random models for tests."""

import numpy as np

import probjax as pj
from tests.support import random_cov


def random_gmm(rng, size=3, dimension=3, covariance="full", separation=2.0):
    covs = {
        "full": np.stack([random_cov(rng, dimension) for _ in range(size)]),
        "tied": np.stack([random_cov(rng, dimension)] * size),
        "diag": rng.uniform(0.5, 2, (size, dimension)),
        "spherical": rng.uniform(0.5, 2, size),
    }[covariance]
    means = separation * rng.normal(size=(size, dimension))
    return pj.gmm.GMM(rng.dirichlet(np.full(size, 10)), means, covs)


def points_near(rng, model, num_points):
    means = np.asarray(model.means, float)
    labels = rng.integers(len(means), size=num_points)
    return labels, (means[labels] + rng.normal(size=means[labels].shape)).astype(np.float32)


def random_lds(rng, n=3, m=2, k=0):
    """With k controls the model also has both offsets."""
    transition = 0.9 * np.linalg.qr(rng.normal(size=(n, n)))[0]
    extras = (rng.normal(size=(n, k)), rng.normal(size=n), rng.normal(size=m)) if k else ()
    state = rng.normal(size=n), random_cov(rng, n), transition, 0.2 * random_cov(rng, n)
    return pj.lds.LDS(*state, rng.normal(size=(m, n)), random_cov(rng, m), *extras)


def random_mdp(rng, states=6, actions=3, width=None, discount=0.9, reward_axes=2):
    """Sparse if `width` gives the number of successors."""
    shape = states, actions, width or states
    probs = rng.dirichlet(np.full(shape[2], 0.3), shape[:2])
    transitions = pj.mdp.Sparse(rng.integers(states, size=shape), probs) if width else probs
    return pj.mdp.MDP(transitions, rng.normal(size=shape[:reward_axes]), discount)
