"""The textbook extended and unscented filters and RTS smoothers, with additive noise."""

import numpy as np


def wrap(x, angles):
    x = np.array(x, float)
    x[..., list(angles)] = (x[..., list(angles)] + np.pi) % (2 * np.pi) - np.pi
    return x


def extended(function, mean, cov, angles):
    """The mean and covariance of function(s), and the covariance of s with it."""
    steps = 1e-4 * np.sqrt(np.diag(cov))
    changes = [wrap(function(mean + d) - function(mean - d), angles) for d in np.diag(steps)]
    jacobian = np.array(changes).T / (2 * steps)
    return function(mean), jacobian @ cov @ jacobian.T, cov @ jacobian.T


def unscented(function, mean, cov, angles):
    """The same from Julier's sigma points, with kappa = 3 - n or 0."""
    n = len(mean)
    kappa = max(3 - n, 0)
    root = np.linalg.cholesky((n + kappa) * cov).T
    steps = np.vstack([np.zeros(n), root, -root])
    weights = np.array([kappa] + [0.5] * 2 * n) / (n + kappa)
    changes = wrap([function(mean + step) - function(mean) for step in steps], angles)
    deviations = changes - weights @ changes
    weighted = weights[:, None] * deviations
    return function(mean) + weights @ changes, deviations.T @ weighted, steps.T @ weighted


def filter_and_smooth(model, transition, emission, observations, method, angles=()):
    """(means, covs, log-likelihood) of the filter, and of the smoother.

    `model` gives the prior and the noise. The functions are transition(t, s) and emission(t, s).
    """
    moments = {"extended": extended, "unscented": unscented}[method]

    def at(cov, t):
        return cov[t] if cov.ndim > 2 else cov

    mean, cov, total = model.initial_mean, model.initial_cov, 0.0
    filtered, predicted = [], []
    for t, y in enumerate(observations):
        if t > 0:
            mean, cov, cross = moments(lambda s, t=t: transition(t - 1, s), mean, cov, ())
            cov = cov + at(model.transition_cov, t - 1)
            predicted.append((mean, cov, cross))
        seen = ~np.isnan(y)
        expected, spread, cross = moments(lambda s, t=t: emission(t, s), mean, cov, angles)
        innovation = wrap(y - expected, angles)[seen]
        spread = (spread + at(model.emission_cov, t))[np.ix_(seen, seen)]
        gain = np.linalg.solve(spread, cross[:, seen].T).T
        total -= innovation @ np.linalg.solve(spread, innovation) / 2
        total -= np.linalg.slogdet(2 * np.pi * spread)[1] / 2
        mean, cov = mean + gain @ innovation, cov - gain @ spread @ gain.T
        filtered.append((mean, cov))

    smoothed = [filtered[-1]]
    for (mean, cov), (next_mean, next_cov, cross) in zip(
        filtered[-2::-1], predicted[::-1], strict=True
    ):
        gain, (later_mean, later_cov) = np.linalg.solve(next_cov, cross.T).T, smoothed[-1]
        mean = mean + gain @ (later_mean - next_mean)
        smoothed.append((mean, cov + gain @ (later_cov - next_cov) @ gain.T))
    return [
        (*map(np.array, zip(*beliefs, strict=True)), total)
        for beliefs in (filtered, smoothed[::-1])
    ]
