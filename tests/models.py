"""Random models for tests."""

import numpy as np

import probjax as pj
from tests.support import random_cov, with_gaps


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


def random_hmm(rng, size=3, emission="gaussian", stay=0.6):
    def gaussians(*shape):
        covs = np.stack([random_cov(rng, 2) for _ in range(np.prod(shape))])
        return 1.5 * rng.normal(size=(*shape, 2)), covs.reshape(*shape, 2, 2)

    build = {
        "categorical": lambda: pj.hmm.Categorical(rng.dirichlet(np.ones(4), size)),
        "poisson": lambda: pj.hmm.Poisson(rng.uniform(1, 12, (size, 2))),
        "gaussian": lambda: pj.hmm.Gaussian(*gaussians(size)),
        "mixture": lambda: pj.hmm.Mixture(
            pj.gmm.GMM(rng.dirichlet([5, 5], size), *gaussians(size, 2))
        ),
    }
    transition = stay * np.eye(size) + (1 - stay) * rng.dirichlet(np.full(size, 2), size)
    return pj.hmm.HMM(rng.dirichlet(np.full(size, 3)), transition, build[emission]())


def hmm_sequence(rng, model, length, gaps=0.0):
    """Observations that follow the states only roughly, in numbers that float32 holds."""
    states = np.repeat(rng.integers(len(model.initial), size=length), 4)[:length]
    emission = model.emission
    if isinstance(emission, pj.hmm.Categorical):
        y = (np.asarray(emission.probs)[states].cumsum(1)[:, :-1] < rng.random((length, 1))).sum(1)
        return np.where(rng.random(length) < gaps, -1, y)
    if isinstance(emission, pj.hmm.Poisson):
        return with_gaps(rng, rng.poisson(np.asarray(emission.rates)[states]), gaps)
    is_mixture = isinstance(emission, pj.hmm.Mixture)
    means = np.asarray(emission.gmms.means[:, 0] if is_mixture else emission.means)[states]
    return with_gaps(rng, np.float32(means + rng.normal(size=means.shape)).astype(float), gaps)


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


def patchy_mdp(rng, states=5, actions=2, discount=0.9, dense=False):
    """Two successors each, with zeros, ties, forbidden actions, cycles and closed classes."""
    shape = states, actions, 2
    nearby = np.arange(states)[:, None, None] + rng.integers(-1, 3, shape)
    successors = np.clip(nearby, 0, states - 1) if rng.random() < 0.5 else nearby % states
    chances = rng.choice([0, 0.25, 0.5, rng.random()], shape[:2])
    probs = np.stack([chances, 1 - chances], -1)
    rewards = rng.integers(-2, 3, shape) + rng.choice([0, 1]) * rng.normal(size=shape)
    rewards[:, 1:][rng.random((states, actions - 1)) < 0.3] = -np.inf
    if dense:
        probs = np.einsum("sab,sabt->sat", probs, np.eye(states)[successors])
        return pj.mdp.MDP(probs, rewards[..., 0], discount)
    return pj.mdp.MDP(pj.mdp.Sparse(successors, probs), rewards, discount)
