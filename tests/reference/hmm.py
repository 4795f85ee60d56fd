import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, poisson


def gaussian_logs(means, covs, y):
    logs, seen = np.zeros((len(y), len(means))), ~np.isnan(y)
    for pattern in np.unique(seen[seen.any(1)], axis=0):
        rows = (seen == pattern).all(1)
        for k, (mean, cov) in enumerate(zip(means, covs, strict=True)):
            density = multivariate_normal(mean[pattern], cov[np.ix_(pattern, pattern)])
            logs[rows, k] = density.logpdf(y[rows][:, pattern])
    return logs


def emission_logs(emission, y):
    """[T, K]"""
    if hasattr(emission, "probs"):
        return np.where(y[:, None] < 0, 0, np.log(emission.probs.T[y]))
    if hasattr(emission, "rates"):
        return np.nansum(poisson.logpmf(y[:, None], emission.rates), -1)
    if hasattr(emission, "means"):
        return gaussian_logs(emission.means, emission.covs, y)
    gmms = emission.gmms
    parts = [gaussian_logs(*pair, y) for pair in zip(gmms.means, gmms.covs, strict=True)]
    return logsumexp(np.stack(parts, 1) + np.log(gmms.weights), -1)


def log_terms(model, y):
    with np.errstate(divide="ignore"):
        moves = np.log(model.transition)
        if moves.ndim == 2:
            moves = np.broadcast_to(moves, (len(y), *moves.shape))
        return np.log(model.initial), moves, emission_logs(model.emission, y)


def forward_backward(model, y):
    """Filtered and smoothed probabilities, expected move counts, and the log-likelihood."""
    start, moves, logs = log_terms(model, y)
    add = np.logaddexp.reduce
    alphas, betas = np.zeros_like(logs), np.zeros_like(logs)
    alphas[0] = start + logs[0]
    for t in range(1, len(y)):
        alphas[t] = add(alphas[t - 1, :, None] + moves[t - 1], 0) + logs[t]
        betas[-t - 1] = add(moves[len(y) - t - 1] + logs[-t] + betas[-t], 1)
    total = add(alphas[-1])
    pairs = alphas[:-1, :, None] + moves[: len(y) - 1] + (logs + betas)[1:, None]
    filtered = np.exp(alphas - add(alphas, 1)[:, None])
    return filtered, np.exp(alphas + betas - total), np.exp(pairs - total).sum(0), total


def path_score(model, y, path):
    start, moves, logs = log_terms(model, y)
    times = np.arange(len(y))
    return start[path[0]] + logs[times, path].sum() + moves[times[:-1], path[:-1], path[1:]].sum()


def best_score(model, y):
    start, moves, logs = log_terms(model, y)
    scores = start + logs[0]
    for t in range(1, len(y)):
        scores = (scores[:, None] + moves[t - 1]).max(0) + logs[t]
    return scores.max()
